"""Evaluators and judges: how they are defined and run, and how their results become scores."""

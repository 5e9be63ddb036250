"""Describes a run, or the difference between two, for people and for other tools."""

"""Compares a candidate release with recorded runs, and reports the result."""

"""Finds runs by what is known about them, and by their words."""

"""Finds the user's functions that serve as tools, where nobody has declared them."""

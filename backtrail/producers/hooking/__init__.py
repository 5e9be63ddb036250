"""The ways in which a function of Python's or of a library's is taken over."""

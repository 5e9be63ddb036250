"""Delivers findings to people on call."""

"""Compares a replay's requests and results with the recording's."""

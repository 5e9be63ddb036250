"""Fetches the runs that a diagnosis or a count of harm needs, and hands them to `causes`."""

"""Starts the fleet's services for development, tests and benchmarks."""

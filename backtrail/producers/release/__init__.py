"""Describes what ran: the release's code and packages, and the environment."""

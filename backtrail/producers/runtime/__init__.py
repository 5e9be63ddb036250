"""Follows a run through the user's process, and takes its calls across the gateway."""

"""Replays runs: exactly, from their artifacts, or by running code on them in a sandbox."""

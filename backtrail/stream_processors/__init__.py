"""Judges runs. Everything here is a pure function of a set of events, but for the thin `engines`."""

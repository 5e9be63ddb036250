"""Turns the log into stored runs, rows and alerts. `processor` decides, and `worker` and `engines` feed it."""

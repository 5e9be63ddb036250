"""The side of a replay that starts its process, and judges and stores what that reports."""

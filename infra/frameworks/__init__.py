"""An ordinary agent on each framework, to show which of them Backtrail records and replays unmodified."""

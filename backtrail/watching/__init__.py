"""`backtrail watch`: scores runs as they end, and raises alerts on drift and on monitors."""

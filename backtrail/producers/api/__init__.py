"""What users call. `backtrail` exports these names."""

"""Pure functions of a run's events: lineage, integrity, invariants, steps and verification."""

"""The gate for a live model. A rehearsal is one run of a whole recorded session, by the candidate or by the control."""

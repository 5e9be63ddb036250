"""What people read about a run: summaries, explanations, comparisons and impact."""

"""Side-by-side benchmarks: `python -m benchmarks --help`. Speed is given as CPU time and ratios."""

"""The port through which a run meets the world, and the context that says which run the code belongs to."""

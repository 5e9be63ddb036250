"""Engines only pump records into the processor and handle group membership."""

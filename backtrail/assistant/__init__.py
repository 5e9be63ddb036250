"""The Model Context Protocol server, through which a coding assistant reads the evidence and runs experiments."""

"""The routes that answer with pages, one module for each part of the console."""

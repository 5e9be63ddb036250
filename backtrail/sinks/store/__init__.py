"""Runs in an object store, and the keys that sign and encrypt them."""

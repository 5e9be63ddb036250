"""Finds secrets and replaces them, before anything is written."""

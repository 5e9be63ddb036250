"""Whole applications, each with a driver of our own, which `make apps` records and replays."""

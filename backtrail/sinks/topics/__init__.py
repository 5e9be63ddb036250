"""Reads Kafka's topics outside any consumer group."""

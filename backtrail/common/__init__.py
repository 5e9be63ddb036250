"""What producers and sinks both need: files, Kafka clients, compression, and facts about this process."""

"""From an event to Kafka: the hash chain, the spool and the shipper."""

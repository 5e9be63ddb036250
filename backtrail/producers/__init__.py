"""Everything that makes events: the recorder and its hooks, the spool, the Kafka shipper and the importers."""

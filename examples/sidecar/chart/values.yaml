agentImage: your-agent
backtrailImage: backtrail:3.0.0
kafka: broker:9092
secret: backtrail-agents  # a Secret with BACKTRAIL_FINGERPRINT_KEY, and any credentials for Kafka

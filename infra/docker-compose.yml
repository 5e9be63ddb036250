# A one-broker fleet for development, published on loopback only. Its passwords are no secret.
name: backtrail

x-backtrail: &backtrail
  image: backtrail:local
  pull_policy: never
  user: ${BACKTRAIL_USER:-0:0}
  volumes: [../.services/keys:/keys]
  environment:
    BACKTRAIL_KAFKA: kafka:19092
    BACKTRAIL_S3_URL: http://minio:9000
    BACKTRAIL_S3_ACCESS_KEY: development-user
    BACKTRAIL_S3_SECRET_KEY: development-only
    BACKTRAIL_CLICKHOUSE_URL: http://backtrail:development-only@clickhouse:8123
    BACKTRAIL_ALERTS: '[{"kind": "alertmanager", "url": "http://alertmanager:9093"}]'

x-service: &service
  <<: *backtrail
  restart: unless-stopped
  depends_on:
    init: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/healthz', timeout=3)"]
    interval: 5s
    retries: 12

services:
  kafka:
    image: ${KAFKA_IMAGE:-apache/kafka:4.3.2}
    ports: ["127.0.0.1:9092:9092"]
    volumes: [kafka:/var/lib/kafka/data]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:19093
      KAFKA_LISTENERS: HOST://:9092,INNER://:19092,CONTROLLER://:19093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INNER://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INNER:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INNER
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS: 1000
      KAFKA_LOG_CLEANER_BACKOFF_MS: 500
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "localhost:19092"]
      interval: 5s
      timeout: 15s
      retries: 24

  # Only plain S3 behaviour is relied on, so any image of an S3 server with these options will do.
  minio:
    image: ${MINIO_IMAGE:-cgr.dev/chainguard/minio:latest}
    command: server /data
    user: "0:0"
    ports: ["127.0.0.1:9000:9000"]
    volumes: [minio:/data]
    environment:
      MINIO_ROOT_USER: development-user
      MINIO_ROOT_PASSWORD: development-only
      MINIO_UPDATE: "off"
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 2s
      retries: 30

  clickhouse:
    image: ${CLICKHOUSE_IMAGE:-clickhouse/clickhouse-server:26.8}
    ports: ["127.0.0.1:8123:8123"]
    volumes: [clickhouse:/var/lib/clickhouse]
    environment:
      CLICKHOUSE_USER: backtrail
      CLICKHOUSE_PASSWORD: development-only
      CLICKHOUSE_DEFAULT_ACCESS_MANAGEMENT: 1
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:8123/ping"]
      interval: 2s
      retries: 30

  alertmanager:
    image: ${ALERTMANAGER_IMAGE:-prom/alertmanager:v0.28.1}
    ports: ["127.0.0.1:9093:9093"]
    volumes: [./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9093/-/ready"]
      interval: 2s
      retries: 30

  init:
    <<: *backtrail
    # Only this service builds the image: Bake fails if several export one tag at once.
    build: {context: .., dockerfile: infra/Dockerfile}
    pull_policy: build
    command: init
    depends_on:
      kafka: {condition: service_healthy}
      minio: {condition: service_healthy}
      clickhouse: {condition: service_healthy}

  processor:
    <<: *service
    command: process --listen 0.0.0.0:9464

  alerter:
    <<: *service
    command: alerts --listen 0.0.0.0:9464

  # For evaluators of your own, mount their code, and set PYTHONPATH and BACKTRAIL_EVALUATORS.
  watcher:
    <<: *service
    command: watch --listen 0.0.0.0:9464

  # It has no health check, not even a disabled one, on which `up --wait` fails in some versions of Compose.
  auditor:
    <<: *backtrail
    restart: unless-stopped
    command: audit --across-runs --every 300
    depends_on:
      init: {condition: service_completed_successfully}

volumes:
  kafka:
  minio:
  clickhouse:

image:
  repository: backtrail  # build it from infra/Dockerfile, and push it to your registry
  tag: ""                # default: the chart's appVersion

# Backtrail's settings, by the names that docs/operations.md gives. Those that are secret go in `secrets.variables`.
settings:
  kafka: ""
  s3_url: ""
  memory_mb: 512

secrets:
  # A Secret of BACKTRAIL_* variables, such as BACKTRAIL_CLICKHOUSE_URL, BACKTRAIL_FINGERPRINT_KEY, BACKTRAIL_ALERTS
  # and BACKTRAIL_TOKENS.
  variables: backtrail
  # A Secret that holds signing.pem, and encryption.key if encryption is on. Only workers and `init` get signing.pem.
  keys: backtrail-keys
  # Its entries that every reader needs, each with its path in the keys folder.
  readerKeys:
    - {key: signer.pem, path: trusted/signer.pem}
    # - {key: encryption.key, path: encryption.key}

serviceAccountName: ""  # one that has a cloud role, for the store or for MSK

init:
  enabled: true  # turn it off where an administrator applies `backtrail init --print`

worker:
  replicas: 2  # at most as many as there are partitions
  engine: confluent
  cpu: "1"

alerter:
  replicas: 1  # 0 if no route is set

watcher:
  replicas: 1  # at most as many as there are partitions
  memory: 1Gi
  image: ""    # one built on Backtrail's, that also has the code of `settings.evaluators`

auditor:
  everySeconds: 300

console:
  replicas: 1
  memory: 2Gi
  spoolSize: 2Gi

alertRules:
  enabled: false  # a PodMonitor and a PrometheusRule, for the Prometheus Operator
  labels: {}

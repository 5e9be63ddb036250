apiVersion: v2
name: backtrail
description: Backtrail's workers, alerters, watchers, auditor and console. Kafka, the object store and ClickHouse are your own.
version: 3.0.0
appVersion: 3.0.0
kubeVersion: ">=1.27.0-0"

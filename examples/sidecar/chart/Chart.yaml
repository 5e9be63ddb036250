apiVersion: v2
name: agent-with-sidecar
description: A Node.js service with Backtrail's sidecar. Copy the init container and the volume into your own chart.
version: 1.0.0

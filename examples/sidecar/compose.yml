# A Node.js service and its sidecar, beside the development fleet. From the root of a checkout:
#   AGENT_IMAGE=your-agent docker compose -f infra/docker-compose.yml -f examples/sidecar/compose.yml up
services:
  sidecar:
    image: backtrail:local
    pull_policy: never
    command: sidecar
    restart: unless-stopped
    stop_grace_period: 30s
    environment:
      BACKTRAIL_KAFKA: kafka:19092
    volumes: [spool:/data]
    ports: ["127.0.0.1:8080:8080"]  # the agent's own, since it shares this container's network
    depends_on:
      init: {condition: service_completed_successfully}

  agent:
    image: ${AGENT_IMAGE:?name the image of your service}
    network_mode: service:sidecar  # the sidecar listens only on loopback

volumes:
  spool:

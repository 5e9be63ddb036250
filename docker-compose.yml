include:
  - infra/docker-compose.yml

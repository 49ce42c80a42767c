# Redis, a gateway at http://localhost:8000, and workers that run the model on the CPU.
#
#   echo "GATEWAY_KEY=$(openssl rand -hex 24)" > .env
#   docker compose up --build --scale worker=3
#
# compose.gpu.yaml or compose.tgi.yaml, given after this file, changes where the model runs.
name: chat-worker

x-queue: &queue
  CHAT_WORKER_COORDINATOR: redis://redis:6379
  CHAT_WORKER_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  depends_on:
    redis:
      condition: service_healthy

services:
  # It has no password, so it publishes no port.
  redis:
    image: redis:7.4
    command: [redis-server, --appendonly, "yes", --maxmemory, 1gb, --maxmemory-policy, noeviction]
    restart: unless-stopped
    volumes: [redis:/data]
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 2s
      start_period: 60s

  gateway:
    <<: *service
    image: chat-worker:relay
    pull_policy: build
    build:
      context: ..
      target: relay
    command: [gateway]
    environment:
      <<: *queue
      CHAT_WORKER_KEYS_FILE: /etc/keys.toml
    configs:
      - source: keys
        target: /etc/keys.toml
    ports: ["127.0.0.1:8000:8080"]
    stop_grace_period: 40s

  worker:
    <<: *service
    image: chat-worker:cpu
    pull_policy: build
    build:
      context: ..
      target: cuda
      args:
        TORCH_INDEX: https://download.pytorch.org/whl/cpu
    environment:
      <<: *queue
      # The workers share one machine, so none may size itself by all of it.
      CHAT_WORKER_THREADS: ${THREADS:-2}
      CHAT_WORKER_KV_MEMORY: 1GiB
      HF_TOKEN:
    volumes: [models:/data]
    deploy:
      replicas: 2
    stop_grace_period: 150s

configs:
  keys:
    content: |
      [[keys]]
      key = "${GATEWAY_KEY:?put GATEWAY_KEY in .env, with a value from openssl rand -hex 24}"
      tenant = "default"
      operator = true

volumes:
  redis:
  models:

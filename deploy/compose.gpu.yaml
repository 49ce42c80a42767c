# One container, which runs a worker on each of this machine's GPUs.
#
#   docker compose -f compose.yaml -f compose.gpu.yaml up --build
services:
  worker:
    image: chat-worker:cuda
    build:
      args: !reset
    environment:
      CHAT_WORKER_THREADS: !reset
      CHAT_WORKER_KV_MEMORY: !reset
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

# TGI runs the model, and the workers relay to it.
#
#   docker compose -f compose.yaml -f compose.tgi.yaml up --build
services:
  tgi:
    image: ghcr.io/huggingface/text-generation-inference:3.3.6
    restart: unless-stopped
    environment:
      MODEL_ID: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      NUM_SHARD: ${SHARDS:-1}
      HF_TOKEN:
    shm_size: 1g
    # Not the workers' volume: TGI writes as root, and they could then not write beside it.
    volumes: [tgi:/data]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  worker:
    image: chat-worker:tgi-relay
    build:
      target: relay
      args: !reset
    environment:
      CHAT_WORKER_BACKEND: tgi
      CHAT_WORKER_BACKEND_URL: http://tgi
      CHAT_WORKER_THREADS: !reset
      CHAT_WORKER_KV_MEMORY: !reset
    # This also stops TGI last, after the workers have drained.
    depends_on:
      tgi:
        condition: service_started

volumes:
  tgi:

# kubectl apply --kustomize deploy/kubernetes, once the Secret exists. See docs/operating.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: chat-worker

resources:
  - redis.yaml
  - gateway.yaml
  - worker.yaml
  - autoscaling.yaml

# Name the registry that you pushed the images to.
images:
  - name: chat-worker
    newName: registry.example.com/chat-worker

configMapGenerator:
  - name: settings
    literals:
      - CHAT_WORKER_COORDINATOR=redis://redis:6379
      # Another model has another jobs key: change listName in autoscaling.yaml too.
      - CHAT_WORKER_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - CHAT_WORKER_CONCURRENCY=16
      - CHAT_WORKER_DRAIN_TIMEOUT=120
      - CHAT_WORKER_SHUTDOWN_TIMEOUT=25
      # A job that no worker can take would otherwise keep one running for ever. It covers a cold start too.
      - CHAT_WORKER_DEFAULT_DEADLINE=1800
      - CHAT_WORKER_LOG_FORMAT=json

# Needs KEDA. It counts waiting plus running jobs, so the last worker stays until the last reply has ended.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef:
    name: worker
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  # A cold start is slow, so an idle worker is kept for ten minutes. KEDA times the step to no worker, and
  # the HorizontalPodAutoscaler every other step down.
  cooldownPeriod: 600
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: { stabilizationWindowSeconds: 600 }
  triggers:
    - type: redis
      metadata:
        # KEDA connects from its own namespace.
        address: redis.chat-worker.svc:6379
        # The jobs key of CHAT_WORKER_MODEL, as `chat-worker status` shows it.
        listName: "cw1:{034272d8989c}:jobs"
        # Jobs for each worker. Below CHAT_WORKER_CONCURRENCY, so that new pods start before slots run out.
        # Set it to 1 if the worker logs that the model "runs one request at a time".
        listLength: "12"
      authenticationRef:
        name: redis
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: redis
spec:
  secretTargetRef:
    - { parameter: password, name: chat-worker, key: redis-password }

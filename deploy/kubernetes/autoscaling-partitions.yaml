# Takes the place of autoscaling.yaml for a Redis Cluster and CHAT_WORKER_PARTITIONS=6. See docs/partitions.md.
# Needs KEDA 2.15 or later. It adds up the waiting and running jobs of all partitions.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef:
    name: worker
  minReplicaCount: 0
  maxReplicaCount: 64
  pollingInterval: 5
  cooldownPeriod: 600
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: { stabilizationWindowSeconds: 600 }
    scalingModifiers:
      formula: p0 + p1 + p2 + p3 + p4 + p5
      # Jobs for each worker, in place of each trigger's listLength.
      target: "12"
      activationTarget: "0"
      metricType: AverageValue
  # One for each jobs key that `chat-worker status` shows.
  triggers:
    - name: p0
      type: redis-cluster
      metadata: { addresses: "redis.chat-worker.svc:6379", listName: "cw1:{034272d8989c}:jobs", listLength: "12" }
      authenticationRef: { name: redis }
    - name: p1
      type: redis-cluster
      metadata: { addresses: "redis.chat-worker.svc:6379", listName: "cw1:{b0300a0087d9}:jobs", listLength: "12" }
      authenticationRef: { name: redis }
    - name: p2
      type: redis-cluster
      metadata: { addresses: "redis.chat-worker.svc:6379", listName: "cw1:{b0300a001b62}:jobs", listLength: "12" }
      authenticationRef: { name: redis }
    - name: p3
      type: redis-cluster
      metadata: { addresses: "redis.chat-worker.svc:6379", listName: "cw1:{b0300a00007c}:jobs", listLength: "12" }
      authenticationRef: { name: redis }
    - name: p4
      type: redis-cluster
      metadata: { addresses: "redis.chat-worker.svc:6379", listName: "cw1:{b0300a001dbf}:jobs", listLength: "12" }
      authenticationRef: { name: redis }
    - name: p5
      type: redis-cluster
      metadata: { addresses: "redis.chat-worker.svc:6379", listName: "cw1:{b0300a028e89}:jobs", listLength: "12" }
      authenticationRef: { name: redis }
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: redis
spec:
  secretTargetRef:
    - { parameter: password, name: chat-worker, key: redis-password }

# The thresholds suit interactive chat on GPUs.
groups:
  - name: chat-worker
    rules:
      - alert: ChatWorkerNoWorkers
        expr: >
          max by (model) (chat_worker_queue_waiting_jobs) > 0
          and max by (model) (chat_worker_queue_ready_workers) == 0
        # Longer than a start from zero.
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Jobs for {{ $labels.model }} wait, and no worker is ready.
          description: Read the workers' logs, and compare the autoscaler's key with `chat-worker status`.

      - alert: ChatWorkerJobsUnclaimed
        expr: >
          max by (model) (chat_worker_queue_waiting_jobs) > 0
          and max by (model) (chat_worker_queue_running_jobs) == 0
          and max by (model) (chat_worker_queue_ready_workers) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Jobs for {{ $labels.model }} wait beside idle workers.
          description: They may need a tool that no worker has. `chat-worker status` lists each worker's tools.

      - alert: ChatWorkerPoisonJobs
        expr: max by (model) (chat_worker_queue_poisoned_jobs) > 0
        labels: { severity: warning }
        annotations:
          summary: A job for {{ $labels.model }} killed several workers, and was given up.
          description: "`chat-worker status` shows its id. Look for it in the logs of the workers that died."

      - alert: ChatWorkerLongQueueWait
        expr: histogram_quantile(0.95, sum by (le) (rate(chat_worker_queue_wait_seconds_bucket[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One job in twenty waits more than 10 s for a worker.
          description: Add workers, or raise --concurrency if the backend has room.

      - alert: ChatWorkerSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(chat_worker_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One reply in twenty takes the backend more than 5 s to begin.
          description: The backend has too much to do. Add to it, or lower --concurrency.

      # A worker has no slots until its model has loaded, so these two leave a starting one alone.
      - alert: ChatWorkerBackendDown
        expr: chat_worker_backend_up == 0 and chat_worker_slots > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} takes no jobs, because its backend is down."
          description: Run `chat-worker doctor` there.

      - alert: ChatWorkerCoordinatorUnreachable
        expr: chat_worker_coordinator_connected == 0 and chat_worker_slots > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis or its Open-Assistant server."
          description: Run `chat-worker doctor` there.

      # Callers' own mistakes do not count. While every reply fails, there is no series of good ones.
      - alert: ChatWorkerRepliesFailing
        expr: >
          sum(rate(chat_worker_errors_total{code!~"invalid_request|unsupported_option|context_overflow|refused"}[5m]))
          / (sum(rate(chat_worker_errors_total[5m])) + (sum(rate(chat_worker_replies_total[5m])) or vector(0)))
          > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: More than 5% of replies fail.
          description: The dashboard shows the errors by code, and the logs by reply id.

      - alert: ChatWorkerConstantTakeovers
        expr: sum(increase(chat_worker_takeovers_total[10m])) > 0
        # Longer than a rollout, which hands replies over too.
        for: 45m
        labels: { severity: warning }
        annotations:
          summary: Replies keep moving between workers.
          description: Look for workers that restart, run out of memory or miss their lease.

      - alert: ChatWorkerToolsFailing
        expr: >
          sum(rate(chat_worker_tool_calls_total{outcome=~"error|timeout"}[10m]))
          / sum(rate(chat_worker_tool_calls_total[10m]))
          > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: More than a quarter of tool calls fail.
          description: Try the tools with `chat-worker tools call`.

      - alert: ChatWorkerKvCacheFull
        expr: avg_over_time(chat_worker_kv_cache_used_ratio[5m]) > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The KV cache of {{ $labels.instance }} is nearly full, so replies wait for room.
          description: Raise --kv-memory, or lower --concurrency.

      - alert: ChatWorkerGatewayFailing
        expr: >
          sum(rate(chat_worker_gateway_requests_total{status=~"5..",route!~"/health|/ready|/metrics"}[5m]))
          / sum(rate(chat_worker_gateway_requests_total{route!~"/health|/ready|/metrics"}[5m]))
          > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The gateways fail more than 5% of requests.
          description: The dashboard shows their errors by code.

      # Kubernetes sends no requests to a gateway that is not ready, so the alert above would stay silent.
      - alert: ChatWorkerGatewayNotReady
        expr: sum by (instance) (rate(chat_worker_gateway_requests_total{route="/ready",status="503"}[1m])) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis."
          description: Check Redis, and the gateway's --coordinator.

      - alert: ChatWorkerNoMetrics
        expr: absent(chat_worker_slots) and absent(chat_worker_gateway_open_streams)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: No worker or gateway is being scraped, so the other alerts are blind.
          description: A worker needs --port, and a gateway needs an operator's key.

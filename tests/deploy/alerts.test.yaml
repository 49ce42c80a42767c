# For `promtool test rules`. Each case lists all the alerts that fire, so any other is a failure.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 30s
tests:
  - name: A busy fleet with a rollout and careless callers is quiet
    interval: 30s
    input_series:
      - { series: 'chat_worker_queue_waiting_jobs{model="m"}', values: 5x120 }
      - { series: 'chat_worker_queue_running_jobs{model="m"}', values: 30x120 }
      - { series: 'chat_worker_queue_ready_workers{model="m"}', values: 2x120 }
      - { series: 'chat_worker_queue_poisoned_jobs{model="m"}', values: 0x120 }
      - { series: 'chat_worker_slots{instance="w"}', values: 16x120 }
      - { series: 'chat_worker_backend_up{instance="w"}', values: 1x120 }
      - { series: 'chat_worker_coordinator_connected{instance="w"}', values: 1x120 }
      - { series: 'chat_worker_queue_wait_seconds_bucket{le="1"}', values: 0+99x120 }
      - { series: 'chat_worker_queue_wait_seconds_bucket{le="30"}', values: 0+100x120 }
      - { series: 'chat_worker_queue_wait_seconds_bucket{le="+Inf"}', values: 0+100x120 }
      - { series: 'chat_worker_time_to_first_token_seconds_bucket{le="1"}', values: 0+99x120 }
      - { series: 'chat_worker_time_to_first_token_seconds_bucket{le="10"}', values: 0+100x120 }
      - { series: 'chat_worker_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+100x120 }
      - { series: 'chat_worker_replies_total{finish_reason="length"}', values: 0+100x120 }
      - { series: 'chat_worker_errors_total{code="invalid_request"}', values: 0+100x120 }
      - { series: 'chat_worker_errors_total{code="backend_timeout"}', values: 0+1x120 }
      - { series: 'chat_worker_takeovers_total', values: 0+5x40 200x80 }
      - { series: 'chat_worker_tool_calls_total{outcome="refused"}', values: 0+10x120 }
      - { series: 'chat_worker_tool_calls_total{outcome="error"}', values: 0+1x120 }
      - { series: 'chat_worker_kv_cache_used_ratio', values: 0.7x120 }
      - { series: 'chat_worker_gateway_requests_total{route="/generate",status="429"}', values: 0+100x120 }
      - { series: 'chat_worker_gateway_requests_total{route="/generate",status="502"}', values: 0+1x120 }
      - { series: 'chat_worker_gateway_requests_total{route="/ready",status="200"}', values: 0+6x120 }
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 55m
        exp_samples: []

  - name: A fleet that is scaled to zero is quiet
    interval: 30s
    input_series:
      - { series: 'chat_worker_gateway_open_streams', values: 0x120 }
      - { series: 'chat_worker_queue_waiting_jobs{model="m"}', values: 0x120 }
      - { series: 'chat_worker_queue_running_jobs{model="m"}', values: 0x120 }
      - { series: 'chat_worker_queue_ready_workers{model="m"}', values: 0x120 }
      - { series: 'chat_worker_queue_poisoned_jobs{model="m"}', values: 0x120 }
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: []

  - name: A start from zero has ten minutes
    interval: 30s
    input_series:
      - { series: 'chat_worker_queue_waiting_jobs{model="m"}', values: 1x120 }
      - { series: 'chat_worker_queue_running_jobs{model="m"}', values: 0x120 }
      - { series: 'chat_worker_queue_ready_workers{model="m"}', values: 0x120 }
      - { series: 'chat_worker_queue_poisoned_jobs{model="m"}', values: 0x120 }
      - { series: 'chat_worker_slots{instance="w"}', values: 0x120 }
      - { series: 'chat_worker_backend_up{instance="w"}', values: 0x120 }
      - { series: 'chat_worker_coordinator_connected{instance="w"}', values: 0x120 }
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="ChatWorkerNoWorkers"}', value: 1 }

  - name: Jobs that no worker takes, and one that was given up
    interval: 30s
    input_series:
      - { series: 'chat_worker_gateway_open_streams', values: 0x120 }
      - { series: 'chat_worker_queue_waiting_jobs{model="m"}', values: 1x120 }
      - { series: 'chat_worker_queue_running_jobs{model="m"}', values: 0x120 }
      - { series: 'chat_worker_queue_ready_workers{model="m"}', values: 1x120 }
      - { series: 'chat_worker_queue_poisoned_jobs{model="m"}', values: 1x120 }
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - { labels: '{alertname="ChatWorkerPoisonJobs"}', value: 1 }
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="ChatWorkerPoisonJobs"}', value: 1 }
          - { labels: '{alertname="ChatWorkerJobsUnclaimed"}', value: 1 }

  - name: An overloaded fleet
    interval: 30s
    input_series:
      - { series: 'chat_worker_gateway_open_streams', values: 0x120 }
      - { series: 'chat_worker_queue_wait_seconds_bucket{le="5"}', values: 0+50x120 }
      - { series: 'chat_worker_queue_wait_seconds_bucket{le="30"}', values: 0+100x120 }
      - { series: 'chat_worker_queue_wait_seconds_bucket{le="+Inf"}', values: 0+100x120 }
      - { series: 'chat_worker_time_to_first_token_seconds_bucket{le="2.5"}', values: 0+50x120 }
      - { series: 'chat_worker_time_to_first_token_seconds_bucket{le="10"}', values: 0+100x120 }
      - { series: 'chat_worker_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+100x120 }
      - { series: 'chat_worker_kv_cache_used_ratio', values: 0.95x120 }
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - { labels: '{alertname="ChatWorkerLongQueueWait"}', value: 1 }
          - { labels: '{alertname="ChatWorkerSlowFirstToken"}', value: 1 }
          - { labels: '{alertname="ChatWorkerKvCacheFull"}', value: 1 }

  - name: A worker that is cut off from everything
    interval: 30s
    input_series:
      - { series: 'chat_worker_slots{instance="w"}', values: 16x120 }
      - { series: 'chat_worker_backend_up{instance="w"}', values: 0x120 }
      - { series: 'chat_worker_coordinator_connected{instance="w"}', values: 0x120 }
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - { labels: '{alertname="ChatWorkerBackendDown"}', value: 1 }
          - { labels: '{alertname="ChatWorkerCoordinatorUnreachable"}', value: 1 }

  - name: Every reply fails, from the first one on
    interval: 30s
    input_series:
      - { series: 'chat_worker_gateway_open_streams', values: 0x120 }
      - { series: 'chat_worker_errors_total{code="backend_error"}', values: 0+10x120 }
      - { series: 'chat_worker_gateway_requests_total{route="/generate",status="502"}', values: 0+10x120 }
      - { series: 'chat_worker_gateway_requests_total{route="/health",status="200"}', values: 0+1000x120 }
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - { labels: '{alertname="ChatWorkerRepliesFailing"}', value: 1 }
          - { labels: '{alertname="ChatWorkerGatewayFailing"}', value: 1 }

  - name: Workers keep dying, and tools time out
    interval: 30s
    input_series:
      - { series: 'chat_worker_gateway_open_streams', values: 0x120 }
      - { series: 'chat_worker_takeovers_total', values: 0+1x120 }
      - { series: 'chat_worker_tool_calls_total{outcome="ok"}', values: 0+2x120 }
      - { series: 'chat_worker_tool_calls_total{outcome="timeout"}', values: 0+1x120 }
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - { labels: '{alertname="ChatWorkerToolsFailing"}', value: 1 }
      - expr: *firing
        eval_time: 50m
        exp_samples:
          - { labels: '{alertname="ChatWorkerToolsFailing"}', value: 1 }
          - { labels: '{alertname="ChatWorkerConstantTakeovers"}', value: 1 }

  - name: A gateway without Redis
    interval: 30s
    input_series:
      - { series: 'chat_worker_gateway_open_streams', values: 0x120 }
      - { series: 'chat_worker_gateway_requests_total{route="/ready",status="503"}', values: 0+6x120 }
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - { labels: '{alertname="ChatWorkerGatewayNotReady"}', value: 1 }

  - name: Nothing is scraped
    interval: 30s
    input_series: []
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="ChatWorkerNoMetrics"}', value: 1 }

# For a Prometheus in the cluster that runs deploy/kubernetes. It has to be allowed to list and watch pods.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: chat-worker
    # A gateway shows its metrics only to a key with `operator = true`. Workers ask for none.
    authorization:
      credentials_file: /etc/prometheus/chat-worker-key
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [chat-worker]
        selectors:
          - { role: pod, label: app.kubernetes.io/name=chat-worker }
    relabel_configs:
      - { source_labels: [__meta_kubernetes_pod_name], target_label: instance }

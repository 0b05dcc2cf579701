# For a Prometheus in the cluster that may list and watch pods in every namespace.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: vpc-manager
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=vpc-operator,app.kubernetes.io/component=manager
    relabel_configs: &pods
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: vpc-metrics
        action: keep
      # Pending pods stay: a sidecar that cannot join holds its pod in that phase.
      - source_labels: [__meta_kubernetes_pod_phase]
        regex: Failed|Succeeded
        action: drop
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: node
      # Only sidecars' pods have this label, so it cannot displace the manager's own `network`.
      - source_labels: [__meta_kubernetes_pod_label_vpc_apoxy_dev_network]
        target_label: network

  - job_name: vpc-relay
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=vpc-operator,app.kubernetes.io/component=relay
    relabel_configs: *pods

  - job_name: vpc-node
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=vpc-operator,app.kubernetes.io/component=node
    relabel_configs: *pods

  - job_name: vpc-gateway
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=vpc-operator,app.kubernetes.io/component=gateway
    relabel_configs: *pods

  - job_name: vpc-device-gateway
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=vpc-operator,app.kubernetes.io/component=device-gateway
    relabel_configs: *pods

  - job_name: vpc-agent
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: vpc.apoxy.dev/network
    relabel_configs: *pods

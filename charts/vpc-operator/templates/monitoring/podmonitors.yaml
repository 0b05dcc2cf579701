{{- if .Values.monitoring.podMonitors.enabled }}
{{- range $role := list "manager" "relay" "agent" | concat (.Values.node.enabled | ternary (list "node") list) (.Values.bridge.enabled | ternary (list "gateway") list) (.Values.devices.enabled | ternary (list "device-gateway") list) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "vpc-operator.monitoringMetadata" (dict "root" $ "name" (print "vpc-" $role) "labels" $.Values.monitoring.podMonitors.labels) }}
spec:
  {{- if eq $role "agent" }}
  namespaceSelector:
    any: true
  selector:
    matchExpressions:
      - key: vpc.apoxy.dev/network
        operator: Exists
  {{- else }}
  selector:
    matchLabels:
      app.kubernetes.io/name: vpc-operator
      app.kubernetes.io/instance: {{ $.Release.Name | quote }}
      app.kubernetes.io/component: {{ $role }}
  {{- end }}
  podMetricsEndpoints:
    - port: vpc-metrics
      path: /metrics
      relabelings:
        {{- /* The operator's own job name would contain the namespace. */}}
        - action: replace
          targetLabel: job
          replacement: vpc-{{ $role }}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        {{- if eq $role "agent" }}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_vpc_apoxy_dev_network]
          targetLabel: network
        {{- end }}
{{- end }}
{{- end }}

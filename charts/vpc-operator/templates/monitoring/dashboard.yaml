{{- if .Values.monitoring.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
{{ include "vpc-operator.monitoringMetadata" (dict "root" . "name" "vpc-dashboard" "labels" .Values.monitoring.dashboard.labels) }}
data:
  {{- /* Grafana's sidecar puts all dashboards in one folder, under their keys. */}}
  vpc-operator.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}

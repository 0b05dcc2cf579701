{{- if .Values.monitoring.alerts.enabled }}
{{- $without := .Values.monitoring.alerts.without | default list }}
{{- $group := first (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $names := list }}
{{- $rules := list }}
{{- range $group.rules }}
{{- $names = append $names .alert }}
{{- if not (has .alert $without) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- range $without }}
{{- if not (has . $names) }}
{{- fail (printf "monitoring.alerts.without: there is no alert %q; choose from %s" (toString .) (join ", " $names)) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "vpc-operator.monitoringMetadata" (dict "root" . "name" "vpc-operator" "labels" .Values.monitoring.alerts.labels) }}
spec:
  groups:
    {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}

{{/* The metadata of a monitoring object. Takes root, name and labels; the chart's own labels win over the extra ones. */}}
{{- define "vpc-operator.monitoringMetadata" -}}
metadata:
  name: {{ .name }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- range $key, $value := merge (include "vpc-operator.labels" .root | fromYaml) (.labels | default dict) }}
    {{ $key | quote }}: {{ $value | toString | quote }}
    {{- end }}
{{- end }}

{{/* Where a relay learns its address for outside members. Each is empty for "no". */}}

{{- define "vpc-operator.relayReadsNode" -}}
{{- with .Values.relay.expose }}{{ if and (has .type (list "HostPort" "NodePort")) (not .addresses) }}yes{{ end }}{{ end }}
{{- end }}

{{- define "vpc-operator.relayReadsService" -}}
{{- with .Values.relay.expose }}{{ if and (has .type (list "NodePort" "LoadBalancer")) (not .addresses) }}yes{{ end }}{{ end }}
{{- end }}

{{/* The port that relays listen on. */}}
{{- define "vpc-operator.relayPort" -}}
{{- with .Values.relay.expose }}{{ eq .type "HostPort" | ternary (int .port) 6081 }}{{ end }}
{{- end }}

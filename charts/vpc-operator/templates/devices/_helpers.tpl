{{/* The UDP node port that leads to any relay, or nothing. */}}
{{- define "vpc-operator.deviceNodePort" -}}
{{- $shared := include "vpc-operator.relaySharedPort" . }}
{{- if and .Values.devices.enabled .Values.devices.expose.enabled $shared }}
{{- .Values.devices.expose.nodePort | default (eq $shared "30000" | ternary 30059 (sub $shared 1)) | int }}
{{- end }}
{{- end }}

{{/* The Service that devices dial, or nothing. ServiceLB could not give a load balancer the port that a relay has. */}}
{{- define "vpc-operator.deviceService" -}}
{{- if include "vpc-operator.deviceNodePort" . }}vpc-relay
{{- else if and .Values.devices.enabled .Values.devices.expose.enabled (eq .Values.relay.expose.type "LoadBalancer") }}
{{- if not (include "vpc-operator.relayUsesServiceLB" .) }}vpc-devices{{ end }}
{{- end }}
{{- end }}

{{- if eq (include "vpc-operator.deviceService" .) "vpc-devices" }}
{{- $expose := .Values.relay.expose -}}
# What devices dial. Any relay passes their datagrams on to a gateway.
apiVersion: v1
kind: Service
metadata:
  {{- include "vpc-operator.metadata" (list . "device-gateway" "vpc-devices") | nindent 2 }}
  {{- with merge dict .Values.devices.expose.annotations $expose.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: LoadBalancer
  externalTrafficPolicy: {{ $expose.externalTrafficPolicy }}
  {{- range $key := list "loadBalancerClass" "loadBalancerSourceRanges" }}
  {{- with index $expose $key }}
  {{- dict $key . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  selector:
    {{- include "vpc-operator.roleSelector" (list . "relay") | nindent 4 }}
  ports:
    - {name: data, protocol: UDP, port: {{ $expose.port }}, targetPort: data}
{{- end }}

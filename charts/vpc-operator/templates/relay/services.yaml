{{- $role := list . "relay" }}
{{- $expose := .Values.relay.expose -}}
# What sidecars dial. The relay that answers tells them its own address for UDP.
# It has no selector: the relays list themselves, and can leave before they move their members.
apiVersion: v1
kind: Service
metadata:
  {{- include "vpc-operator.metadata" $role | nindent 2 }}
spec:
  ipFamilyPolicy: PreferDualStack
  ports:
    - {name: control, port: 6081, targetPort: {{ include "vpc-operator.relayPort" . }}}
{{- if has $expose.type (list "NodePort" "LoadBalancer") }}
{{- range $number := until (int .Values.relay.replicas) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "vpc-operator.metadata" (print "vpc-relay-" $number | append $role) | nindent 2 }}
  {{- with $expose.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $expose.type }}
  externalTrafficPolicy: {{ $expose.externalTrafficPolicy }}
  {{- if eq $expose.type "LoadBalancer" }}
  {{- range $key := list "loadBalancerClass" "loadBalancerSourceRanges" }}
  {{- with index $expose $key }}
  {{- dict $key . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- end }}
  selector:
    {{- include "vpc-operator.roleSelector" $role | nindent 4 }}
    statefulset.kubernetes.io/pod-name: vpc-relay-{{ $number }}
  ports:
    {{- range $name, $protocol := dict "control" "TCP" "data" "UDP" }}
    - name: {{ $name }}
      protocol: {{ $protocol }}
      port: {{ $expose.port }}
      targetPort: {{ $name }}
      {{- if and (eq $expose.type "NodePort") $expose.firstNodePort }}
      nodePort: {{ add $expose.firstNodePort $number }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}

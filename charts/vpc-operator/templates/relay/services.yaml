{{- $role := list . "relay" }}
{{- $expose := .Values.relay.expose }}
{{- $shared := include "vpc-operator.relaySharedPort" . -}}
# What sidecars dial, and with a node port machines too. The relay that answers tells them its own address for UDP.
# It has no selector: the relays list themselves, and can leave before they move their members.
apiVersion: v1
kind: Service
metadata:
  {{- include "vpc-operator.metadata" $role | nindent 2 }}
spec:
  ipFamilyPolicy: PreferDualStack
  type: {{ empty $shared | ternary "ClusterIP" "NodePort" }}
  ports:
    - name: control
      port: 6081
      targetPort: {{ include "vpc-operator.relayPort" . }}
      {{- with $shared }}
      nodePort: {{ . }}
      {{- end }}
    {{- with include "vpc-operator.deviceNodePort" . }}
    # Its number differs, because a client-side apply takes two ports of one number for the same.
    - {name: devices, protocol: UDP, port: 6082, targetPort: {{ include "vpc-operator.relayPort" $ }}, nodePort: {{ . }}}
    {{- end }}
{{- if has $expose.type (list "NodePort" "LoadBalancer") }}
{{- $distinct := include "vpc-operator.relayHasDistinctPorts" . }}
{{- range $number := until (int .Values.relay.replicas) }}
{{- $nodePort := "0" }}
{{- if eq $expose.type "NodePort" }}
{{- $nodePort = include "vpc-operator.relayNodePort" (list $ $number) }}
{{- end }}
{{- if eq $nodePort $shared }}
{{- fail (printf "vpc-relay-%d has the node port %s, which all relays are to share: choose another relay.expose.sharedNodePort" $number $shared) }}
{{- end }}
{{- if eq $nodePort (include "vpc-operator.deviceNodePort" $) }}
{{- fail (printf "vpc-relay-%d has the node port %s, which devices are to dial: choose another devices.expose.nodePort" $number $nodePort) }}
{{- end }}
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
  # Load balancers drop a terminating pod, and this one carries its members until they have moved.
  publishNotReadyAddresses: true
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
      port: {{ add $expose.port (empty $distinct | ternary 0 $number) }}
      targetPort: {{ $name }}
      {{- if ne $nodePort "0" }}
      nodePort: {{ $nodePort }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}

{{- $role := list . "relay" }}
{{- $expose := .Values.relay.expose }}
{{- $onHost := eq $expose.type "HostPort" }}
{{- $port := include "vpc-operator.relayPort" . -}}
# Lasting names let each relay have a Service, and so an address, of its own.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "vpc-operator.metadata" $role | nindent 2 }}
spec:
  replicas: {{ .Values.relay.replicas }}
  minReadySeconds: {{ .Values.relay.minReadySeconds }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "vpc-operator.roleSelector" $role | nindent 6 }}
  template:
    metadata:
      {{- include "vpc-operator.podMetadata" (append $role 8080) | nindent 6 }}
    spec:
      serviceAccountName: vpc-relay
      {{- include "vpc-operator.placement" $role | nindent 6 }}
      {{- include "vpc-operator.spreading" $role | nindent 6 }}
      containers:
        - name: relay
          {{- include "vpc-operator.restrictedContainer" . | nindent 10 }}
          command: [vpc-dataplane, relay]
          args:
            - --name=$(POD_NAME)
            - --namespace={{ .Release.Namespace }}
            - --listen=:{{ $port }}
            - --internal-ip=$(POD_IPS)
            - --endpoint-reconciler=lease
            - --endpoint-ip=$(POD_IPS)
            - --admin-addr=:8080
            {{- range $expose.addresses }}
            - {{ print "--advertise=" . | quote }}
            {{- end }}
            {{- if include "vpc-operator.relayReadsService" . }}
            - --advertise-service=$(POD_NAME)
            {{- end }}
            {{- if include "vpc-operator.relayReadsNode" . }}
            - --advertise-node=$(NODE_NAME)
            {{- end }}
            {{- include "vpc-operator.logFlags" . | nindent 12 }}
            {{- range .Values.relay.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IPS, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports:
            {{- range $name, $protocol := dict "control" "TCP" "data" "UDP" }}
            - name: {{ $name }}
              protocol: {{ $protocol }}
              containerPort: {{ $port }}
              {{- if $onHost }}
              hostPort: {{ $port }}
              {{- end }}
            {{- end }}
            - {name: vpc-metrics, containerPort: 8080}
          {{- include "vpc-operator.probes" "vpc-metrics" | nindent 10 }}
          resources:
            {{- toYaml .Values.relay.resources | nindent 12 }}
---
{{ include "vpc-operator.disruptionBudget" $role }}

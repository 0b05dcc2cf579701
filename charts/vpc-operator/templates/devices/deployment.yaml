{{- if .Values.devices.enabled }}
{{- $role := list . "device-gateway" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "vpc-operator.metadata" $role | nindent 2 }}
spec:
  replicas: {{ .Values.devices.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "vpc-operator.roleSelector" $role | nindent 6 }}
  template:
    metadata:
      {{- include "vpc-operator.podMetadata" (append $role 8080) | nindent 6 }}
    spec:
      # It learns all that it needs from the relays.
      automountServiceAccountToken: false
      {{- include "vpc-operator.replicaPlacement" $role | nindent 6 }}
      containers:
        - name: device-gateway
          {{- include "vpc-operator.restrictedContainer" . | nindent 10 }}
          command: [vpc-dataplane, device-gateway]
          args:
            - --relay=vpc-relay.{{ .Release.Namespace }}.svc:6081
            - --key-file=/run/vpc/credential/private.key
            - --ca-file=/run/vpc/credential/ca.crt
            - --state-dir=/run/vpc/state
            - --admin-addr=:8080
            {{- include "vpc-operator.logFlags" . | nindent 12 }}
            {{- range .Values.devices.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: vpc-metrics, containerPort: 8080}
          {{- include "vpc-operator.probes" "vpc-metrics" | nindent 10 }}
          volumeMounts:
            - {name: credential, mountPath: /run/vpc/credential, readOnly: true}
            - {name: state, mountPath: /run/vpc/state}
          resources:
            {{- toYaml .Values.devices.resources | nindent 12 }}
      volumes:
        - {name: credential, secret: {secretName: vpc-device-gateway}}
        # One on disk would keep Cluster Autoscaler from removing the node.
        - {name: state, emptyDir: {medium: Memory}}
---
{{ include "vpc-operator.disruptionBudget" $role }}
{{- end }}

{{- $role := list . "manager" }}
{{- $ports := dict "metrics" 8080 "health" 8081 "jwks" 8444 "webhook" 9443 "xds" 18000 }}
{{- if .Values.manager.hostNetwork }}{{ $ports = .Values.manager.hostPorts }}{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "vpc-operator.metadata" $role | nindent 2 }}
spec:
  replicas: {{ .Values.manager.replicas }}
  {{- if .Values.manager.hostNetwork }}
  # A new pod cannot share a node with an old one, and there may be no other node.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels:
      {{- include "vpc-operator.roleSelector" $role | nindent 6 }}
  template:
    metadata:
      {{- include "vpc-operator.podMetadata" (append $role $ports.metrics) | nindent 6 }}
    spec:
      serviceAccountName: vpc-manager
      {{- if .Values.manager.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- include "vpc-operator.replicaPlacement" $role | nindent 6 }}
      containers:
        - name: manager
          {{- include "vpc-operator.restrictedContainer" . | nindent 10 }}
          command: [vpc-manager]
          args:
            - --namespace={{ .Release.Namespace }}
            - --endpoint-service=vpc-relay
            - --bridge={{ .Values.bridge.enabled | ternary "on" "off" }}
            - --backend-source={{ .Values.bridge.backendSource }}
            - {{ print "--overlay-prefix=" .Values.manager.overlayPrefix | quote }}
            - {{ print "--dns-zone=" .Values.manager.dnsZone | quote }}
            {{- if .Values.manager.hostNetwork }}
            {{- range $name, $port := $ports }}
            - --{{ $name }}-addr=:{{ $port }}
            {{- end }}
            {{- end }}
            {{- with .Values.devices.endpoint }}
            - {{ print "--device-endpoint=" . | quote }}
            {{- end }}
            {{- with include "vpc-operator.deviceService" . }}
            - --device-service={{ . }}
            {{- end }}
            {{- if .Values.node.enabled }}
            - --node-daemon-set=vpc-node
            {{- end }}
            {{- if .Values.proxy.enabled }}
            - {{ include "vpc-operator.proxyTemplate" . | fromYaml | toJson | print "--proxy-template=" | quote }}
            {{- end }}
            {{- include "vpc-operator.logFlags" . | nindent 12 }}
            {{- if .Values.sidecar.enabled }}
            {{- $env := list (dict "name" "VPC_LOG_FORMAT" "value" .Values.logFormat) }}
            {{- if not .Values.sidecar.direct }}
            {{- $env = append $env (dict "name" "VPC_NO_DIRECT" "value" "true") }}
            {{- end }}
            {{- $patch := dict "imagePullPolicy" .Values.image.pullPolicy "resources" .Values.sidecar.resources "env" $env }}
            - {{ include "vpc-operator.image" . | print "--sidecar-image=" | quote }}
            - {{ toJson $patch | print "--sidecar-patch=" | quote }}
            {{- if .Values.sidecar.privileged }}
            - --sidecar-privileged
            {{- end }}
            {{- end }}
            {{- range .Values.manager.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with .Values.manager.extraEnv }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: vpc-metrics, containerPort: {{ $ports.metrics }}}
            - {name: health, containerPort: {{ $ports.health }}}
            - {name: jwks, containerPort: {{ $ports.jwks }}}
            - {name: webhook, containerPort: {{ $ports.webhook }}}
            - {name: xds, containerPort: {{ $ports.xds }}}
          {{- include "vpc-operator.probes" "health" | nindent 10 }}
          lifecycle:
            # The API server goes on calling the webhook until it has seen that this pod is leaving.
            preStop:
              sleep: {seconds: 2}
          resources:
            {{- toYaml .Values.manager.resources | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "vpc-operator.metadata" $role | nindent 2 }}
spec:
  ipFamilyPolicy: PreferDualStack
  selector:
    {{- include "vpc-operator.roleSelector" $role | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
    - {name: jwks, port: 8444, targetPort: jwks}
    - {name: xds, port: 18000, targetPort: xds}
---
{{ include "vpc-operator.disruptionBudget" $role }}

{{- define "vpc-operator.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end -}}
{{- end }}

{{- define "vpc-operator.container" -}}
image: {{ include "vpc-operator.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* A container that passes Pod Security "restricted". The image sets the user. */}}
{{- define "vpc-operator.restrictedContainer" -}}
{{ include "vpc-operator.container" . }}
securityContext:
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "vpc-operator.logFlags" -}}
- --log-level={{ .Values.logLevel }}
- --log-format={{ .Values.logFormat }}
{{- end }}

{{- define "vpc-operator.probes" -}}
startupProbe:
  httpGet: {path: /readyz, port: {{ . }}}
  periodSeconds: 1
  failureThreshold: 600
readinessProbe:
  httpGet: {path: /readyz, port: {{ . }}}
  periodSeconds: 5
  timeoutSeconds: 3
livenessProbe:
  httpGet: {path: /livez, port: {{ . }}}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{/* Takes a role, and gives the key of its values. */}}
{{- define "vpc-operator.valuesKey" -}}
{{ eq . "device-gateway" | ternary "devices" . }}
{{- end }}

{{/* Takes the root, a role and its metrics port. */}}
{{- define "vpc-operator.podMetadata" -}}
{{- $root := first . }}
{{- $values := index $root.Values (index . 1 | include "vpc-operator.valuesKey") }}
{{- $labels := include "vpc-operator.clusterMetadata" (initial .) | fromYaml }}
{{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString (last .)) -}}
labels:
  {{- merge $labels.labels $values.podLabels | toYaml | nindent 2 }}
annotations:
  {{- merge dict $values.podAnnotations ($root.Values.monitoring.scrapeAnnotations | ternary $scrape dict) | toYaml | nindent 2 }}
{{- end }}

{{/* Takes the root, the role whose values say where the pod may run, and perhaps a default affinity. */}}
{{- define "vpc-operator.placement" -}}
{{- $root := first . }}
{{- $values := index $root.Values (index . 1 | include "vpc-operator.valuesKey") -}}
enableServiceLinks: false
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux") $values.nodeSelector | toYaml | nindent 2 }}
{{- range $key := list "priorityClassName" "tolerations" }}
{{- with index $values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- with merge (deepCopy $values.affinity) (rest (rest .) | first | default dict) }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
The placement of a role's replicas. Zones go by anti-affinity, since the scheduler skips every spread constraint on a node
that lacks the label of one. A Deployment's new pods avoid only each other: the old ones are about to go.
*/}}
{{- define "vpc-operator.replicaPlacement" -}}
{{- $peers := dict "labelSelector" (dict "matchLabels" (include "vpc-operator.roleSelector" . | fromYaml)) }}
{{- if ne (last .) "relay" }}
{{- $_ := set $peers "matchLabelKeys" (list "pod-template-hash") }}
{{- end }}
{{- $own := (index (first .).Values (last . | include "vpc-operator.valuesKey")).topologySpreadConstraints }}
{{- $terms := list }}
{{- range $key, $weight := dict "kubernetes.io/hostname" 100 "topology.kubernetes.io/zone" 50 }}
{{- $terms = append $terms (dict "weight" $weight "podAffinityTerm" (merge (dict "topologyKey" $key) $peers)) }}
{{- end }}
{{- $apart := dict "podAntiAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" $terms) }}
{{- $even := merge (dict "topologyKey" "kubernetes.io/hostname" "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway") $peers }}
{{- include "vpc-operator.placement" (append . $apart) }}
topologySpreadConstraints:
  {{- $own | default (list $even) | toYaml | nindent 2 }}
{{- end }}

{{/* What a gateway or a node joins networks with. */}}
{{- define "vpc-operator.joinFlags" -}}
- --token-file=/run/vpc/credential/token
- --ca-file=/run/vpc/trust/ca.crt
- --state-dir=/run/vpc/state
{{- end }}

{{- define "vpc-operator.joinMounts" -}}
volumeMounts:
  - {name: credential, mountPath: /run/vpc/credential, readOnly: true}
  - {name: trust, mountPath: /run/vpc/trust, readOnly: true}
{{- end }}

{{/* Takes whether the pod may start before the manager has made the CA. */}}
{{- define "vpc-operator.joinVolumes" -}}
volumes:
  - name: credential
    projected:
      sources:
        - serviceAccountToken: {path: token, audience: vpc.apoxy.dev, expirationSeconds: 3600}
  - name: trust
    secret: {secretName: vpc-trust, optional: {{ . }}}
{{- end }}

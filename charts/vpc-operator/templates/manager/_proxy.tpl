{{/* What the manager merges into the pods of managed Proxies. */}}
{{- define "vpc-operator.proxyTemplate" -}}
envoy:
  image: {{ quote .Values.proxy.image }}
  resources: {{ toJson .Values.proxy.resources }}
envoyArgs: {{ toJson .Values.proxy.args }}
agent:
  {{- include "vpc-operator.container" . | nindent 2 }}
  resources: {{ toJson .Values.proxy.sidecarResources }}
  env:
    - {name: VPC_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
    - {name: VPC_LOG_FORMAT, value: {{ quote .Values.logFormat }}}
    {{- if not .Values.sidecar.direct }}
    - {name: VPC_NO_DIRECT, value: "true"}
    {{- end }}
pod:
  metadata:
    labels: {{ toJson .Values.proxy.podLabels }}
    annotations: {{ toJson .Values.proxy.podAnnotations }}
  spec:
    {{- include "vpc-operator.placement" (list . "proxy") | nindent 4 }}
{{- end }}

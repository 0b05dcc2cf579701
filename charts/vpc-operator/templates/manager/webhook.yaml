{{- if .Values.sidecar.enabled -}}
# The manager fills in caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "vpc-operator.clusterMetadata" (list . "sidecar") | nindent 2 }}
webhooks:
  - name: sidecar.vpc.apoxy.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A pod that asks for a network must not start without it. No other pod comes here.
    failurePolicy: Fail
    # Keeps the agent first, and covers the containers that other webhooks add.
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 10
    clientConfig:
      service: {namespace: {{ .Release.Namespace | quote }}, name: vpc-manager, port: 443, path: /inject}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: vpc.apoxy.dev/network, operator: Exists}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ list .Release.Namespace "kube-system" "kube-public" "kube-node-lease" | concat .Values.sidecar.excludedNamespaces | uniq | toJson }}
{{- end }}

{{- define "vpc-operator.selector" -}}
app.kubernetes.io/name: vpc-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "vpc-operator.labels" -}}
{{ include "vpc-operator.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | replace "+" "_" | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The helpers below that take a list get the chart's root first, and then a role such as "relay". */}}

{{- define "vpc-operator.roleSelector" -}}
{{ include "vpc-operator.selector" (first .) }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* The object is named after the role, unless a name comes third. */}}
{{- define "vpc-operator.clusterMetadata" -}}
name: {{ eq (len .) 3 | ternary (last .) (print "vpc-" (index . 1)) }}
labels:
  {{- include "vpc-operator.labels" (first .) | nindent 2 }}
  app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "vpc-operator.metadata" -}}
{{ include "vpc-operator.clusterMetadata" . }}
namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* What binds the role's ServiceAccount to its Role or ClusterRole, as the third item says. */}}
{{- define "vpc-operator.binding" -}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ last . }}
  name: vpc-{{ index . 1 }}
subjects:
  - kind: ServiceAccount
    name: vpc-{{ index . 1 }}
    namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* A ServiceAccount, bound to the ClusterRole and the Role of the same name. */}}
{{- define "vpc-operator.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "vpc-operator.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "vpc-operator.clusterMetadata" . | nindent 2 }}
{{ include "vpc-operator.binding" (append . "ClusterRole") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "vpc-operator.metadata" . | nindent 2 }}
{{ include "vpc-operator.binding" (append . "Role") }}
{{- end }}

{{- define "vpc-operator.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "vpc-operator.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "vpc-operator.roleSelector" . | nindent 6 }}
{{- end }}

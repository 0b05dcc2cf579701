{{- $role := list . "uninstall" }}
{{- define "vpc-operator.afterUninstall" -}}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
# It runs after the managers have lost their rights, or they would put the finalizers back.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "vpc-operator.metadata" $role | nindent 2 }}
  {{- include "vpc-operator.afterUninstall" 1 | nindent 2 }}
spec:
  backoffLimit: 1
  activeDeadlineSeconds: 270
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels:
        {{- include "vpc-operator.roleSelector" $role | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: vpc-uninstall
      {{- include "vpc-operator.placement" (list . "manager") | nindent 6 }}
      containers:
        - name: remove-finalizers
          {{- include "vpc-operator.restrictedContainer" . | nindent 10 }}
          command: [vpc-manager, remove-finalizers]
          resources:
            {{- toYaml .Values.manager.resources | nindent 12 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "vpc-operator.metadata" $role | nindent 2 }}
  {{- include "vpc-operator.afterUninstall" 0 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "vpc-operator.clusterMetadata" $role | nindent 2 }}
  {{- include "vpc-operator.afterUninstall" 0 | nindent 2 }}
rules:
  - apiGroups: [core.apoxy.dev]
    resources: [tunnelnodes, proxies]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "vpc-operator.clusterMetadata" $role | nindent 2 }}
  {{- include "vpc-operator.afterUninstall" 0 | nindent 2 }}
{{ include "vpc-operator.binding" (append $role "ClusterRole") }}

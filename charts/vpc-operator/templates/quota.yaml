{{- $classes := list }}
{{- range $values := list .Values.manager .Values.relay .Values.proxy (.Values.bridge.enabled | ternary .Values.gateway dict) (.Values.devices.enabled | ternary .Values.devices dict) (.Values.node.enabled | ternary .Values.node dict) }}
{{- if has $values.priorityClassName (list "system-node-critical" "system-cluster-critical") }}
{{- $classes = append $classes $values.priorityClassName }}
{{- end }}
{{- end }}
{{- if $classes -}}
# GKE admits pods of these classes only to a namespace that has a quota for them. It need not limit anything.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "vpc-operator.metadata" (list . "critical-pods") | nindent 2 }}
spec:
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ uniq $classes | toJson }}}
{{- end }}

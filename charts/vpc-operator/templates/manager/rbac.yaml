{{- $role := list . "manager" -}}
{{ include "vpc-operator.account" $role }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "vpc-operator.clusterMetadata" $role | nindent 2 }}
rules:
  - apiGroups: [vpc.apoxy.dev]
    resources: [vpcnetworks, vpcservices, vpcpolicies, vpcdevices]
    verbs: [get, list, watch]
  - apiGroups: [vpc.apoxy.dev]
    resources: [vpcnetworks/status, vpcservices/status, vpcpolicies/status, relays/status, vpcusers/status, vpcdevices/status]
    verbs: [update]
  - apiGroups: [vpc.apoxy.dev]
    resources: [relays, tunnels, vpcsessions]
    verbs: [get, list, watch, delete]
  - apiGroups: [vpc.apoxy.dev]
    resources: [addressclaims, vpcusers]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [core.apoxy.dev]
    resources: [tunnelnodes]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [core.apoxy.dev]
    resources: [proxies]
    verbs: [get, list, watch, patch]
  - apiGroups: [core.apoxy.dev]
    resources: [tunnelnodes/status, proxies/status]
    verbs: [update]
  {{- if .Values.proxy.enabled }}
  # Members find a managed Proxy by a VPCService, and those have no namespace.
  - apiGroups: [vpc.apoxy.dev]
    resources: [vpcservices]
    verbs: [create, patch, delete]
  {{- end }}
  {{- if or .Values.bridge.enabled .Values.node.enabled }}
  # To tell whether Cilium takes pods' packets past vpc-node.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cilium-config]
    verbs: [list, watch]
  {{- end }}
  {{- if .Values.sidecar.enabled }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [vpc-sidecar]
    verbs: [list, watch, patch]
  # For the readiness of the pods that have a sidecar.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # A sidecar's requests and limits must fit them.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
  {{- end }}
  {{- if .Values.bridge.enabled }}
  - apiGroups: [""]
    resources: [namespaces, nodes, pods{{ if eq .Values.bridge.backendSource "endpoints" }}, endpoints{{ end }}]
    verbs: [list, watch]
  # The writes are for spec.publish.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch, create, update, delete]
  # Kubernetes leaves these behind when somebody has given a published Service a selector.
  - apiGroups: [""]
    resources: [endpoints]
    verbs: [delete]
  {{- end }}
  {{- if or .Values.bridge.enabled .Values.bridge.openGatesWhenOff }}
  # For the readiness gate.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "vpc-operator.metadata" $role | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [coordination.apoxy.dev]
    resources: [leases]
    verbs: [get, list, watch, delete]
  - apiGroups: [""]
    resources: [services]
    resourceNames: [vpc-relay, vpc-devices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [endpoints]
    resourceNames: [vpc-relay]
    verbs: [list, watch, update]
  {{- if .Values.node.enabled }}
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [vpc-node]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [daemonsets/status]
    resourceNames: [vpc-node]
    verbs: [patch]
  {{- end }}
  {{- if .Values.proxy.enabled }}
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [cert-manager.io]
    resources: [certificates]
    verbs: [list, create, patch, delete]
  {{- end }}
  # RBAC cannot limit a create to a name.
  - apiGroups: [""]
    resources: [endpoints]
    verbs: [create]
---
# Events about cluster-scoped objects go to the namespace "default".
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "vpc-operator.clusterMetadata" (append $role "vpc-manager-events") | nindent 2 }}
  namespace: default
rules:
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "vpc-operator.clusterMetadata" (append $role "vpc-manager-events") | nindent 2 }}
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vpc-manager-events}
subjects:
  - {kind: ServiceAccount, name: vpc-manager, namespace: {{ .Release.Namespace | quote }}}

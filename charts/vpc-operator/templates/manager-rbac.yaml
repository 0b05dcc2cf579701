{{ include "vpc-operator.account" (dict "name" "vpc-manager" "namespace" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vpc-manager
rules:
  - apiGroups: [vpc.apoxy.dev]
    resources: [vpcnetworks, vpcservices]
    verbs: [get, list, watch]
  - apiGroups: [vpc.apoxy.dev]
    resources: [vpcnetworks/status, vpcservices/status, relays/status]
    verbs: [update]
  - apiGroups: [vpc.apoxy.dev]
    resources: [relays, tunnels]
    verbs: [get, list, watch, delete]
  - apiGroups: [vpc.apoxy.dev]
    resources: [addressclaims]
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
  # Events about cluster-scoped objects go to the namespace "default".
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vpc-manager
  namespace: {{ .Release.Namespace | quote }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [coordination.apoxy.dev]
    resources: [leases]
    verbs: [get, list, watch, delete]

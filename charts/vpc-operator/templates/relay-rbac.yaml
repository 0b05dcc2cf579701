{{ include "vpc-operator.account" (dict "name" "vpc-relay" "namespace" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vpc-relay
rules:
  - apiGroups: [core.apoxy.dev]
    resources: [tunnelnodes]
    verbs: [list, watch]
  - apiGroups: [vpc.apoxy.dev]
    resources: [vpcnetworks, vpcservices]
    verbs: [list, watch]
  - apiGroups: [vpc.apoxy.dev]
    resources: [relays]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [vpc.apoxy.dev]
    resources: [tunnels]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [vpc.apoxy.dev]
    resources: [tunnels/status]
    verbs: [update]
  - apiGroups: [vpc.apoxy.dev]
    resources: [addressclaims]
    verbs: [get, list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vpc-relay
  namespace: {{ .Release.Namespace | quote }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [vpc-relay-tls]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [coordination.apoxy.dev]
    resources: [leases]
    verbs: [get, list, watch, create, patch, delete]

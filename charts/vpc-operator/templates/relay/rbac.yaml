{{- $role := list . "relay" -}}
{{ include "vpc-operator.account" $role }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "vpc-operator.clusterMetadata" $role | nindent 2 }}
rules:
  - apiGroups: [core.apoxy.dev]
    resources: [tunnelnodes]
    verbs: [list, watch]
  - apiGroups: [vpc.apoxy.dev]
    resources: [vpcnetworks, vpcservices, vpcpolicies, vpcusers, vpcdevices]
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
  - apiGroups: [vpc.apoxy.dev]
    resources: [vpcsessions]
    verbs: [get, list, watch, create]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  {{- if include "vpc-operator.relayReadsNode" . }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "vpc-operator.metadata" $role | nindent 2 }}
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
  - apiGroups: [""]
    resources: [services]
    resourceNames: [vpc-relay]
    verbs: [get]
  - apiGroups: [""]
    resources: [endpoints]
    resourceNames: [vpc-relay]
    verbs: [get, update]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [vpc-relay-ipv4, vpc-relay-ipv6]
    verbs: [get, update]
  {{- if and (include "vpc-operator.relayReadsService" .) .Values.relay.replicas }}
  - apiGroups: [""]
    resources: [services]
    resourceNames:
      {{- range until (int .Values.relay.replicas) }}
      - vpc-relay-{{ . }}
      {{- end }}
    verbs: [list, watch]
  {{- end }}

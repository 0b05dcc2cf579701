# Generated from src/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tunnels.vpc.apoxy.dev
spec:
  group: vpc.apoxy.dev
  names:
    categories:
    - vpc
    kind: Tunnel
    plural: tunnels
    shortNames:
    - vpctun
    singular: tunnel
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.networkRef.name
      name: Network
      type: string
    - jsonPath: .spec.relayRef.name
      name: Relay
      type: string
    - jsonPath: .status.addresses
      name: Addresses
      type: string
    - jsonPath: .spec.identity.user
      name: User
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          One connection of a member to a relay. It ends with the connection, and
          VPCServices select it by its labels.
        properties:
          spec:
            description: Who is connected, and where. The relay writes this.
            properties:
              identity:
                description: How the member was admitted.
                nullable: true
                properties:
                  issuer:
                    default: ""
                    description: >-
                      The object or the identity provider that issued the credential. A
                      ServiceAccount is written namespace/name.
                    type: string
                  kind:
                    description: "The kind of credential: NetworkToken, TunnelNode, ServiceAccount, IdentityProvider or VPCDevice."
                    type: string
                  name:
                    default: ""
                    description: The name that the member joined under, or its pod's.
                    type: string
                  user:
                    description: The person or job that has logged in, or the user of the member's TunnelNode.
                    nullable: true
                    type: string
                  userRef:
                    description: The VPCUser of a member that has logged in.
                    nullable: true
                    properties:
                      name:
                        description: The object's name.
                        maxLength: 253
                        type: string
                    required:
                    - name
                    type: object
                required:
                - kind
                type: object
              networkRef:
                description: The VPCNetwork that the member joined.
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    type: string
                required:
                - name
                type: object
              nodeName:
                description: The node that the member has declared.
                nullable: true
                type: string
              podRef:
                description: >-
                  The member's pod, if that has the network's label. The member is ready only
                  while the pod's containers are.
                nullable: true
                properties:
                  name:
                    description: The pod's name.
                    type: string
                  namespace:
                    description: The pod's namespace.
                    type: string
                  uid:
                    description: The pod's UID.
                    type: string
                required:
                - name
                - namespace
                - uid
                type: object
              publicKey:
                description: The member's WireGuard public key, in base64.
                nullable: true
                type: string
              relayRef:
                description: The Relay that holds the connection.
                nullable: true
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    type: string
                required:
                - name
                type: object
              zone:
                description: The zone that the member has declared.
                nullable: true
                type: string
            required:
            - networkRef
            type: object
          status:
            description: >-
              What the member can be reached at. Empty until its packets get through, and
              while the relay hears nothing from it.
            nullable: true
            properties:
              addresses:
                description: The member's IPv6 /96, whose base is its address, and its IPv4 /32.
                items:
                  type: string
                type: array
              advertisedDomains:
                description: The names that it routes.
                items:
                  type: string
                type: array
              advertisedRoutes:
                description: The ranges that the member routes for the network.
                items:
                  type: string
                type: array
              backendsDigest:
                description: >-
                  A hash of the slice that has that version, since a restored etcd gives versions
                  out again.
                format: int64
                nullable: true
                type: integer
              backendsVersion:
                description: >-
                  A gateway has programmed its network's backend EndpointSlices up to this
                  resourceVersion.
                format: int64
                nullable: true
                type: integer
              closedPorts:
                description: >-
                  The target ports of its services at which it has found, for several seconds,
                  that nothing listens.
                items:
                  properties:
                    backend:
                      description: "At a gateway: the address and port of the first backend that is closed."
                      nullable: true
                      type: string
                    backends:
                      description: "At a gateway: how many backends are closed."
                      format: int64
                      nullable: true
                      type: integer
                    port:
                      description: The member's port.
                      format: int32
                      type: integer
                    protocol:
                      description: TCP or UDP.
                      type: string
                    reason:
                      description: NoListener, LoopbackOnly, NotExposed or NoAnswer.
                      type: string
                  required:
                  - port
                  - protocol
                  - reason
                  type: object
                type: array
              clusterNode:
                description: >-
                  It is a node of the cluster. It carries its pods' connections and takes none,
                  so it is never ready.
                type: boolean
              probes:
                description: >-
                  The results of the test connections that its annotations ask for, as `kubectl
                  vpc can-reach --probe` does.
                items:
                  properties:
                    address:
                      description: The address and port that had this outcome.
                      type: string
                    id:
                      description: >-
                        What follows probe.vpc.apoxy.dev/ in the key of the annotation that has asked
                        for it.
                      type: string
                    micros:
                      description: How long the attempt took, in microseconds.
                      format: int64
                      type: integer
                    outcome:
                      description: Connected, Refused, TimedOut, Unreachable, NotRouted or Busy.
                      type: string
                  required:
                  - address
                  - id
                  - micros
                  - outcome
                  type: object
                type: array
              ready:
                description: Whether its health check passes. Absent means yes.
                nullable: true
                type: boolean
              stateGeneration:
                description: >-
                  Of a member's Tunnels, the one with the highest has its latest ready and
                  terminating.
                format: int64
                nullable: true
                type: integer
              terminating:
                description: Whether its agent is shutting down. Absent means no.
                nullable: true
                type: boolean
            type: object
        required:
        - spec
        type: object
    selectableFields:
    - jsonPath: .spec.networkRef.name
    - jsonPath: .spec.relayRef.name
    served: true
    storage: true
    subresources:
      status: {}

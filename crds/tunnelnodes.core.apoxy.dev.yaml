# Generated from src/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tunnelnodes.core.apoxy.dev
spec:
  group: core.apoxy.dev
  names:
    categories:
    - vpc
    kind: TunnelNode
    plural: tunnelnodes
    shortNames:
    - vpcnode
    singular: tunnelnode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.networkRef.name
      name: Network
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=="Connected")].status
      name: Connected
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha
    schema:
      openAPIV3Schema:
        description: >-
          An identity for one machine, or a group of them. Its token enrols an agent's
          key, which admits it from then on.
        properties:
          spec:
            default: {}
            description: Where the machine may join, and as what.
            properties:
              allowedDomains:
                description: >-
                  The names that its members may route with --route-domain. *.example.com allows
                  every name below that.
                items:
                  maxLength: 253
                  pattern: ^(\*\.)?([A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?(\.|$))+$
                  type: string
                maxItems: 64
                type: array
              allowedLabels:
                additionalProperties:
                  items:
                    type: string
                  type: array
                description: "Labels that its members may declare: for each key the allowed values, or * for any."
                maxProperties: 32
                type: object
                x-kubernetes-validations:
                - message: must be valid labels, outside vpc.apoxy.dev and tunnel.apoxy.dev
                  rule: >-
                    self.all(key, !format.qualifiedName().validate(key).hasValue() &&
                    !key.matches('(^|[.])(vpc|tunnel)[.]apoxy[.]dev/'))
              allowedRoutes:
                description: >-
                  The ranges within which its members may declare routes. A default route allows
                  only public ranges, and only with egressGateway.
                items:
                  maxLength: 49
                  type: string
                maxItems: 64
                type: array
                x-kubernetes-validations:
                - message: each route must be a CIDR, such as 10.1.0.0/16
                  rule: self.all(route, isCIDR(route))
              egressGateway:
                description: >-
                  Whether its agents may offer a default route, if their network allows any.
                  Absent leaves it to allowedRoutes.
                nullable: true
                properties:
                  enabled:
                    default: false
                    description: >-
                      Whether a member may offer a default route, and a holder of the network's token
                      any range that is not private.
                    type: boolean
                type: object
              expiresAt:
                description: When its agents stop being admitted, enrolled ones too.
                format: date-time
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be before the year 9999; leave it out for never
                  rule: self < timestamp('9999-01-01T00:00:00Z')
              labels:
                additionalProperties:
                  maxLength: 63
                  type: string
                description: Labels that its members get.
                maxProperties: 32
                type: object
                x-kubernetes-validations:
                - message: must be valid labels, outside vpc.apoxy.dev and tunnel.apoxy.dev
                  rule: >-
                    self.all(key, !format.qualifiedName().validate(key).hasValue() &&
                    !key.matches('(^|[.])(vpc|tunnel)[.]apoxy[.]dev/') &&
                    self[key].matches(r'^([^\W_]([-.\w]*[^\W_])?)?$'))
              maxAgents:
                description: >-
                  How many keys may be enrolled, connected or not. Revoking a key, or deleting
                  its AddressClaim, frees its place.
                format: int32
                minimum: 1.0
                nullable: true
                type: integer
              networkRef:
                description: The VPCNetwork that its agents join. Without one, they are refused.
                nullable: true
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    type: string
                required:
                - name
                type: object
                x-kubernetes-validations:
                - fieldPath: .name
                  message: "must be a DNS label: at most 63 lower-case letters, digits and inner hyphens"
                  rule: self.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')
              ttlAfterDisconnect:
                description: >-
                  Deletes the TunnelNode this long after its last agent, or its network, has
                  gone. One that has never connected stays.
                maxLength: 32
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 30s or 1h30m, of at most ten years
                  rule: >-
                    self.matches('^(0|([0-9]{1,5}([.][0-9]+)?(ms|s|m|h))+)$') && duration(self) <=
                    duration('87600h')
              user:
                description: >-
                  The person whom it is for, as Tunnels and `kubectl vpc` show. `kubectl vpc
                  connect` sets it, and `revoke --user` finds it by this.
                maxLength: 512
                nullable: true
                type: string
            type: object
          status:
            description: Its credential, and who uses it.
            nullable: true
            properties:
              addresses:
                description: The ready relays that serve its network, as host:port.
                items:
                  type: string
                type: array
              agents:
                description: >-
                  Up to 1,000 of its agents. One that has left stays for the manager's
                  --relay-grace-period.
                items:
                  description: One agent that has joined with the TunnelNode.
                  properties:
                    agentAddress:
                      description: >-
                        Its first address, the base of an IPv6 /96. An entry without one gets addresses
                        of the system network.
                      nullable: true
                      type: string
                    agentAddresses:
                      description: Its further addresses.
                      items:
                        type: string
                      type: array
                    connectedAt:
                      description: When it connected.
                      format: date-time
                      nullable: true
                      type: string
                    labels:
                      additionalProperties:
                        type: string
                      description: The labels that it was given or has declared.
                      type: object
                    name:
                      description: The agent's name.
                      type: string
                    privateAddress:
                      description: Its address outside the overlay, if whoever wrote the entry gave one.
                      nullable: true
                      type: string
                  required:
                  - name
                  type: object
                type: array
              conditions:
                description: Ready, Connected and FieldsIgnored.
                items:
                  description: One aspect of an object's state.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      nullable: true
                      type: string
                    message:
                      default: ""
                      description: The cause, and what to do about it, for people.
                      type: string
                    observedGeneration:
                      description: The metadata.generation that this was computed from.
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      default: ""
                      description: The cause, as one word for programs.
                      type: string
                    status:
                      description: True, False or Unknown.
                      type: string
                    type:
                      description: The aspect, such as Ready.
                      type: string
                  required:
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              credentials:
                description: Its token.
                nullable: true
                properties:
                  id:
                    description: "Names the credential: the token's SHA-256, or for a TunnelNode an ID that all its tokens carry."
                    nullable: true
                    type: string
                  secretRef:
                    description: >-
                      The Secret that holds the keys token and ca.crt. Deleting it revokes the
                      credential, and a new one is made.
                    nullable: true
                    properties:
                      name:
                        description: The Secret's name.
                        type: string
                      namespace:
                        description: The Secret's namespace.
                        type: string
                    required:
                    - name
                    - namespace
                    type: object
                  token:
                    description: The token itself, only when the manager runs with --credentials-in-status.
                    nullable: true
                    type: string
                type: object
              enrolments:
                description: Its enrolments, as last counted. If one of them ends, the token is replaced.
                nullable: true
                properties:
                  count:
                    description: How many keys are enrolled.
                    format: int64
                    type: integer
                  newest:
                    description: When the newest of their AddressClaims was made.
                    format: date-time
                    type: string
                required:
                - count
                - newest
                type: object
              tokensValidFrom:
                description: A token whose iat is lower enrols nobody. It rises whenever an enrolment ends.
                format: int64
                nullable: true
                type: integer
            type: object
        type: object
        x-kubernetes-validations:
        - message: "metadata.name must be a DNS label: at most 63 lower-case letters, digits and inner hyphens"
          rule: self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')
    served: true
    storage: true
    subresources:
      status: {}

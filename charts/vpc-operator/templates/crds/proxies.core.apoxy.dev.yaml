# Generated from src/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: proxies.core.apoxy.dev
spec:
  group: core.apoxy.dev
  names:
    categories:
    - vpc
    kind: Proxy
    plural: proxies
    shortNames:
    - vpcproxy
    singular: proxy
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
    - jsonPath: .status.addresses
      name: Addresses
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha2
    schema:
      openAPIV3Schema:
        description: >-
          Envoy as the front door of a network. With provider kubernetes the manager runs
          the Envoys. Otherwise you run each beside an agent, and the manager configures
          them.
        properties:
          spec:
            default: {}
            description: What its Envoys serve.
            properties:
              listeners:
                description: The ports that its Envoys listen on.
                items:
                  description: "One port: TCP to a service, or HTTP by routes."
                  properties:
                    address:
                      description: "The address to listen on. Absent means 0.0.0.0; :: takes both families. The Envoys that the manager runs listen only in the network."
                      maxLength: 45
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IP address
                        rule: isIP(self)
                    port:
                      description: The TCP port.
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      type: integer
                    routes:
                      description: >-
                        Where HTTP requests go. A route for the request's host wins, and then the
                        longest path prefix.
                      items:
                        description: Sends the HTTP requests for a host and a path prefix to a service.
                        properties:
                          host:
                            description: The request's host, without a port. It may start with *. and absent means any.
                            maxLength: 253
                            nullable: true
                            type: string
                            x-kubernetes-validations:
                            - message: must be a lower-case host name, such as *.example.com
                              rule: self.matches('^([*][.])?[-a-z0-9.]+$')
                          pathPrefix:
                            description: "Matches whole segments: /api takes /api/v1 but not /apis. Absent means /."
                            maxLength: 253
                            nullable: true
                            type: string
                            x-kubernetes-validations:
                            - message: must be a path that starts with /
                              rule: self.matches('^/[^?# ]*$')
                          service:
                            description: Where such requests go.
                            properties:
                              name:
                                description: A VPCService of the network.
                                maxLength: 253
                                minLength: 1
                                type: string
                              port:
                                description: >-
                                  The service's port, which is the one that its members listen on unless the
                                  service maps it to another.
                                format: int32
                                maximum: 65535.0
                                minimum: 1.0
                                type: integer
                            required:
                            - name
                            - port
                            type: object
                        required:
                        - service
                        type: object
                      maxItems: 128
                      minItems: 1
                      type: array
                    service:
                      description: Where each TCP connection goes.
                      nullable: true
                      properties:
                        name:
                          description: A VPCService of the network.
                          maxLength: 253
                          minLength: 1
                          type: string
                        port:
                          description: >-
                            The service's port, which is the one that its members listen on unless the
                            service maps it to another.
                          format: int32
                          maximum: 65535.0
                          minimum: 1.0
                          type: integer
                      required:
                      - name
                      - port
                      type: object
                    tls:
                      description: Ends TLS at the Envoy.
                      nullable: true
                      properties:
                        issuerRef:
                          description: Has cert-manager issue one certificate for the hosts of the listener's routes.
                          nullable: true
                          properties:
                            group:
                              description: An external issuer's API group.
                              maxLength: 253
                              nullable: true
                              type: string
                            kind:
                              description: >-
                                ClusterIssuer, or an external issuer's kind. Absent means an Issuer in the
                                manager's namespace.
                              maxLength: 63
                              nullable: true
                              type: string
                            name:
                              description: The issuer's name.
                              maxLength: 253
                              minLength: 1
                              type: string
                          required:
                          - name
                          type: object
                        secretRef:
                          description: >-
                            A Secret with tls.crt and tls.key. Its annotation vpc.apoxy.dev/allow-networks
                            must list the network.
                          nullable: true
                          properties:
                            name:
                              description: The Secret's name.
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: must be the name of a Secret
                                rule: self.matches('^[a-z0-9][-a-z0-9.]*$')
                            namespace:
                              description: The Secret's namespace.
                              maxLength: 63
                              type: string
                              x-kubernetes-validations:
                              - message: must be the name of a namespace
                                rule: self.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')
                          required:
                          - name
                          - namespace
                          type: object
                      type: object
                      x-kubernetes-validations:
                      - message: give at most one of secretRef and issuerRef
                        rule: "!has(self.secretRef) || !has(self.issuerRef)"
                  required:
                  - port
                  type: object
                  x-kubernetes-validations:
                  - message: give either service, for TCP, or routes, for HTTP
                    rule: has(self.service) != has(self.routes)
                maxItems: 64
                type: array
                x-kubernetes-list-map-keys:
                - port
                x-kubernetes-list-type: map
              networkRef:
                description: The VPCNetwork whose services it leads to.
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
              provider:
                description: >-
                  With kubernetes the manager runs the Envoys, for the network's members. With
                  unmanaged you run them. Absent means cloud, which is like unmanaged but allows no
                  telemetry.
                maxLength: 63
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be cloud, kubernetes or unmanaged
                  rule: self in ['', 'cloud', 'kubernetes', 'unmanaged']
              replicas:
                description: How many Envoys the manager runs, with the provider kubernetes. Absent means 2.
                format: int32
                maximum: 64.0
                minimum: 0.0
                nullable: true
                type: integer
              shutdown:
                default:
                  drainTimeout: 30s
                  minimumDrainTime: 30s
                description: How an Envoy that was started by the Secret's run.sh drains.
                properties:
                  drainTimeout:
                    default: 30s
                    description: >-
                      The longest that open connections are waited for, at shutdown and when their
                      listener changes.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 30s or 1h30m, of at most ten years
                      rule: >-
                        self.matches('^(0|([0-9]{1,5}([.][0-9]+)?(ms|s|m|h))+)$') && duration(self) <=
                        duration('87600h')
                  minimumDrainTime:
                    default: 30s
                    description: How long it keeps serving after SIGTERM, even with no connection open.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 30s or 1h30m, of at most ten years
                      rule: >-
                        self.matches('^(0|([0-9]{1,5}([.][0-9]+)?(ms|s|m|h))+)$') && duration(self) <=
                        duration('87600h')
                type: object
                x-kubernetes-validations:
                - fieldPath: .minimumDrainTime
                  message: must not be longer than drainTimeout; each is 30s by default
                  rule: duration(self.minimumDrainTime) <= duration(self.drainTimeout)
              telemetry:
                description: Logs and traces.
                nullable: true
                properties:
                  accessLogs:
                    description: One line for each request or TCP connection, on Envoy's standard output.
                    nullable: true
                    properties:
                      json:
                        additionalProperties:
                          type: string
                        description: >-
                          For each field of the JSON line, an Envoy format string. Without any, lines
                          have Envoy's default form.
                        type: object
                    type: object
                  contentLogs:
                    description: Accepted, and reported in the condition FieldsIgnored.
                    nullable: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  otelCollectorConfig:
                    description: Accepted, and reported in the condition FieldsIgnored.
                    nullable: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  thirdPartySinks:
                    description: Accepted, and reported in the condition FieldsIgnored.
                    nullable: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  tracing:
                    description: Accepted, and reported in the condition FieldsIgnored.
                    nullable: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
            type: object
            x-kubernetes-validations:
            - fieldPath: .telemetry
              message: "cannot be set for the provider cloud, which is the default: set provider to kubernetes or unmanaged"
              rule: >-
                has(self.provider) && self.provider in ['kubernetes', 'unmanaged'] ||
                !has(self.telemetry) || !(has(self.telemetry.accessLogs) ||
                has(self.telemetry.contentLogs) || has(self.telemetry.tracing) || has(self.telemetry.otelCollectorConfig) ||
                has(self.telemetry.thirdPartySinks))
            - fieldPath: .networkRef
              message: is required with listeners
              rule: has(self.networkRef) || !has(self.listeners) || size(self.listeners) == 0
          status:
            description: Its credential, and its Envoys.
            nullable: true
            properties:
              addresses:
                description: Each replica's external address, or else its internal one.
                items:
                  type: string
                type: array
              conditions:
                description: Ready, ResolvedRefs, HostsAccepted, ConfigAccepted, OnNetwork and FieldsIgnored.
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
                description: >-
                  Its token. The Secret also holds envoy.json, a bootstrap file, and run.sh,
                  which starts Envoy with it.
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
              replicas:
                description: The Envoys that are connected to a manager.
                items:
                  description: One Envoy that is connected to a manager.
                  properties:
                    addresses:
                      description: Its addresses.
                      items:
                        description: One address of a replica.
                        properties:
                          address:
                            description: The address.
                            type: string
                          type:
                            description: ExternalIP, InternalIP or InternalULA.
                            type: string
                        required:
                        - address
                        - type
                        type: object
                      type: array
                    connectedAt:
                      description: When it made its first request to this manager.
                      format: date-time
                      nullable: true
                      type: string
                    locality:
                      description: The region and zone that it gave.
                      nullable: true
                      type: string
                    manager:
                      default: ""
                      description: The manager that it is connected to, which keeps this entry.
                      type: string
                    name:
                      description: The name in its node metadata, or else its node ID.
                      type: string
                    onNetwork:
                      description: >-
                        Whether it finds a connected agent of the Proxy's network on its host. Absent
                        until it has reported.
                      nullable: true
                      type: boolean
                    rejection:
                      description: Why it has rejected its latest configuration, if it has.
                      nullable: true
                      type: string
                  required:
                  - name
                  type: object
                type: array
            type: object
        type: object
        x-kubernetes-validations:
        - message: metadata.name must have at most 243 characters, to name its Secret
          rule: size(self.metadata.name) <= 243
    served: true
    storage: true
    subresources:
      status: {}

# Generated from src/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: vpcpolicies.vpc.apoxy.dev
spec:
  group: vpc.apoxy.dev
  names:
    categories:
    - vpc
    kind: VPCPolicy
    plural: vpcpolicies
    shortNames:
    - vpcpol
    singular: vpcpolicy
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
    - jsonPath: .status.conditions[?(@.type=="Matched")].status
      name: Matched
      type: string
    - jsonPath: .status.conditions[?(@.type=="LabelsTrusted")].status
      name: Labels Trusted
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Allows connections in a network whose defaultAction is Deny. Policies only add
          to each other.
        properties:
          spec:
            description: Who may open connections, and to what.
            properties:
              from:
                description: The members that may open connections. Any entry will do.
                items:
                  description: A set of members that may open connections.
                  properties:
                    selector:
                      description: Selects members by the labels of their Tunnels. An empty one selects them all.
                      properties:
                        matchExpressions:
                          description: Further requirements on labels.
                          items:
                            description: A requirement on one label.
                            properties:
                              key:
                                description: The label's key.
                                maxLength: 317
                                type: string
                                x-kubernetes-validations:
                                - message: must be a label key, such as app or example.com/tier
                                  rule: "!format.qualifiedName().validate(self).hasValue()"
                              operator:
                                description: In, NotIn, Exists or DoesNotExist.
                                maxLength: 63
                                type: string
                                x-kubernetes-validations:
                                - message: must be In, NotIn, Exists or DoesNotExist
                                  rule: self in ['In', 'NotIn', 'Exists', 'DoesNotExist']
                              values:
                                description: The values for In and NotIn.
                                items:
                                  maxLength: 63
                                  type: string
                                maxItems: 64
                                type: array
                                x-kubernetes-validations:
                                - message: "each value must be a label value: at most 63 letters, digits and inner -_."
                                  rule: self.all(value, !format.labelValue().validate(value).hasValue())
                            required:
                            - key
                            - operator
                            type: object
                            x-kubernetes-validations:
                            - message: values is required with the operators In and NotIn, and forbidden with any other
                              rule: >-
                                (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                                0)
                          maxItems: 8
                          type: array
                        matchLabels:
                          additionalProperties:
                            maxLength: 63
                            type: string
                          description: Labels that must be present with exactly these values.
                          maxProperties: 64
                          type: object
                          x-kubernetes-validations:
                          - message: each key must be a label key, such as app or example.com/tier
                            rule: self.all(key, !format.qualifiedName().validate(key).hasValue())
                          - message: "each value must be a label value: at most 63 letters, digits and inner -_."
                            rule: self.all(key, !format.labelValue().validate(self[key]).hasValue())
                      type: object
                  required:
                  - selector
                  type: object
                maxItems: 16
                minItems: 1
                type: array
              networkRef:
                description: The VPCNetwork that it applies in. It need not exist yet.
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
              to:
                description: What they may reach.
                items:
                  description: >-
                    The members, service, address range or names that connections may go to, and on
                    which ports.
                  properties:
                    cidr:
                      description: >-
                        Addresses behind routers and exit nodes. 0.0.0.0/0 and ::/0 mean only public
                        addresses, through exit nodes.
                      maxLength: 49
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: must be a CIDR with no host bits set, such as 10.1.0.0/16
                        rule: isCIDR(self) && cidr(self) == cidr(self).masked()
                    domain:
                      description: >-
                        Names that routers carry with --route-domain, such as db.example.com, or
                        *.example.com for all below that.
                      maxLength: 253
                      nullable: true
                      pattern: ^(\*\.)?([A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?(\.|$))+$
                      type: string
                    ports:
                      description: >-
                        Absent means every port and protocol. For a service with ports, these are the
                        ones that clients connect to.
                      items:
                        description: One port, a range of ports, or all of a protocol.
                        properties:
                          endPort:
                            description: The last port of the range.
                            format: int32
                            maximum: 65535.0
                            minimum: 1.0
                            nullable: true
                            type: integer
                          port:
                            description: The port, or the first of a range. Absent means every port of the protocol.
                            format: int32
                            maximum: 65535.0
                            minimum: 1.0
                            nullable: true
                            type: integer
                          protocol:
                            default: TCP
                            description: TCP, UDP, SCTP, or ICMP for ping in either family.
                            maxLength: 63
                            type: string
                            x-kubernetes-validations:
                            - message: must be TCP, UDP, SCTP or ICMP
                              rule: self in ['TCP', 'UDP', 'SCTP', 'ICMP']
                        type: object
                        x-kubernetes-validations:
                        - message: endPort needs a port, and must not be below it
                          rule: "!has(self.endPort) || has(self.port) && self.endPort >= self.port"
                        - message: ICMP has no ports
                          rule: self.protocol != 'ICMP' || !has(self.port)
                      maxItems: 64
                      minItems: 1
                      type: array
                    selector:
                      description: >-
                        Members, by the labels of their Tunnels. An empty one selects them all, but for
                        gateways.
                      nullable: true
                      properties:
                        matchExpressions:
                          description: Further requirements on labels.
                          items:
                            description: A requirement on one label.
                            properties:
                              key:
                                description: The label's key.
                                maxLength: 317
                                type: string
                                x-kubernetes-validations:
                                - message: must be a label key, such as app or example.com/tier
                                  rule: "!format.qualifiedName().validate(self).hasValue()"
                              operator:
                                description: In, NotIn, Exists or DoesNotExist.
                                maxLength: 63
                                type: string
                                x-kubernetes-validations:
                                - message: must be In, NotIn, Exists or DoesNotExist
                                  rule: self in ['In', 'NotIn', 'Exists', 'DoesNotExist']
                              values:
                                description: The values for In and NotIn.
                                items:
                                  maxLength: 63
                                  type: string
                                maxItems: 64
                                type: array
                                x-kubernetes-validations:
                                - message: "each value must be a label value: at most 63 letters, digits and inner -_."
                                  rule: self.all(value, !format.labelValue().validate(value).hasValue())
                            required:
                            - key
                            - operator
                            type: object
                            x-kubernetes-validations:
                            - message: values is required with the operators In and NotIn, and forbidden with any other
                              rule: >-
                                (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                                0)
                          maxItems: 8
                          type: array
                        matchLabels:
                          additionalProperties:
                            maxLength: 63
                            type: string
                          description: Labels that must be present with exactly these values.
                          maxProperties: 64
                          type: object
                          x-kubernetes-validations:
                          - message: each key must be a label key, such as app or example.com/tier
                            rule: self.all(key, !format.qualifiedName().validate(key).hasValue())
                          - message: "each value must be a label value: at most 63 letters, digits and inner -_."
                            rule: self.all(key, !format.labelValue().validate(self[key]).hasValue())
                      type: object
                    service:
                      description: The name of a VPCService in the same network.
                      maxLength: 253
                      minLength: 1
                      nullable: true
                      type: string
                  type: object
                  x-kubernetes-validations:
                  - message: give exactly one of selector, service, cidr and domain
                    rule: "[has(self.selector), has(self.service), has(self.cidr), has(self.domain)].exists_one(given, given)"
                maxItems: 16
                minItems: 1
                type: array
            required:
            - from
            - networkRef
            - to
            type: object
          status:
            description: Whether it does what it says.
            nullable: true
            properties:
              conditions:
                description: Ready, ResolvedRefs, Matched and LabelsTrusted.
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
            type: object
        required:
        - spec
        type: object
    selectableFields:
    - jsonPath: .spec.networkRef.name
    served: true
    storage: true
    subresources:
      status: {}

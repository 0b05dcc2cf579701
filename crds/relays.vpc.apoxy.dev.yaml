# Generated from src/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: relays.vpc.apoxy.dev
spec:
  group: vpc.apoxy.dev
  names:
    categories:
    - vpc
    kind: Relay
    plural: relays
    shortNames:
    - vpcrelay
    singular: relay
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.ready
      name: Ready
      type: boolean
    - jsonPath: .status.conditions[?(@.type=="Linked")].status
      name: Linked
      type: string
    - jsonPath: .spec.addresses
      name: Addresses
      type: string
    - jsonPath: .spec.sharedAddresses
      name: Shared
      type: string
    - jsonPath: .spec.internalAddresses
      name: Internal
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A running relay, which admits members and forwards their encrypted packets. It
          registers itself.
        properties:
          spec:
            default: {}
            description: How to reach the relay, and whom it serves. The relay writes this.
            properties:
              addresses:
                description: Where members reach the relay, as host:port, over TCP and UDP alike.
                items:
                  maxLength: 260
                  type: string
                maxItems: 16
                type: array
                x-kubernetes-validations:
                - message: each address must be host:port, such as relay.example.com:6081
                  rule: self.all(a, a.matches('^(\\[[0-9a-fA-F:.]+\\]|[-A-Za-z0-9.]+):[0-9]{1,5}$'))
              deviceGateway:
                description: A device gateway is connected to it, so it takes devices' packets.
                type: boolean
              draining:
                description: The relay is shutting down. It is not ready, and its members move to others.
                type: boolean
              internalAddresses:
                description: The same, for pods and other relays in its cluster.
                items:
                  maxLength: 260
                  type: string
                maxItems: 16
                type: array
                x-kubernetes-validations:
                - message: each address must be host:port, such as relay.example.com:6081
                  rule: self.all(a, a.matches('^(\\[[0-9a-fA-F:.]+\\]|[-A-Za-z0-9.]+):[0-9]{1,5}$'))
              networkSelector:
                description: The VPCNetworks that the relay serves. Absent means all.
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
                    maxItems: 64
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
              sharedAddresses:
                description: >-
                  Where members reach any of the relays over TCP, and devices over UDP, as
                  host:port. These still work when this relay has moved.
                items:
                  maxLength: 260
                  type: string
                maxItems: 16
                type: array
                x-kubernetes-validations:
                - message: each address must be host:port, such as relay.example.com:6081
                  rule: self.all(a, a.matches('^(\\[[0-9a-fA-F:.]+\\]|[-A-Za-z0-9.]+):[0-9]{1,5}$'))
              unreachable:
                description: The other relays that it has had no link to for 5 s or more.
                items:
                  description: Another relay that this one has no link to.
                  properties:
                    cause:
                      description: Why there is no link.
                      type: string
                    name:
                      description: The other Relay.
                      type: string
                  required:
                  - cause
                  - name
                  type: object
                maxItems: 256
                type: array
            type: object
          status:
            description: Whether the relay is alive. Only the manager writes this.
            nullable: true
            properties:
              conditions:
                description: Ready and, while it is, Linked.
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
              ready:
                description: Whether the relay keeps renewing its Lease, and is not draining.
                nullable: true
                type: boolean
            type: object
        type: object
        x-kubernetes-validations:
        - message: "metadata.name must be a DNS label: at most 63 lower-case letters, digits and inner hyphens"
          rule: self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')
    served: true
    storage: true
    subresources:
      status: {}

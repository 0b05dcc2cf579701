# Generated from src/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: vpcdevices.vpc.apoxy.dev
spec:
  group: vpc.apoxy.dev
  names:
    categories:
    - vpc
    kind: VPCDevice
    plural: vpcdevices
    shortNames:
    - vpcdev
    singular: vpcdevice
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.networkRef.name
      name: Network
      type: string
    - jsonPath: .status.addresses
      name: Addresses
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
    - jsonPath: .status.conditions[?(@.type=="ConfigCurrent")].status
      name: Current
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A phone, router or other machine that joins with the stock WireGuard app,
          through a device gateway.
        properties:
          spec:
            description: Which key joins which network, and as what.
            properties:
              endpoint:
                description: >-
                  The host:port that it dials, in place of the one that the manager finds. It
                  must lead to relays over UDP.
                maxLength: 260
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be host:port, such as vpn.example.com:6081
                  rule: self.matches('^(\\[[0-9a-fA-F:.]+\\]|[-A-Za-z0-9.]+):[0-9]{1,5}$')
              excludedRoutes:
                description: >-
                  Ranges that its file leaves out of the routers' subnets, such as the LAN that
                  it is on.
                items:
                  maxLength: 49
                  type: string
                maxItems: 16
                type: array
                x-kubernetes-validations:
                - message: each route must be a CIDR, such as 192.168.1.0/24
                  rule: self.all(route, isCIDR(route))
              exitNode:
                description: >-
                  The exit node that carries all its other traffic, named as for an agent's
                  --exit-node.
                maxLength: 253
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be a member's name, such as office or office.node
                  rule: self.matches('^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$')
              expiresAt:
                description: When its traffic ends.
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
                description: The labels that services and policies select it by.
                maxProperties: 32
                type: object
                x-kubernetes-validations:
                - message: must be valid labels, outside vpc.apoxy.dev and tunnel.apoxy.dev
                  rule: >-
                    self.all(key, !format.qualifiedName().validate(key).hasValue() &&
                    !key.matches('(^|[.])(vpc|tunnel)[.]apoxy[.]dev/') &&
                    self[key].matches(r'^([^\W_]([-.\w]*[^\W_])?)?$'))
              networkRef:
                description: The VPCNetwork that it joins.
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
                - message: "is immutable: remove the device, and add it to the other network"
                  rule: self == oldSelf
              publicKey:
                description: >-
                  Its WireGuard public key, as `wg pubkey` prints it. No other VPCDevice may have
                  the same. Changing it keeps the addresses.
                maxLength: 128
                type: string
                x-kubernetes-validations:
                - message: "must be a WireGuard public key: 44 characters of base64, as `wg pubkey` prints them"
                  rule: self.matches('^[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=$')
            required:
            - networkRef
            - publicKey
            type: object
          status:
            description: >-
              Its addresses and name, and what its file must hold. Nothing here changes with
              a handshake.
            nullable: true
            properties:
              addresses:
                description: >-
                  Its IPv6 address and, unless the network had none left, its IPv4 address. They
                  last as long as the VPCDevice.
                items:
                  type: string
                type: array
              conditions:
                description: Ready, Connected, ConfigCurrent, StableEndpoint and ResolvedRefs.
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
              config:
                description: What its wg-quick file must hold, besides its private key.
                nullable: true
                properties:
                  addresses:
                    description: The interface's Address.
                    items:
                      type: string
                    type: array
                  allowedIPs:
                    description: "The peer's AllowedIPs: the network's ranges and the subnets that the device may use, or everything with an exit node."
                    items:
                      type: string
                    type: array
                  dns:
                    description: "The interface's DNS: the network's resolver, and its domain to search."
                    items:
                      type: string
                    type: array
                  endpoint:
                    description: The peer's Endpoint.
                    type: string
                  gatewayKey:
                    description: The peer's PublicKey, which all gateways share.
                    type: string
                required:
                - addresses
                - allowedIPs
                - dns
                - endpoint
                - gatewayKey
                type: object
              dnsName:
                description: The name that leads to it while it is connected.
                nullable: true
                type: string
              memberKey:
                description: The public key with which a gateway joins the network for it.
                nullable: true
                type: string
              publicKey:
                description: >-
                  The spec's key, once the manager has found it sound and in use by no other
                  device.
                nullable: true
                type: string
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: "metadata.name must be a DNS label: at most 63 lower-case letters, digits and inner hyphens"
          rule: self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')
    selectableFields:
    - jsonPath: .spec.networkRef.name
    served: true
    storage: true
    subresources:
      status: {}

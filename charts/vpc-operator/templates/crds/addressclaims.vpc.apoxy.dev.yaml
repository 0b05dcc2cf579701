# Generated from src/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: addressclaims.vpc.apoxy.dev
spec:
  group: vpc.apoxy.dev
  names:
    categories:
    - vpc
    kind: AddressClaim
    plural: addressclaims
    shortNames:
    - vpcclaim
    singular: addressclaim
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.holder.kind
      name: Kind
      type: string
    - jsonPath: .spec.holder.name
      name: Holder
      type: string
    - jsonPath: .spec.holder.network
      name: Network
      type: string
    - jsonPath: .spec.names[0]
      name: Member
      type: string
    - jsonPath: .spec.revoked
      name: Revoked
      type: boolean
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Reserves a network ID, or an index within a network, for one holder. The name
          says what is claimed, so the API server admits only one claim on it.
        properties:
          spec:
            description: What is claimed, and by whom.
            properties:
              credential:
                description: The ID of the credential that the claim counts against.
                nullable: true
                type: string
              holder:
                description: >-
                  Who holds the claim. Holders go by name, so a restored claim finds its holder
                  again.
                properties:
                  kind:
                    description: VPCNetwork, Member, VPCService, VPCDevice, TunnelNodeAgent or ProxyReplica.
                    type: string
                  name:
                    description: >-
                      The name of the network, service or device, the member's
                      vpc.apoxy.dev/agent-instance label, or else owner/entry.
                    type: string
                  network:
                    description: The network that a member, service or device is in.
                    nullable: true
                    type: string
                required:
                - kind
                - name
                type: object
              index:
                description: "The index that is claimed: an IPv6 /96 and, within ipv4CIDR, an IPv4 address."
                format: int32
                maximum: 16777215.0
                minimum: 0.0
                nullable: true
                type: integer
              namedSince:
                description: >-
                  Since when it has asked for those names. The earliest holds a name. The manager
                  removes this once a name has passed on.
                format: date-time
                nullable: true
                type: string
              names:
                description: The names that a member last joined under, below the network's domain.
                items:
                  type: string
                type: array
              networkID:
                description: The network ID that is claimed, or that the index is in.
                format: int32
                maximum: 16777215.0
                minimum: 0.0
                type: integer
              renewTime:
                description: >-
                  When the holder last came back for the claim. Any change restarts the
                  quarantine.
                format: date-time
                nullable: true
                type: string
              revoked:
                description: >-
                  Bars the member's key from the network, whatever its credential. Such a claim
                  stays until it or the network is deleted.
                type: boolean
            required:
            - holder
            - networkID
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: metadata.name must be network-<networkID>, or network-<networkID>-index-<index>
          rule: >-
            self.metadata.name.matches('^network-(0|[1-9][0-9]{0,7})(-index-(0|[1-9][0-9]{0,7}))?$') && int(self.metadata.name.split('-')[1]) == self.spec.networkID && has(self.spec.index) == self.metadata.name.contains('-index-') && (!has(self.spec.index) || int(self.metadata.name.split('-')[3]) == self.spec.index)
    served: true
    storage: true

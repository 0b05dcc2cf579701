# Generated from src/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: leases.coordination.apoxy.dev
spec:
  group: coordination.apoxy.dev
  names:
    categories:
    - vpc
    kind: Lease
    plural: leases
    shortNames:
    - vpclease
    singular: lease
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.holderIdentity
      name: Holder
      type: string
    - jsonPath: .spec.renewTime
      name: Renewed
      type: date
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: >-
          A relay's heartbeat, named relay-<name>. It has a group of its own so that a
          relay's rights never reach the manager's leader Lease.
        properties:
          spec:
            default: {}
            description: The fields of a coordination.k8s.io Lease.
            properties:
              acquireTime:
                description: When the holder took the Lease.
                format: date-time
                nullable: true
                type: string
              holderIdentity:
                description: The process that renews the Lease.
                nullable: true
                type: string
              leaseDurationSeconds:
                description: For information. The manager goes by its own --relay-lease-duration.
                format: int32
                nullable: true
                type: integer
              leaseTransitions:
                description: How often the holder has changed.
                format: int32
                nullable: true
                type: integer
              renewTime:
                description: When the holder last renewed the Lease.
                format: date-time
                nullable: true
                type: string
            type: object
        type: object
    served: true
    storage: true

# Generated from src/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vpcusers.vpc.apoxy.dev
spec:
  group: vpc.apoxy.dev
  names:
    categories:
    - vpc
    kind: VPCUser
    plural: vpcusers
    singular: vpcuser
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.name
      name: User
      type: string
    - jsonPath: .spec.issuer
      name: Issuer
      type: string
    - jsonPath: .spec.revokedAt
      name: Revoked
      type: date
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A person or a job that has joined through an identity provider. The manager
          makes it, and names it by a hash of the issuer and the subject.
        properties:
          spec:
            description: Who the user is, and whether they are revoked.
            properties:
              issuer:
                description: The provider's issuer.
                type: string
              name:
                description: The value of the provider's usernameClaim, or else the subject. It may change.
                type: string
              revokedAt:
                description: >-
                  In every network, only a token whose auth_time is later than this admits the
                  user. Removing it lifts the bar.
                format: date-time
                nullable: true
                type: string
              subject:
                description: The sub claim. Together with the issuer it identifies the user.
                type: string
            required:
            - issuer
            - name
            - subject
            type: object
          status:
            description: Where the user has joined from.
            nullable: true
            properties:
              machines:
                description: Up to 32 machines, the one that was seen last first.
                items:
                  description: One key with which a user has joined a network.
                  properties:
                    keyHash:
                      description: The member's vpc.apoxy.dev/agent-instance label.
                      type: string
                    lastSeen:
                      description: When it last left. While it is connected, a time when it joined or renewed.
                      format: date-time
                      type: string
                    name:
                      description: The name that the member joined under.
                      type: string
                    network:
                      description: The VPCNetwork that it joined.
                      type: string
                  required:
                  - keyHash
                  - lastSeen
                  - name
                  - network
                  type: object
                type: array
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}

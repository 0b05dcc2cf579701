# Generated from src/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: vpcsessions.vpc.apoxy.dev
spec:
  group: vpc.apoxy.dev
  names:
    kind: VPCSession
    plural: vpcsessions
    singular: vpcsession
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.user.name
      name: User
      type: string
    - jsonPath: .spec.network
      name: Network
      type: string
    - jsonPath: .spec.member
      name: Member
      type: string
    - jsonPath: .spec.renews
      name: Renews
      type: boolean
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Spends an identity provider's token on one key. It is named by the token's
          hash, so the API server admits only one for each token. With it, that key can rejoin
          at any relay after the token has expired.
        properties:
          spec:
            description: Whose token it is, and which key has presented it. A relay writes this.
            properties:
              authenticatedAt:
                description: The token's auth_time claim, or else that of the same member's previous token.
                format: date-time
                nullable: true
                type: string
              issuedAt:
                description: The token's iat claim.
                format: date-time
                type: string
              keyHash:
                description: The member's vpc.apoxy.dev/agent-instance label.
                type: string
              member:
                description: The name that the member joined under.
                type: string
              network:
                description: The VPCNetwork that the token was presented for.
                type: string
              nonce:
                description: The token's nonce claim, which the member's next token may repeat.
                nullable: true
                type: string
              provider:
                description: The name of the network's identity provider whose key has signed the token.
                type: string
              renews:
                default: false
                description: Whether the member has a refresh token.
                type: boolean
              tokenExpiresAt:
                description: >-
                  When the token itself stops being valid. Until then, this record keeps it from
                  other keys.
                format: date-time
                type: string
              user:
                description: Whom the token is about.
                properties:
                  issuer:
                    description: The provider's issuer.
                    type: string
                  name:
                    description: The value of the provider's usernameClaim, or else the subject. It may change.
                    type: string
                  subject:
                    description: The sub claim. Together with the issuer it identifies the user.
                    type: string
                required:
                - issuer
                - name
                - subject
                type: object
            required:
            - issuedAt
            - keyHash
            - member
            - network
            - provider
            - tokenExpiresAt
            - user
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true

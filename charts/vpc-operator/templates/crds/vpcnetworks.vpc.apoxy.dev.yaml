# Generated from src/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: vpcnetworks.vpc.apoxy.dev
spec:
  group: vpc.apoxy.dev
  names:
    categories:
    - vpc
    kind: VPCNetwork
    plural: vpcnetworks
    shortNames:
    - vpcnet
    singular: vpcnetwork
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.overlayCIDR
      name: IPv6
      type: string
    - jsonPath: .spec.ipv4CIDR
      name: IPv4
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A private network. Its members reach each other through encrypted tunnels, and
          nobody else.
        properties:
          spec:
            default: {}
            description: What the network should be.
            properties:
              defaultAction:
                description: >-
                  Allow lets every member reach every other. With Deny, they reach only what a
                  VPCPolicy allows. Absent means Allow.
                maxLength: 63
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be Allow or Deny
                  rule: self in ['Allow', 'Deny']
              dns:
                description: How members resolve names.
                nullable: true
                properties:
                  ndots:
                    description: How many dots a name needs in order to skip the search domains. Absent means 1.
                    format: int32
                    maximum: 15.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  records:
                    description: >-
                      Names that members resolve by themselves. Among these and the zones, the
                      longest match wins.
                    items:
                      description: A name for a service, or for addresses.
                      properties:
                        addresses:
                          description: The IPv4 and IPv6 addresses to answer with.
                          items:
                            maxLength: 45
                            type: string
                          maxItems: 8
                          minItems: 1
                          type: array
                          x-kubernetes-validations:
                          - message: each must be an IP address, such as 10.1.0.9
                            rule: self.all(a, isIP(a))
                        name:
                          description: >-
                            The name, such as wiki.example.com, or *.dev.example.com for every name below
                            that.
                          maxLength: 253
                          pattern: ^(\*\.)?([A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?(\.|$))+$
                          type: string
                        service:
                          description: >-
                            The name of a VPCService in this network. The record does not exist for a
                            member from which policy hides it.
                          maxLength: 253
                          minLength: 1
                          nullable: true
                          type: string
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - message: give exactly one of service and addresses
                        rule: has(self.service) != has(self.addresses)
                    maxItems: 256
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  searchDomains:
                    description: Domains to try, in order, for a name with fewer dots than ndots.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 32
                    type: array
                    x-kubernetes-validations:
                    - message: each search domain must be a DNS name, such as corp.example.com
                      rule: >-
                        self.all(d,
                        d.matches('^([A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?(\\.|$))+$'))
                  servers:
                    description: |-
                      Resolvers for names outside the zone, as IP or IP:port. A host that keeps its own resolvers asks these only for the
                      search domains. Without any, each member's own are used.
                    items:
                      maxLength: 64
                      type: string
                    maxItems: 8
                    type: array
                    x-kubernetes-validations:
                    - message: >-
                        each server must be an IP address with an optional port, such as 10.0.0.2 or
                        [fd00::2]:5353
                      rule: "self.all(s, isIP(s) || s.matches('^([0-9.]+|[[][0-9a-fA-F:]+[]]):[1-9][0-9]{0,4}$') && isIP(s.startsWith('[') ? s.substring(1, s.indexOf(']')) : s.substring(0, s.indexOf(':'))) && int(s.substring(s.lastIndexOf(':') + 1)) <= 65535)"
                  zones:
                    description: "Split DNS: domains whose names go to servers of their own, through the network, and nowhere else."
                    items:
                      description: A domain that has its own DNS servers.
                      properties:
                        domain:
                          description: The domain, such as acme.internal. It covers that name and all below it.
                          maxLength: 253
                          type: string
                          x-kubernetes-validations:
                          - message: must be a DNS name with no wildcard, such as acme.internal
                            rule: self.matches('^([A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?(\\.|$))+$')
                        servers:
                          description: >-
                            Its servers, as IP or IP:port, in order. Each must be a member, a virtual IP,
                            or behind a router.
                          items:
                            maxLength: 64
                            type: string
                          maxItems: 8
                          minItems: 1
                          type: array
                          x-kubernetes-validations:
                          - message: >-
                              each server must be an IP address with an optional port, such as 10.0.0.2 or
                              [fd00::2]:5353
                            rule: "self.all(s, isIP(s) || s.matches('^([0-9.]+|[[][0-9a-fA-F:]+[]]):[1-9][0-9]{0,4}$') && isIP(s.startsWith('[') ? s.substring(1, s.indexOf(']')) : s.substring(0, s.indexOf(':'))) && int(s.substring(s.lastIndexOf(':') + 1)) <= 65535)"
                      required:
                      - domain
                      - servers
                      type: object
                    maxItems: 32
                    type: array
                    x-kubernetes-list-map-keys:
                    - domain
                    x-kubernetes-list-type: map
                type: object
              egressGateway:
                description: Egress through a member.
                nullable: true
                properties:
                  enabled:
                    default: false
                    description: >-
                      Whether a member may offer a default route, and a holder of the network's token
                      any range that is not private.
                    type: boolean
                type: object
              flowLogs:
                description: A record of connections, on the relays' standard output.
                nullable: true
                properties:
                  enabled:
                    default: false
                    description: >-
                      Whether relays write a flow event for each connection that members accept or
                      refuse.
                    type: boolean
                type: object
              identityProviders:
                description: >-
                  The OpenID Connect providers with which people log in, and whose tokens admit
                  jobs.
                items:
                  description: An OpenID Connect provider, and what its users may join as.
                  properties:
                    caBundle:
                      description: >-
                        The CAs that verify the provider, in PEM. Without any, the public ones and the
                        host's do.
                      maxLength: 32768
                      type: string
                    clientID:
                      description: >-
                        The client that is registered for this network, which is also the audience that
                        tokens must have.
                      maxLength: 512
                      minLength: 1
                      type: string
                    deviceClient:
                      description: >-
                        The client for the device flow, at a provider that needs a separate one, as
                        Google does.
                      nullable: true
                      properties:
                        clientID:
                          description: The client's ID, which is a second audience that tokens may have.
                          maxLength: 512
                          minLength: 1
                          type: string
                        publicClientSecret:
                          description: >-
                            The secret that the provider has given this public client. Relays tell it to
                            anybody who asks.
                          maxLength: 512
                          type: string
                      required:
                      - clientID
                      type: object
                    groupsClaim:
                      default: groups
                      description: The claim that lists a user's groups. Dots lead into a nested claim.
                      maxLength: 256
                      minLength: 1
                      type: string
                    issuer:
                      description: The iss claim of its tokens, exactly. Its discovery document is below this URL.
                      maxLength: 512
                      type: string
                      x-kubernetes-validations:
                      - message: must be an https:// URL with no query, such as https://login.example.com
                        rule: self.matches('^https://[^/?#@[:space:]]+(/[^?#[:space:]]*)?$')
                    keysURL:
                      description: >-
                        Where the manager fetches the keys, for an issuer of jobs' tokens whose
                        discovery document is out of reach.
                      maxLength: 512
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: must be an https:// URL
                        rule: self.matches('^https://[^[:space:]]+$')
                    name:
                      description: Names the provider in links, Tunnels and messages.
                      maxLength: 63
                      type: string
                      x-kubernetes-validations:
                      - message: "must be a DNS label: at most 63 lower-case letters, digits and inner hyphens"
                        rule: self.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')
                    publicClientSecret:
                      description: >-
                        Only for a provider that gives public clients a secret, as Google does. Relays
                        tell it to anybody who asks.
                      maxLength: 512
                      type: string
                    redirectPort:
                      description: >-
                        The local port to which the browser returns, for a provider that needs it
                        registered, as Okta does. Absent means any.
                      format: int32
                      maximum: 65535.0
                      minimum: 1024.0
                      nullable: true
                      type: integer
                    renewWithin:
                      default: 1h
                      description: >-
                        How long after its last token a session with a refresh token ends. Members
                        renew about three times as often.
                      maxLength: 32
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 30s or 1h30m, of at most ten years
                        rule: >-
                          self.matches('^(0|([0-9]{1,5}([.][0-9]+)?(ms|s|m|h))+)$') && duration(self) <=
                          duration('87600h')
                      - message: must be from 10s to 1h
                        rule: duration(self) >= duration('10s') && duration(self) <= duration('1h')
                    requireNonce:
                      description: >-
                        Whether a machine's first token must be bound to its key by the nonce, as a
                        browser login's is. It shuts out jobs and most device flows.
                      type: boolean
                    requireVerifiedEmail:
                      default: true
                      description: >-
                        Whether an email claim names a user only if email_verified is true. Turn it off
                        only if users cannot choose their address.
                      type: boolean
                    rules:
                      description: >-
                        Who may join, and as what. The grants of all matching rules add up, and the
                        first wins where they give a label different values.
                      items:
                        description: Gives a grant to the tokens that match. It has one of group, user and claims.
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
                          claims:
                            additionalProperties:
                              type: string
                            description: >-
                              Matches a token in which each of these claims has this value, or is a list with
                              it. Dots lead into a nested claim.
                            maxProperties: 16
                            minProperties: 1
                            nullable: true
                            type: object
                          group:
                            description: Matches the members of this group.
                            maxLength: 256
                            minLength: 1
                            nullable: true
                            type: string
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
                          user:
                            description: Matches this user. The case of an email address does not matter.
                            maxLength: 256
                            minLength: 1
                            nullable: true
                            type: string
                        type: object
                        x-kubernetes-validations:
                        - message: must have exactly one of group, user and claims
                          rule: "(has(self.group) ? 1 : 0) + (has(self.user) ? 1 : 0) + (has(self.claims) ? 1 : 0) == 1"
                      maxItems: 128
                      type: array
                    scopes:
                      description: >-
                        What a login asks for beside openid. Absent means those of email, profile,
                        groups and offline_access that the provider lists.
                      items:
                        maxLength: 128
                        type: string
                      maxItems: 16
                      nullable: true
                      type: array
                    sessionDuration:
                      default: 12h
                      description: >-
                        How long after its last token a session ends, if it has no refresh token or
                        while the provider is down.
                      maxLength: 32
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 30s or 1h30m, of at most ten years
                        rule: >-
                          self.matches('^(0|([0-9]{1,5}([.][0-9]+)?(ms|s|m|h))+)$') && duration(self) <=
                          duration('87600h')
                      - message: must be from 10s to 87600h
                        rule: duration(self) >= duration('10s') && duration(self) <= duration('87600h')
                    usernameClaim:
                      default: email
                      description: >-
                        The claim that names a user. A token without it is named by its sub, and
                        matches only rules with claims.
                      maxLength: 256
                      minLength: 1
                      type: string
                  required:
                  - clientID
                  - issuer
                  - name
                  type: object
                maxItems: 8
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              ipv4CIDR:
                default: 198.19.0.0/16
                description: >-
                  The range of members' IPv4 addresses. Networks may share a range. It cannot be
                  changed.
                maxLength: 43
                type: string
                x-kubernetes-validations:
                - message: cannot be changed; create another network instead
                  rule: self == oldSelf
                - message: >-
                    must be an IPv4 range from /8 to /30 with no host bits set, such as
                    198.19.0.0/16
                  rule: >-
                    isCIDR(self) && cidr(self) == cidr(self).masked() && cidr(self).ip().family()
                    == 4 && cidr(self).prefixLength() >= 8 && cidr(self).prefixLength() <= 30
                - message: must not be a loopback, link-local or multicast range
                  rule: "!isCIDR(self) || cidr(self).ip().isGlobalUnicast()"
              networkToken:
                default:
                  enabled: true
                description: >-
                  Joining with the network's shared token. Without labels, allowedLabels,
                  allowedRoutes and allowedDomains, its members may declare any label and route in an open
                  network, and none in a closed one.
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
                  enabled:
                    default: true
                    description: >-
                      Whether the token exists. Turning it off ends its members' traffic, and the
                      manager deletes its Secret.
                    type: boolean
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
                type: object
              serviceAccounts:
                description: The ServiceAccounts whose pods may join, and as what.
                items:
                  description: >-
                    Lets the pods of a ServiceAccount join. An entry with its name comes before one
                    for its whole namespace.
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
                    name:
                      description: The ServiceAccount's name. Absent or * means every one in the namespace.
                      maxLength: 253
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: must be the name of a ServiceAccount, or * for every one in the namespace
                        rule: self.matches('^([*]|[a-z0-9]([-a-z0-9.]*[a-z0-9])?)$')
                    namespace:
                      description: The ServiceAccount's namespace.
                      maxLength: 63
                      type: string
                      x-kubernetes-validations:
                      - message: "must be a DNS label: at most 63 lower-case letters, digits and inner hyphens"
                        rule: self.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')
                  required:
                  - namespace
                  type: object
                maxItems: 256
                type: array
              tls:
                description: The CA that issues certificates to the network's Proxies.
                nullable: true
                properties:
                  domains:
                    description: >-
                      The domains, besides the network's own, for whose names the CA may issue.
                      Clients need its new certificate for one that is added.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 32
                    type: array
                    x-kubernetes-validations:
                    - message: each must be a DNS name with no wildcard, such as example.com
                      rule: >-
                        self.all(d,
                        d.matches('^([A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?(\\.|$))+$'))
                type: object
            type: object
          status:
            description: What the manager has provisioned.
            nullable: true
            properties:
              caBundle:
                description: >-
                  The certificates of the network's CA, in PEM, once spec.tls or a Proxy has
                  asked for one.
                nullable: true
                type: string
              conditions:
                description: Ready, IPv4Available and, with identity providers, ProvidersReady.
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
                description: The network's token.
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
              domain:
                description: The DNS domain of the network's services and members.
                nullable: true
                type: string
              gatewayAccount:
                description: >-
                  The ServiceAccount whose pods may join as gateways, as namespace/name, while a
                  VPCService has a serviceRef.
                nullable: true
                type: string
              identityProviders:
                description: The identity providers' keys, and whether they answer.
                items:
                  description: What the manager has found at an identity provider.
                  properties:
                    keys:
                      description: >-
                        Its public signing keys, as a JSON Web Key Set. They stay while the provider is
                        down.
                      type: string
                    name:
                      description: The provider's name in the spec.
                      type: string
                    offersLogin:
                      default: false
                      description: Whether people can log in with it. Otherwise it only issues jobs' tokens.
                      type: boolean
                    reachable:
                      default: false
                      description: Whether it answers the manager. One failed check does not count.
                      type: boolean
                    reachableUntil:
                      description: >-
                        When it had last been answering for long enough that every member could renew.
                        It advances every twelfth of renewWithin.
                      format: date-time
                      nullable: true
                      type: string
                    source:
                      description: The keysURL, or else the issuer, that this is about.
                      type: string
                  required:
                  - name
                  - source
                  type: object
                type: array
              overlayCIDR:
                description: The network's IPv6 /72. Written once; a value that is already here is adopted.
                nullable: true
                type: string
              proxies:
                description: The Proxies that the manager runs in this network.
                items:
                  description: A Proxy that the manager runs, as relays need to know it.
                  properties:
                    account:
                      description: The ServiceAccount whose pods join as this Proxy, as namespace/name.
                      type: string
                    draining:
                      description: >-
                        The services that no route leads to any more. Its pods may still reach them,
                        while Envoys switch and requests finish.
                      items:
                        description: A service that a managed Proxy is leaving.
                        properties:
                          backend:
                            description: The service and its port.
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
                          until:
                            description: When the Proxy's pods lose their access to it.
                            format: date-time
                            type: string
                        required:
                        - backend
                        - until
                        type: object
                      type: array
                    hosts:
                      description: The names that lead to it.
                      items:
                        type: string
                      type: array
                    name:
                      description: The Proxy's name.
                      type: string
                    ports:
                      description: Where each of its ports leads.
                      items:
                        description: One listener of a Proxy that the manager runs.
                        properties:
                          backends:
                            description: The services behind it.
                            items:
                              description: One port of a VPCService that a Proxy sends traffic to.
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
                            type: array
                          port:
                            description: The TCP port.
                            format: int32
                            type: integer
                        required:
                        - backends
                        - port
                        type: object
                      type: array
                  required:
                  - account
                  - name
                  type: object
                type: array
              requiredCapabilities:
                description: What relays and agents must be able to do in order to serve or join the network.
                items:
                  type: string
                type: array
            type: object
        type: object
        x-kubernetes-validations:
        - message: "metadata.name must be a DNS label: at most 63 lower-case letters, digits and inner hyphens"
          rule: self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')
    served: true
    storage: true
    subresources:
      status: {}

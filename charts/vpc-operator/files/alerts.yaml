# Every manager exports what its own cache holds, so those gauges are combined with max or min, never summed.
# The chart's PrometheusRule takes the first group only.
groups:
  - name: vpc-operator
    rules:
      - alert: VPCNoLeader
        expr: absent(vpc_manager_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No vpc-manager leads, or none is scraped.
          description: >-
            Traffic goes on, but services' members, tokens and certificates are not updated. Check that the manager's
            pods run and are scraped, and read their logs for errors about the Lease vpc-manager.

      - alert: VPCTargetDown
        expr: up{job=~"vpc-manager|vpc-relay|vpc-device-gateway"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} {{ or $labels.pod $labels.instance }} cannot be scraped."
          description: Check that it runs, and that no firewall or NetworkPolicy keeps Prometheus from its metrics port.

      - alert: VPCGatewayDown
        expr: up{job="vpc-gateway"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ or $labels.pod $labels.instance }} does not answer.
          description: >-
            The other gateways carry its services meanwhile. Run `kubectl vpc doctor`. If its node is lost, delete the
            pod, so that another starts.

      - alert: VPCGatewayDisconnected
        expr: vpc_agent_connected{job="vpc-gateway"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ or $labels.pod $labels.instance }} is not on network {{ $labels.network }}.
          description: It gets no connections from that network. Its log gives the reason.

      - alert: VPCNoGateway
        expr: max(vpc_objects_failing{kind="VPCService", reason="NoGateway"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} VPCServices have backends, but no gateway."
          description: Members cannot reach them. Run `kubectl vpc doctor`, and see the pods of the Deployment vpc-gateway.

      - alert: VPCNoDeviceGateway
        expr: max(vpc_objects_failing{kind="VPCDevice", reason="NoGateway"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} VPCDevices have no gateway."
          description: They cannot connect. See the pods of the Deployment vpc-device-gateway, and their logs.

      - alert: VPCNodeDown
        expr: up{job="vpc-node"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: vpc-node on {{ or $labels.node $labels.instance }} does not answer.
          description: >-
            Its node's pods cannot reach published services, and the Services that it proxies are not updated there.
            See its pod and its node.

      - alert: VPCNodeOffNetwork
        expr: vpc_agent_connected{job="vpc-node"} == 0 or vpc_node_network_trouble == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Node {{ or $labels.node $labels.instance }} is not on network {{ $labels.network }}, or only in part.
          description: >-
            Its pods cannot reach that network's published services. See the log of its vpc-node pod and the Node's
            Events, and that the network's serviceAccounts list vpc-node.

      - alert: VPCServiceProxyFailing
        expr: sum without (ip_family) (increase(vpc_sync_proxy_rules_nftables_sync_failures_total[5m])) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} {{ or $labels.pod $labels.instance }} cannot write its services' rules."
          description: Connections there go to endpoints that may be gone. Its log has the kernel's answer.

      # It knows only the nodes that run one of the scraped pods.
      - alert: VPCReplicasShareNode
        expr: |-
          count by (job, node) (up{job=~"vpc-(manager|relay|gateway|device-gateway)", node!=""}) > 1
          and on (job) count by (job) (group by (job, node) (up{node!=""}))
            < scalar(count(group by (node) (up{job=~"vpc-.*", node!=""} == 1)))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods of {{ $labels.job }} share the node {{ $labels.node }}, while another has none."
          description: Losing that node takes them all. `kubectl vpc doctor` says whether one can move, and which to delete.

      - alert: VPCServiceNotListening
        expr: max by (reason) (vpc_objects_failing{reason=~"NotListening|PartlyListening"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} VPCServices have ready endpoints at whose target port nothing listens."
          description: "`kubectl vpc doctor` names them, with the endpoint and the cure."

      - alert: VPCProxyNotOnNetwork
        expr: max(vpc_objects_failing{reason="NotOnNetwork"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} Proxies have an Envoy that is not on their network."
          description: >-
            It takes clients, and reaches no member. `kubectl vpc status` names it. Its host needs a connected agent of
            that network, in TUN mode.

      - alert: VPCIdentityProviderFailing
        expr: max by (reason) (vpc_objects_failing{reason=~"ProviderUnreachable|ProviderUnusable"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} VPCNetworks have an identity provider that the manager cannot use."
          description: >-
            Logins may fail, and a user who is removed there stays for up to sessionDuration. `kubectl vpc status` gives
            the cause.

      - alert: VPCNoReadyRelay
        expr: max(vpc_objects{kind="Relay", state="ready"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No relay is ready.
          description: >-
            Unless the relays have only lost the API server, members can neither join nor reach each other. See
            `kubectl get relays` and the relays' logs.

      - alert: VPCRelaysNotLinked
        expr: vpc_relay_peers{state="disconnected"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Relay {{ or $labels.pod $labels.instance }} has no link to {{ $value }} of the other relays.
          description: >-
            Its members depend on a third relay to reach theirs. Let every relay reach every other's address, as
            `kubectl get relays` lists it, over both TCP and UDP.

      # A lasting failure is retried at least every 10 s. The threshold lets stray errors pass.
      - alert: VPCReconcileErrors
        expr: sum by (job, controller) (increase(vpc_reconciles_total{result="error"}[5m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.controller }} controller of {{ $labels.job }} keeps failing.
          description: Its log names the object and the cause. Look for missing rights, a quota or an admission policy.

      - alert: VPCWatchErrors
        expr: max without (kind) (increase(vpc_watch_errors_total[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} {{ or $labels.pod $labels.instance }} cannot watch the API server."
          description: >-
            It acts on what it last saw, and so misses revocations. Its log names the kind and the cause. Check its
            way to the API server, its rights and the CRDs.

      - alert: VPCUnreadableObjects
        expr: max by (kind) (vpc_watch_objects{state="unreadable"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} objects of kind {{ $labels.kind }} cannot be read."
          description: >-
            They are not acted on. The manager's and the relays' logs name them and the cause. Correct or delete them,
            or finish the upgrade if the CRDs are newer than the programs.

      # By default the servers' certificates are renewed with 30 days left, and the CA with five years.
      - alert: VPCCertificateExpiring
        expr: max by (certificate) (vpc_certificate_expiry_timestamp_seconds) - time() < 21 * 86400
        for: 1h
        labels: {severity: warning}
        annotations: &certificate
          summary: The {{ $labels.certificate }} certificate has {{ $value | humanizeDuration }} left.
          description: >-
            It should have been renewed, and connections will fail once it expires. Read the leading manager's log for
            a damaged Secret vpc-ca or a refused write.

      - alert: VPCCertificateAboutToExpire
        expr: max by (certificate) (vpc_certificate_expiry_timestamp_seconds) - time() < 3 * 86400
        for: 10m
        labels: {severity: critical}
        annotations: *certificate

      # By default a token is reissued with 24 hours left. One that does not verify has the expiry 0.
      - alert: VPCTokenExpiring
        expr: max by (kind) (vpc_credential_expiry_timestamp_seconds) - time() < 12 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.kind }}'s token is invalid, or has less than 12 hours left.
          description: >-
            New agents will be refused; enrolled ones are not affected. See `kubectl get tunnelnodes`, and the leading
            manager's log for a damaged Secret vpc-signing-keys or a refused write.

      - alert: VPCIPv4NearlyUsedUp
        expr: |-
          min by (network) (
            sum without (state) (vpc_network_ipv4_addresses{state="free"})
            / sum without (state) (vpc_network_ipv4_addresses)
          ) < 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Network {{ $labels.network }} has {{ $value | humanizePercentage }} of its IPv4 addresses left.
          description: >-
            Members that find none are IPv6-only. ipv4CIDR cannot be changed: shorten --claim-quarantine if members
            come and go quickly, delete unused TunnelNodes, or move to a network with a larger range.

      # TCP inside the tunnel finds its speed by losing a few packets, so only a share counts.
      - alert: VPCUDPBufferDrops
        expr: |-
          rate(vpc_udp_receive_drops_total[5m]) > 1
          > 0.01 * sum without (direction) (
            rate(vpc_relay_received_packets_total[5m]) or rate(vpc_agent_packets_total{direction="received"}[5m])
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} {{ or $labels.pod $labels.instance }} loses over 1% of datagrams to a full buffer."
          description: Raise net.core.rmem_max on its host to 4194304 and restart it. If that is done, give it more CPU.

      # last_over_time bridges the restarts of a sidecar that fails its startup probe; `up` ends with its pod.
      - alert: VPCAgentDisconnected
        expr: last_over_time(vpc_agent_connected{job!~"vpc-gateway|vpc-node"}[10m]) == 0 and on (job, instance) up
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Agent {{ or $labels.pod $labels.instance }} is not on its network.
          description: Its log and its /readyz give the reason. In a pod, its container is vpc-agent.

      - alert: VPCJoinsFailing
        expr: |-
          sum by (result) (rate(vpc_relay_joins_total{result=~"LimitReached|NetworkNotReady|Overloaded|Unavailable"}[5m]))
          > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Relays keep turning members away as {{ $labels.result }}.
          description: >-
            The agents' logs give the detail. Check the relays' load and their way to the API server, the networks'
            conditions, TunnelNodes' maxAgents and --max-claims-per-credential.

      # Left out: HandshakeFailed, which TCP health checks cause, and NetworkNotServed, which --network-selector does.
      - alert: VPCJoinsRefused
        expr: |-
          sum by (result) (rate(vpc_relay_joins_total{
            result!~"Admitted|HandshakeFailed|NetworkNotServed|LimitReached|NetworkNotReady|Overloaded|Unavailable"
          }[5m])) > 0.05
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Relays keep refusing joins as {{ $labels.result }}.
          description: >-
            Usually an agent still runs with a revoked credential, or asks for more than its grant. A relay with
            --log-level debug logs the address of each refused join.

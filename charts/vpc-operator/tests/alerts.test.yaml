# promtool test rules charts/vpc-operator/tests/alerts.test.yaml
#
# Series have one sample a minute. The cases query ALERTS, since alert_rule_test would repeat every annotation.
rule_files: [../files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a short gap between leaders passes, and a long one fires
    interval: 1m
    input_series:
      - series: vpc_manager_leader{pod="a"}
        values: 1x9 0x40
      - series: vpc_manager_leader{pod="b"}
        values: 0x12 1x16 0x20
    promql_expr_test:
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCNoLeader", alertstate="firing"})
        eval_time: 12m
        exp_samples: []
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCNoLeader", alertstate="firing"})
        eval_time: 29m
        exp_samples: []
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCNoLeader", alertstate="firing"})
        eval_time: 36m
        exp_samples:
          - {labels: '{severity="critical"}', value: 1}

  - name: no manager at all
    interval: 1m
    input_series: []
    promql_expr_test:
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCNoLeader", alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{severity="critical"}', value: 1}

  - name: managers and relays that are down fire, but not sidecars or a restart
    interval: 1m
    input_series:
      - series: up{job="vpc-manager", pod="a"}
        values: 0x20
      - series: up{job="vpc-manager", pod="b"}
        values: 1x10 0x4 1x4
      - series: up{job="vpc-relay", pod="r"}
        values: 0x20
      - series: up{job="vpc-agent", pod="app"}
        values: 0x20
    promql_expr_test:
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCTargetDown", alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{job="vpc-manager", pod="a", severity="warning"}', value: 1}
          - {labels: '{job="vpc-relay", pod="r", severity="warning"}', value: 1}

  - name: no relay is ready only when both managers say so
    interval: 1m
    input_series:
      - series: vpc_objects{pod="a", kind="Relay", state="ready"}
        values: 0x20
      - series: vpc_objects{pod="b", kind="Relay", state="ready"}
        values: 1x9 0x10
      - series: vpc_objects{pod="b", kind="Relay", state="not_ready"}
        values: 0x9 1x10
      - series: vpc_objects{pod="b", kind="VPCNetwork", state="ready"}
        values: 1x20
    promql_expr_test:
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCNoReadyRelay", alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCNoReadyRelay", alertstate="firing"})
        eval_time: 13m
        exp_samples:
          - {labels: '{severity="critical"}', value: 1}

  - name: a missing link fires, but not one that a rollout breaks
    interval: 1m
    input_series:
      - series: vpc_relay_peers{pod="a", state="disconnected"}
        values: 1x10
      - series: vpc_relay_peers{pod="b", state="disconnected"}
        values: 0x7 1x2
      - series: vpc_relay_peers{pod="b", state="connected"}
        values: 1x10
    promql_expr_test:
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCRelaysNotLinked", alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{pod="a", state="disconnected", severity="critical"}', value: 1}

  - name: reconcile errors fire across a change of leader, but not conflicts, stray errors or a burst
    interval: 1m
    input_series:
      - series: vpc_reconciles_total{job="vpc-manager", pod="a", controller="proxy", result="error"}
        values: 0+6x10 60x20
      - series: vpc_reconciles_total{job="vpc-manager", pod="b", controller="proxy", result="error"}
        values: 0x10 6+6x20
      - series: vpc_reconciles_total{job="vpc-manager", pod="a", controller="vpcservice", result="conflict"}
        values: 0+60x30
      - series: vpc_reconciles_total{job="vpc-manager", pod="a", controller="vpcnetwork", result="error"}
        values: 0+0.5x30
      - series: vpc_reconciles_total{job="vpc-manager", pod="a", controller="tunnelnode", result="error"}
        values: 0x15 500x15
    promql_expr_test:
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCReconcileErrors", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{job="vpc-manager", controller="proxy", severity="warning"}', value: 1}

  - name: broken watches fire once for each process, but not stray errors on many kinds
    interval: 1m
    input_series:
      - series: vpc_watch_errors_total{pod="a", kind="Relay"}
        values: 0+15x20
      - series: vpc_watch_errors_total{pod="a", kind="Tunnel"}
        values: 0+15x20
      - series: vpc_watch_errors_total{pod="b", kind="Relay"}
        values: 0+0.8x20
      - series: vpc_watch_errors_total{pod="b", kind="Tunnel"}
        values: 0+0.8x20
    promql_expr_test:
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCWatchErrors", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCWatchErrors", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{pod="a", severity="warning"}', value: 1}

  - name: an unreadable object fires once, until it is corrected
    interval: 1m
    input_series:
      - series: vpc_watch_objects{pod="a", kind="Proxy", state="unreadable"}
        values: 1x19 0
      - series: vpc_watch_objects{pod="b", kind="Proxy", state="unreadable"}
        values: 1x19 0
      - series: vpc_watch_objects{pod="a", kind="Relay", state="readable"}
        values: 2x20
    promql_expr_test:
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCUnreadableObjects", alertstate="firing"})
        eval_time: 16m
        exp_samples:
          - {labels: '{kind="Proxy", severity="warning"}', value: 1}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCUnreadableObjects", alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: certificates fire when overdue, but not when due or renewed in one cache only
    interval: 1m
    input_series:
      - series: vpc_certificate_expiry_timestamp_seconds{pod="a", certificate="relay"}
        values: 1728000x70 # 20 days
      - series: vpc_certificate_expiry_timestamp_seconds{pod="b", certificate="relay"}
        values: 1728000x70
      - series: vpc_certificate_expiry_timestamp_seconds{pod="a", certificate="xds"}
        values: 172800x70 # 2 days
      - series: vpc_certificate_expiry_timestamp_seconds{pod="a", certificate="webhook"}
        values: 172800x70
      - series: vpc_certificate_expiry_timestamp_seconds{pod="b", certificate="webhook"}
        values: 2505600x70 # 29 days
      - series: vpc_certificate_expiry_timestamp_seconds{pod="a", certificate="ca"}
        values: 157680000x70 # 5 years
    promql_expr_test:
      - expr: sum without (alertstate) (ALERTS{alertname=~"VPCCertificate.*", alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="VPCCertificateExpiring", certificate="relay", severity="warning"}', value: 1}
          - {labels: '{alertname="VPCCertificateExpiring", certificate="xds", severity="warning"}', value: 1}
          - {labels: '{alertname="VPCCertificateAboutToExpire", certificate="xds", severity="critical"}', value: 1}

  - name: a token fires with 11 hours left and when invalid, but not with 23
    interval: 1m
    input_series:
      - series: vpc_credential_expiry_timestamp_seconds{pod="a", kind="TunnelNode"}
        values: 39600x19 82800x19 0x19
      - series: vpc_credential_expiry_timestamp_seconds{pod="b", kind="TunnelNode"}
        values: 39600x19 82800x19 0x19
    promql_expr_test:
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCTokenExpiring", alertstate="firing"})
        eval_time: 19m
        exp_samples:
          - {labels: '{kind="TunnelNode", severity="warning"}', value: 1}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCTokenExpiring", alertstate="firing"})
        eval_time: 39m
        exp_samples: []
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCTokenExpiring", alertstate="firing"})
        eval_time: 59m
        exp_samples:
          - {labels: '{kind="TunnelNode", severity="warning"}', value: 1}

  - name: a network with 9% left fires once, and one with 11% does not
    interval: 1m
    input_series:
      - series: vpc_network_ipv4_addresses{pod="a", network="red", state="free"}
        values: 9x20
      - series: vpc_network_ipv4_addresses{pod="a", network="red", state="claimed"}
        values: 91x20
      - series: vpc_network_ipv4_addresses{pod="a", network="blue", state="free"}
        values: 11x20
      - series: vpc_network_ipv4_addresses{pod="a", network="blue", state="claimed"}
        values: 89x20
      - series: vpc_network_ipv4_addresses{pod="b", network="red", state="free"}
        values: 9x20
      - series: vpc_network_ipv4_addresses{pod="b", network="red", state="claimed"}
        values: 91x20
      - series: vpc_network_ipv4_addresses{pod="b", network="blue", state="free"}
        values: 11x20
      - series: vpc_network_ipv4_addresses{pod="b", network="blue", state="claimed"}
        values: 89x20
    promql_expr_test:
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCIPv4NearlyUsedUp", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{network="red", severity="warning"}', value: 1}

  - name: drops of 2% fire on relays and agents, but not 0.1% or a trickle
    interval: 1m
    input_series:
      - series: vpc_udp_receive_drops_total{pod="relay"}
        values: 0+1200x20
      - series: vpc_relay_received_packets_total{pod="relay"}
        values: 0+60000x20
      - series: vpc_udp_receive_drops_total{pod="busy"}
        values: 0+1200x20
      - series: vpc_relay_received_packets_total{pod="busy"}
        values: 0+1200000x20
      - series: vpc_udp_receive_drops_total{pod="idle"}
        values: 0+6x20
      - series: vpc_relay_received_packets_total{pod="idle"}
        values: 0+60x20
      - series: vpc_udp_receive_drops_total{pod="agent"}
        values: 0+1200x20
      - series: vpc_agent_packets_total{pod="agent", direction="received"}
        values: 0+60000x20
      - series: vpc_agent_packets_total{pod="agent", direction="sent"}
        values: 0+600000x20
    promql_expr_test:
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCUDPBufferDrops", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{pod="relay", severity="warning"}', value: 1}
          - {labels: '{pod="agent", severity="warning"}', value: 1}

  - name: a disconnected agent fires, also in a crash loop, but not once it is back or gone
    interval: 1m
    input_series:
      - series: vpc_agent_connected{instance="cut-off"}
        values: 1 0x12
      - series: up{instance="cut-off"}
        values: 1x13
      - series: vpc_agent_connected{instance="looping"}
        values: 0 0 stale _x4 0 0 stale
      - series: up{instance="looping"}
        values: 1 1 0x4 1 1 0x4
      - series: vpc_agent_connected{instance="back"}
        values: 0x8 1x4
      - series: up{instance="back"}
        values: 1x13
      - series: vpc_agent_connected{instance="gone"}
        values: 0x8 stale
      - series: up{instance="gone"}
        values: 1x8 stale
    promql_expr_test:
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="VPCAgentDisconnected", alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{instance="cut-off", severity="warning"}', value: 1}
          - {labels: '{instance="looping", severity="warning"}', value: 1}

  - name: one agent that retries every 5 s fires by its reason, but not health checks or a burst
    interval: 1m
    input_series:
      - series: vpc_relay_joins_total{pod="a", result="Unavailable"}
        values: 0+12x40
      - series: vpc_relay_joins_total{pod="a", result="BadCredential"}
        values: 0+12x40
      - series: vpc_relay_joins_total{pod="b", result="BadCredential"}
        values: 0+12x40
      - series: vpc_relay_joins_total{pod="a", result="Admitted"}
        values: 0+600x40
      - series: vpc_relay_joins_total{pod="a", result="HandshakeFailed"}
        values: 0+600x40
      - series: vpc_relay_joins_total{pod="a", result="NetworkNotServed"}
        values: 0+600x40
      - series: vpc_relay_joins_total{pod="a", result="Overloaded"}
        values: 0x36 5000x3
      - series: vpc_relay_joins_total{pod="a", result="Revoked"}
        values: 0x36 5000x3
    promql_expr_test:
      - expr: sum without (alertstate) (ALERTS{alertname=~"VPCJoins.*", alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: sum without (alertstate) (ALERTS{alertname=~"VPCJoins.*", alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="VPCJoinsFailing", result="Unavailable", severity="warning"}', value: 1}
          - {labels: '{alertname="VPCJoinsRefused", result="BadCredential", severity="info"}', value: 1}

  - name: a gateway that is dead or off a network fires as that, but not one that restarts
    interval: 1m
    input_series:
      - series: up{job="vpc-gateway", pod="dead"}
        values: 1x9 0x20
      - series: up{job="vpc-gateway", pod="restarted"}
        values: 1x10 0 1x20
      - series: up{job="vpc-gateway", pod="off"}
        values: 1x30
      - series: vpc_agent_connected{job="vpc-gateway", pod="off", network="red"}
        values: 0x30
      - series: vpc_agent_connected{job="vpc-gateway", pod="restarted", network="red"}
        values: 1x10 0 1x20
    promql_expr_test:
      - expr: sum without (alertstate, severity) (ALERTS{alertname=~"VPCGateway.*|VPCAgent.*", alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="VPCGatewayDown", job="vpc-gateway", pod="dead"}', value: 1}
          - {labels: '{alertname="VPCGatewayDisconnected", job="vpc-gateway", pod="off", network="red"}', value: 1}

  - name: a node that is down, off a network or overlapping one fires, but not one that restarts
    interval: 1m
    input_series:
      - series: up{job="vpc-node", node="down"}
        values: 0x20
      - series: up{job="vpc-node", node="restarted"}
        values: 1x12 0x2 1x5
      - series: vpc_agent_connected{job="vpc-node", node="off", network="red"}
        values: 0x20
      - series: vpc_node_network_trouble{job="vpc-node", node="off", network="red"}
        values: 1x20
      - series: vpc_agent_connected{job="vpc-node", node="overlapping", network="red"}
        values: 1x20
      - series: vpc_node_network_trouble{job="vpc-node", node="overlapping", network="red"}
        values: 1x20
      - series: vpc_agent_connected{job="vpc-node", node="restarted", network="red"}
        values: 1x12 0x2 1x5
      - series: vpc_node_network_trouble{job="vpc-node", node="restarted", network="red"}
        values: 0x20
    promql_expr_test:
      - expr: sum without (alertstate, severity) (ALERTS{alertname=~"VPCNode.*|VPCAgent.*", alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="VPCNodeDown", job="vpc-node", node="down"}', value: 1}
          - {labels: '{alertname="VPCNodeOffNetwork", job="vpc-node", node="off", network="red"}', value: 1}
          - {labels: '{alertname="VPCNodeOffNetwork", job="vpc-node", node="overlapping", network="red"}', value: 1}

  - name: a service proxy that keeps failing fires, but not one failure
    interval: 1m
    input_series:
      - series: vpc_sync_proxy_rules_nftables_sync_failures_total{pod="a", ip_family="IPv4"}
        values: 0+2x20
      - series: vpc_sync_proxy_rules_nftables_sync_failures_total{pod="b", ip_family="IPv4"}
        values: 0x5 1x15
    promql_expr_test:
      - expr: sum without (alertstate, severity) (ALERTS{alertname=~"VPCServiceProxyFailing", alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="VPCServiceProxyFailing", pod="a"}', value: 1}

  - name: replicas on one node fire once there is another, and more replicas than nodes do not
    interval: 1m
    input_series:
      - series: up{job="vpc-gateway", pod="g1", node="a"}
        values: 1x80
      - series: up{job="vpc-gateway", pod="g2", node="a"}
        values: 1x80
      - series: up{job="vpc-relay", pod="r1", node="a"}
        values: 1x80
      - series: up{job="vpc-relay", pod="r2", node="a"}
        values: 1x80
      - series: up{job="vpc-relay", pod="r3", node="b"}
        values: _x40 1x40
    promql_expr_test:
      - expr: sum without (alertstate, severity) (ALERTS{alertname=~"VPCReplicasShareNode", alertstate="firing"})
        eval_time: 39m
        exp_samples: []
      - expr: sum without (alertstate, severity) (ALERTS{alertname=~"VPCReplicasShareNode", alertstate="firing"})
        eval_time: 75m
        exp_samples:
          - {labels: '{alertname="VPCReplicasShareNode", job="vpc-gateway", node="a"}', value: 1}

  - name: failing conditions fire once for all managers, and only if they last
    interval: 1m
    input_series:
      - series: vpc_objects_failing{pod="a", kind="VPCService", reason="NoGateway"}
        values: 0 1 0x8 2x10
      - series: vpc_objects_failing{pod="a", kind="VPCDevice", reason="NoGateway"}
        values: 0 1 0x8 2x10
      - series: vpc_objects_failing{pod="a", reason="NotListening"}
        values: 1x3 0x6 1x10
      - series: vpc_objects_failing{pod="b", reason="NotListening"}
        values: 1x3 0x6 1x10
      - series: vpc_objects_failing{pod="a", reason="PartlyListening"}
        values: 0x20
      - series: vpc_objects_failing{pod="a", reason="NotOnNetwork"}
        values: 1x3 0x6 1x10
      - series: vpc_objects_failing{pod="a", reason="ProviderUnreachable"}
        values: 1x3 0x6 1x10
    promql_expr_test:
      - expr: sum without (alertstate, severity) (ALERTS{alertname=~"VPCNo.*Gateway|VPCServiceNot.*|VPCProxy.*|VPCIdentity.*", alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: sum without (alertstate, severity) (ALERTS{alertname=~"VPCNo.*Gateway|VPCServiceNot.*|VPCProxy.*|VPCIdentity.*", alertstate="firing"})
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="VPCNoGateway"}', value: 1}
          - {labels: '{alertname="VPCNoDeviceGateway"}', value: 1}
          - {labels: '{alertname="VPCServiceNotListening", reason="NotListening"}', value: 1}
          - {labels: '{alertname="VPCProxyNotOnNetwork"}', value: 1}
          - {labels: '{alertname="VPCIdentityProviderFailing", reason="ProviderUnreachable"}', value: 1}

image:
  # The default fits an image from `make image` that has been loaded into the nodes.
  repository: vpc-operator
  # Empty means the chart's appVersion.
  tag: ""
  # Such as sha256:…; it wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in this namespace. A pod with a sidecar needs its own.
  pullSecrets: []

# error, warn, info, debug or trace
logLevel: info
# text or json
logFormat: text

manager:
  replicas: 2
  # The IPv6 /48 that new networks are cut from.
  overlayPrefix: fd61:706f:7879::/48
  # A service is named <hostname>.<network>.<dnsZone>.
  dnsZone: vpc.internal
  # For where the API server cannot reach pods, as on EKS with an overlay CNI. Each replica then takes a node of its own,
  # and the namespace needs Pod Security "privileged".
  hostNetwork: false
  # With hostNetwork, the ports that it takes on its node.
  hostPorts: {metrics: 6085, health: 6086, jwks: 8444, webhook: 9443, xds: 18000}
  # Further flags; see `vpc-manager --help`.
  extraArgs: []
  # Further variables, such as {name: HTTPS_PROXY, value: "http://proxy:3128"} for reaching identity providers.
  extraEnv: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  # It is merged over the default, which keeps the replicas on different nodes and zones as far as there are any.
  affinity: {}
  # Empty spreads further replicas evenly over the nodes.
  topologySpreadConstraints: []

relay:
  replicas: 2
  # The time that a new relay may take to become reachable. The next one serves its members that much longer.
  minReadySeconds: 5
  # How members outside the cluster reach each relay, over TCP and UDP.
  expose:
    # None, HostPort, NodePort or LoadBalancer
    type: None
    # The port on the node for HostPort, or on each load balancer.
    port: 6081
    # For LoadBalancer: whether relay N gets that port plus N. Unset, it does under k3s's ServiceLB.
    distinctPorts: null
    # For NodePort: relay N gets this port plus N. Unset, a Service keeps the port that it has, and new ones start
    # at 30061. With 0, Kubernetes picks them.
    firstNodePort: null
    # A TCP node port that leads to any relay from every node, so that an address outlives a relay's move. Unset, it is
    # 30060 where relays are known by their nodes' addresses. With 0 there is none.
    sharedNodePort: null
    # Addresses of your own, in place of those that a relay learns. $(POD_NAME) is vpc-relay-N.
    addresses: []
    # These four go to each relay's Service.
    annotations: {}
    externalTrafficPolicy: Local
    loadBalancerClass: ""
    loadBalancerSourceRanges: []
  # Further flags; see `vpc-dataplane relay --help`.
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 64Mi}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  # It is merged over the default, which keeps the replicas on different nodes and zones as far as there are any.
  affinity: {}
  # Empty spreads further replicas evenly over the nodes.
  topologySpreadConstraints: []

sidecar:
  # Whether pods with the label vpc.apoxy.dev/network get an agent.
  enabled: true
  # Beside this namespace, kube-system, kube-public and kube-node-lease.
  excludedNamespaces: []
  # With false, a pod keeps its own addresses from its peers, and all its traffic is relayed.
  direct: true
  # For TUN mode under a runtime that denies /dev/net/tun to other containers, as runc 1.2.0 to 1.2.3 do.
  privileged: false
  # Without limits here, a sidecar gets them where all of its pod's containers have them.
  resources:
    requests: {cpu: 10m, memory: 32Mi}

bridge:
  # For VPCServices' serviceRef and publish. It starts the gateways, and lets the manager read all pods, nodes and
  # Services, set pods' conditions, and write Services and EndpointSlices in every namespace.
  enabled: false
  # Where a Service's pods are read from: endpointslices or endpoints.
  backendSource: endpointslices
  # While bridging is off, the manager opens the readiness gate vpc.apoxy.dev/registered on every pod that has it.
  # For that it may read all pods and set their conditions. Set this to false if no pod has the gate.
  openGatesWhenOff: true

# With bridge.enabled, they carry members' connections to Kubernetes Services.
gateway:
  replicas: 2
  # Further flags; see `vpc-dataplane gateway --help`.
  extraArgs: []
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  # It is merged over the default, which keeps the replicas on different nodes and zones as far as there are any.
  affinity: {}
  # Empty spreads further replicas evenly over the nodes.
  topologySpreadConstraints: []

# Phones, routers and other VPCDevices, which join with the stock WireGuard app.
devices:
  # It starts the device gateways, at which their sessions end. The relays must be exposed.
  enabled: false
  # The HOST:PORT that devices dial, such as a name for all nodes with the node port below. It must lead to relays over
  # UDP, and should outlive any node. Empty means the address that `expose` gives, or else that of one relay.
  endpoint: ""
  # A way to any relay over UDP: a node port where relays share one, and otherwise, where they have load balancers, one
  # more named vpc-devices. Without it, devices dial a port that the relays have already.
  expose:
    enabled: true
    # Unset, it is the one below relay.expose.sharedNodePort, so 30059.
    nodePort: null
    # For the load balancer; they are merged over relay.expose.annotations.
    annotations: {}
  replicas: 2
  # Further flags; see `vpc-dataplane device-gateway --help`.
  extraArgs: []
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  # It is merged over the default, which keeps the replicas on different nodes and zones as far as there are any.
  affinity: {}
  # Empty spreads further replicas evenly over the nodes.
  topologySpreadConstraints: []

# The Envoys of Proxies with `provider: kubernetes`, which the manager runs in this namespace.
proxy:
  # It lets the manager write Deployments, ServiceAccounts, PodDisruptionBudgets and cert-manager's Certificates in this
  # namespace, and the Proxies' VPCServices.
  enabled: true
  # It needs bash and sed, so not the distroless one.
  image: envoyproxy/envoy:v1.40.2
  # Flags for Envoy. Without the first two, it would start a thread for each of its node's cores.
  args: [--concurrency, "2", --file-flush-interval-msec, "1000", --log-level, warn]
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  sidecarResources:
    requests: {cpu: 50m, memory: 64Mi}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  # It is merged over the default, which keeps a Proxy's replicas on different nodes and zones as far as there are any.
  affinity: {}

# A service proxy for Kubernetes Services on every node. Its namespace needs Pod Security "privileged".
node:
  enabled: false
  # labelled serves the Services with service.kubernetes.io/service-proxy-name=vpc-operator; all replaces kube-proxy.
  services: labelled
  # The API server's own https://HOST:PORT. It is required with services: all.
  apiServer: ""
  # The VPCNetworks whose published services every pod may reach. Each must list the ServiceAccount vpc-node.
  networks: []
  # On each node, for its key in each of those networks.
  stateDir: /var/lib/vpc-node
  # Traffic to a cluster IP from any other source is masqueraded.
  podCIDRs: []
  # Sets the host's conntrack limits as kube-proxy does, which takes a privileged container.
  tuneConntrack: false
  # On the node itself, for probes and metrics.
  adminPort: 6084
  # Further flags; see `vpc-dataplane node --help`.
  extraArgs: []
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: system-node-critical
  nodeSelector: {}
  tolerations: [{operator: Exists}]
  affinity: {}

monitoring:
  # prometheus.io/* annotations on the chart's own pods.
  scrapeAnnotations: true
  # For the Prometheus Operator. `labels` are added to the objects, for your Prometheus to select them by.
  podMonitors:
    enabled: false
    labels: {}
  alerts:
    enabled: false
    labels: {}
    # The names of alerts to leave out.
    without: []
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# https://wiki.example.com/ leads to the service web of the other examples. From a member, try:
#   kubectl vpc ca demo > ca.crt && curl --cacert ca.crt https://wiki.example.com/
apiVersion: vpc.apoxy.dev/v1alpha1
kind: VPCNetwork
metadata: {name: demo}
spec:
  tls: {domains: [wiki.example.com]}
  dns: {searchDomains: [demo.vpc.internal]}
  serviceAccounts:
    - {namespace: vpc-demo, allowedLabels: {app: [web, client, userspace-client]}}
---
apiVersion: core.apoxy.dev/v1alpha2
kind: Proxy
metadata: {name: wiki}
spec:
  provider: kubernetes
  networkRef: {name: demo}
  listeners:
    - port: 443
      tls: {}
      routes: [{host: wiki.example.com, service: {name: web, port: 8080}}]

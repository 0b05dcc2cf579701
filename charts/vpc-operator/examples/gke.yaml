# A node port for each relay, at its node's external address. This has not been tried on GKE.
# It needs nodes with external addresses, and a firewall rule:
#   gcloud compute firewall-rules create vpc-relays --network NETWORK --allow tcp:30680-30682,udp:30679-30682
# With private nodes, use the type LoadBalancer if your GKE version mixes TCP and UDP in one, and let the control plane
# reach the nodes on port 9443 for the webhook.
relay:
  expose:
    type: NodePort
    firstNodePort: 30681
    sharedNodePort: 30680

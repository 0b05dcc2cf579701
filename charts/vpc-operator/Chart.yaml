apiVersion: v2
name: vpc-operator
description: Private networks declared with kubectl apply, for pods, VMs and laptops
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
keywords: [vpn, wireguard, networking, operator]

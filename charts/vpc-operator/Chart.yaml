apiVersion: v2
name: vpc-operator
description: The CRDs of vpc-operator, and accounts with the rights that its manager and relays need
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"

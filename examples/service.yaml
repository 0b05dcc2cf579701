# web.demo.vpc.internal leads to every member, pod or machine, with the label app=web.
apiVersion: vpc.apoxy.dev/v1alpha1
kind: VPCService
metadata:
  name: web
spec:
  networkRef:
    name: demo
  selector:
    matchLabels:
      app: web

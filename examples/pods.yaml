# A server and two clients on the network "demo". Try:
#   kubectl -n vpc-demo exec deploy/client -c curl -- curl -s http://web.demo.vpc.internal:8080/
apiVersion: v1
kind: Namespace
metadata:
  name: vpc-demo
  labels:
    # A TUN device needs NET_ADMIN. Userspace mode passes "restricted".
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  namespace: vpc-demo
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels:
        app: web
        vpc.apoxy.dev/network: demo
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: httpd
          image: busybox:1.37
          command: [sh, -c, 'cd /tmp && echo "hello from $HOSTNAME" > index.html && exec httpd -f -p 8080']
          ports:
            - containerPort: 8080
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: client
  namespace: vpc-demo
spec:
  selector:
    matchLabels: {app: client}
  template:
    metadata:
      labels:
        app: client
        vpc.apoxy.dev/network: demo
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: curl
          image: curlimages/curl:8.11.1
          command: [sleep, "2147483647"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: userspace-client
  namespace: vpc-demo
spec:
  selector:
    matchLabels: {app: userspace-client}
  template:
    metadata:
      labels:
        app: userspace-client
        vpc.apoxy.dev/network: demo
      annotations:
        vpc.apoxy.dev/mode: userspace
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: curl
          image: curlimages/curl:8.11.1
          command: [sleep, "2147483647"]

# A Service for each member, whose address outlives its pod: no one waits for a DNS cache after a restart.
apiVersion: v1
kind: Service
metadata:
  name: perdure-etcd-0
spec:
  selector: {statefulset.kubernetes.io/pod-name: perdure-etcd-0}
  publishNotReadyAddresses: true
  ports: [{name: clients, port: 2379}, {name: peers, port: 2380}]
---
apiVersion: v1
kind: Service
metadata:
  name: perdure-etcd-1
spec:
  selector: {statefulset.kubernetes.io/pod-name: perdure-etcd-1}
  publishNotReadyAddresses: true
  ports: [{name: clients, port: 2379}, {name: peers, port: 2380}]
---
apiVersion: v1
kind: Service
metadata:
  name: perdure-etcd-2
spec:
  selector: {statefulset.kubernetes.io/pod-name: perdure-etcd-2}
  publishNotReadyAddresses: true
  ports: [{name: clients, port: 2379}, {name: peers, port: 2380}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: perdure-etcd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: perdure-etcd}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: perdure}
      ports: [{port: 2379}, {port: 2380}]
    - ports: [{port: 2381}]

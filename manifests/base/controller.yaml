# Give this account the cloud identity for the archive. It has no permissions in Kubernetes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: perdure-controller
---
# History: the state of every run. The rest of the pod is in engine-pod.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-controller
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: perdure-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: perdure-controller}
    spec:
      serviceAccountName: perdure-controller
      automountServiceAccountToken: false
      containers:
        - name: perdure
          image: perdure
          args: [server, --role=history]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 2Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: perdure-controller
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: perdure-controller}

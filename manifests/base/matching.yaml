# Matching: task queues and their pollers. The rest of the pod is in engine-pod.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-matching
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: perdure-matching}
  template:
    metadata:
      labels: {app.kubernetes.io/name: perdure-matching}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: perdure
          image: perdure
          args: [server, --role=matching]
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 1Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: perdure-matching
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: perdure-matching}

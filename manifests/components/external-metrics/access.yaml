# The APIService is owned by this role, and is deleted with it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: perdure-external-metrics
rules:
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [create]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1beta1.external.metrics.k8s.io]
    verbs: [get, update, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [perdure-external-metrics]
    verbs: [get]
  # To register the API only when there is a pod to serve it.
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [perdure-operator]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: perdure-external-metrics
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: perdure-external-metrics}
subjects:
  - {kind: ServiceAccount, name: perdure-certificates, namespace: perdure-system}
---
# The API server publishes its aggregator's CA in kube-system, under this name.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: perdure-know-aggregator
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: perdure-know-aggregator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: perdure-know-aggregator}
subjects:
  - {kind: ServiceAccount, name: perdure-operator, namespace: perdure-system}

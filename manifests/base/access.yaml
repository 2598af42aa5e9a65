apiVersion: v1
kind: ServiceAccount
metadata:
  name: perdure-operator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: perdure-operator-reconcile
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: perdure-operator}
subjects:
  - {kind: ServiceAccount, name: perdure-operator, namespace: perdure-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: perdure-frontend
rules:
  # For --authenticate.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # For --share-ca.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [perdure-ca]
    verbs: [list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: perdure-frontend
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: perdure-frontend}
subjects:
  - {kind: ServiceAccount, name: perdure-operator, namespace: perdure-system}
---
# Bind it in a namespace, to the ServiceAccount of that namespace's workers.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: perdure-worker
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [perdure.io]
    resources: [taskqueues]
    verbs: [poll]
  - apiGroups: [perdure.io]
    resources: [workflowexecutions]
    verbs: [get]
---
# A namespace's retention, search attributes, worker versions and policies.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: perdure-configure
  labels:
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [perdure.io]
    resources: [namespaces, workflowaccesspolicies]
    verbs: [update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: perdure-read-ca
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [perdure-ca]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: perdure-read-ca
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: perdure-read-ca}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
---
# Bind it to people who use the command line from outside the cluster. Every port still authenticates its callers.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: perdure-port-forward
rules:
  - apiGroups: [""]
    resources: [services, pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]

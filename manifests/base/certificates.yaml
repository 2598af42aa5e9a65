# The Job fills these. They are here so that it needs no right to create Secrets.
apiVersion: v1
kind: Secret
metadata:
  name: perdure-authorities
---
apiVersion: v1
kind: Secret
metadata:
  name: perdure-api-tls
---
apiVersion: v1
kind: Secret
metadata:
  name: perdure-peer-tls
---
apiVersion: v1
kind: Secret
metadata:
  name: perdure-etcd-tls
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: perdure-ca
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: perdure-certificates
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: perdure-certificates
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [perdure-authorities, perdure-api-tls, perdure-peer-tls, perdure-etcd-tls]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [perdure-ca]
    verbs: [get, patch]
  # To restart etcd when there is a new authority.
  - apiGroups: [apps]
    resources: [statefulsets]
    resourceNames: [perdure-etcd]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: perdure-certificates
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: perdure-certificates}
subjects:
  - {kind: ServiceAccount, name: perdure-certificates, namespace: perdure-system}
---
apiVersion: v1
kind: List
items:
  - apiVersion: batch/v1
    kind: Job
    metadata:
      name: perdure-certificates
    spec:
      # A Job cannot be changed, so it must be gone by the next upgrade.
      ttlSecondsAfterFinished: 60
      template: &pod
        metadata:
          labels:
            app.kubernetes.io/name: perdure-certificates
        spec:
          serviceAccountName: perdure-certificates
          restartPolicy: OnFailure
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: perdure
              image: perdure:0.1.0
              args: [certificates, renew, --kubeconfig=/etc/perdure/kubernetes/kubeconfig]
              envFrom:
                - configMapRef: {name: perdure-settings}
              resources:
                requests: {cpu: 10m, memory: 128Mi}
                limits: {memory: 512Mi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: kubeconfig, mountPath: /etc/perdure/kubernetes, readOnly: true}
          volumes:
            - name: kubeconfig
              configMap: {name: perdure-kubeconfig}
  - apiVersion: batch/v1
    kind: CronJob
    metadata:
      name: perdure-certificates
    spec:
      schedule: 17 3 * * *
      concurrencyPolicy: Replace
      jobTemplate:
        spec:
          template: *pod

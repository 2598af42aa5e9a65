# For an etcd that you run, and that nothing else uses. Put its endpoints below, and its credentials in a Secret:
#   kubectl -n perdure-system create secret generic perdure-etcd-client --from-file=ca.crt --from-file=tls.crt --from-file=tls.key
# For a password, add --from-file=password and the two lines below; tls.crt and tls.key are then optional.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/external-metrics
configMapGenerator:
  - name: perdure-settings
    namespace: perdure-system
    behavior: merge
    literals:
      - PERDURE_SERVER_ETCD=https://etcd-0.example.com:2379,https://etcd-1.example.com:2379,https://etcd-2.example.com:2379
      - PERDURE_SERVER_ETCD_TLS=/etc/perdure/etcd
      # - PERDURE_SERVER_ETCD_USER=perdure
      # - PERDURE_SERVER_ETCD_PASSWORD_FILE=/etc/perdure/etcd/password
patches:
  - target: {kind: Deployment, name: perdure-(operator|controller|matching)}
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: etcd-client, secret: {secretName: perdure-etcd-client}}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: etcd-client, mountPath: /etc/perdure/etcd, readOnly: true}

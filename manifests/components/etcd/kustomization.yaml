# A three-member etcd for Perdure alone.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: perdure-system
resources:
  - etcd.yaml
  - network.yaml
configMapGenerator:
  - name: perdure-settings
    namespace: perdure-system
    behavior: merge
    literals:
      - PERDURE_SERVER_ETCD=https://perdure-etcd-0:2379,https://perdure-etcd-1:2379,https://perdure-etcd-2:2379
      - PERDURE_SERVER_ETCD_TLS=/etc/perdure/peer

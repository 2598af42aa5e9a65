# Serves each task queue's demand to the HorizontalPodAutoscaler. A cluster can have only one such server, so the
# APIService is not listed here: perdure-certificates creates it, and only if there is none.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - access.yaml
patches:
  # The kubelet's port number, since firewalls that limit the control plane, as on private GKE clusters, let it through.
  - target: {kind: Deployment, name: perdure-operator}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--external-metrics=[::]:10250"}
  - target: {kind: Service, name: perdure}
    patch: |
      - {op: add, path: /spec/ports/-, value: {name: external-metrics, port: 8443, targetPort: 10250}}
  - target: {kind: Deployment, name: perdure-certificates}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --metrics-api}

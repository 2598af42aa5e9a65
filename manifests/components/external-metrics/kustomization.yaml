# Serves each task queue's demand to the HorizontalPodAutoscaler. A cluster has room for one such server, so the
# APIService is not listed here: the certificates Job creates it, and only if there is none.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - access.yaml
patches:
  - target: {kind: Deployment, name: perdure-operator}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--external-metrics=0.0.0.0:8443"}
  - target: {kind: Service, name: perdure}
    patch: |
      - {op: add, path: /spec/ports/-, value: {name: external-metrics, port: 8443}}
  - target: {kind: Job, name: perdure-certificates}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --metrics-api}
  - target: {kind: CronJob, name: perdure-certificates}
    patch: |
      - {op: add, path: /spec/jobTemplate/spec/template/spec/containers/0/args/-, value: --metrics-api}

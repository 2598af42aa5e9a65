# For clusters with the Prometheus Operator. With a plain Prometheus, the `spec` of alerts.yaml is a rule file.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - alerts.yaml
  - scraping.yaml

# Moves finished runs to a PostgreSQL database that you run. Create its Secret first:
#   kubectl -n perdure-system create secret generic perdure-database --from-file=ca.crt \
#     --from-literal=url='postgresql://USER:PASSWORD@HOST/NAME?sslmode=verify-full&sslrootcert=/etc/perdure/database/ca.crt'
# The Secret's keys are files in /etc/perdure/database, so the URL can name a client certificate too.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: perdure-(operator|controller|matching)}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: PERDURE_SERVER_DATABASE, valueFrom: {secretKeyRef: {name: perdure-database, key: url}}}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: database, mountPath: /etc/perdure/database, readOnly: true}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: database, secret: {secretName: perdure-database}}

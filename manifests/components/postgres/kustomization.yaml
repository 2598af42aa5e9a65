# One PostgreSQL server for Perdure's finished runs. Both ends have certificates from the installation's internal CA.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: perdure-system
resources:
  - postgres.yaml
  - network.yaml
configMapGenerator:
  - name: perdure-postgres
    files: [pg_hba.conf, pg_ident.conf, init.sql]
  - name: perdure-settings
    namespace: perdure-system
    behavior: merge
    literals:
      - PERDURE_SERVER_DATABASE=postgresql://perdure@perdure-postgres:5432/perdure?sslmode=verify-full&sslrootcert=/etc/perdure/peer/ca.crt&sslcert=/etc/perdure/peer/tls.crt&sslkey=/etc/perdure/peer/tls.key

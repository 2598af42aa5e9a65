"""Issues and renews an installation's certificates, using only the Kubernetes API: etcd cannot start without them."""

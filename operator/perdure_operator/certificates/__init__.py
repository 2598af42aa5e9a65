"""The certificates of an installation. Making them needs only the Kubernetes API, since etcd waits for its own."""

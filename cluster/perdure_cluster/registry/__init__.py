"""Small records that every host reads: namespaces, policies, worker deployments and schedule listings."""

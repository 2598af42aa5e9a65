"""A Kubernetes client and the parts of a controller: watch, cache, work queue and leader lease.

kopf supplies the watches; the rest is ours because kopf's retries and finalizers cost extra writes to each resource,
its status patches are unconditional, its Events are not rate-limited, its logins take no kubeconfig path, its peering
is not leader election, and it has no resync.
"""

"""One reconciler for each resource kind. `operator` runs them in a cluster, and `perdure run` over `LocalApi`."""

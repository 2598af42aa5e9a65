"""A Kubernetes client and the parts of a controller: watch, cache, work queue and leader lease."""

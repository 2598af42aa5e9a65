"""Checks and compiles the step kinds that act on Kubernetes: job, script, service, volume and resource.

Their schema is in `container_model`. `arguments` and `resource` compile each into the arguments of its activities.
"""

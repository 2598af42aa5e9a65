"""Keeps resources and the engine in step, in a cluster (`operator`) or with none (`kube.local_api`)."""

"""The store on etcd."""

from perdure_cluster.etcd.store import EtcdStore

__all__ = ["EtcdStore"]

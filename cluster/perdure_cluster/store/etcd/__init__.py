"""The store on etcd."""

from perdure_cluster.store.etcd.store import EtcdStore

__all__ = ["EtcdStore"]

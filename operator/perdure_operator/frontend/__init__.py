"""The calls on runs and task queues, and how they arrive over gRPC."""

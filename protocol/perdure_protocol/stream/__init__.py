"""Calls in batches over one bidirectional gRPC stream."""

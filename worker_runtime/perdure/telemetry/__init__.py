"""Traces, metrics and log fields for clients and workers."""

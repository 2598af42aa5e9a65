"""Utilities that every package uses and that are no part of the protocol: tasks, time, logs and metrics."""

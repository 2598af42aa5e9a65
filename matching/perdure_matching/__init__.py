"""Matching: hands waiting tasks to polling workers. It keeps nothing durable, and refills its queues from History."""

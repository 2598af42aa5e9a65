"""What the roles, the worker and the client agree on: calls, errors, limits and resource models."""

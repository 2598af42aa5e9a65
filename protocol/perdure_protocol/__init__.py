"""What the roles, the worker and the client agree on: messages, calls, errors, limits and the batched stream."""

"""What the server roles share: the store, membership and shard ownership, and the registries."""

"""Which hosts are alive, which owns each shard and partition, and how calls reach the owner."""

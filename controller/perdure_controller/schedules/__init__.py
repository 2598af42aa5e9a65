"""Schedules, each run by the History host that owns the shard of its id."""

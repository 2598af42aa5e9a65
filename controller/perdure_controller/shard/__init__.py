"""The runs in memory, and the commits that make their transitions durable."""

"""How much one etcd and one controller can hold: `python -m benchmarks.capacity --help`."""

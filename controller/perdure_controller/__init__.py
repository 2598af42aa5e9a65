"""History: the execution state machine, and the host that makes its transitions durable."""

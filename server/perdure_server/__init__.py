"""Settings, and the only place that wires the roles together."""

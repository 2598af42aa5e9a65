"""The client: starts, signals, queries and inspects workflows from outside them."""

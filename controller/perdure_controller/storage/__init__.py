"""How runs lie in the store."""

"""Starts workflows and talks to them, from outside."""

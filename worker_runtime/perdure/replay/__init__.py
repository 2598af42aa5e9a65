"""Runs workflow code against a history, with no I/O: events go in and commands come out."""

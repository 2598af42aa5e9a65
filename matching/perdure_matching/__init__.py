"""Matching: hands waiting tasks to polling workers. It keeps nothing that History cannot give it again."""

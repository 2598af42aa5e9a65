"""Takes tasks from a queue, runs them, and reports what came of them."""

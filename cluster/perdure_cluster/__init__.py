"""The store, who is alive, who owns what, and how to reach them."""

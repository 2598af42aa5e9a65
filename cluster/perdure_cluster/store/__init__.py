"""The key-value store: its interface, etcd and SQLite behind it, and ways to read and watch it."""

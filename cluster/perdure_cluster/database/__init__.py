"""The SQL database of finished runs and lists, on PostgreSQL or SQLite."""

"""History's use of the SQL database. `storage/finished.py` is the way in."""

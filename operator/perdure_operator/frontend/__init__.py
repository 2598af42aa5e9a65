"""Frontend: the API that clients and workers call."""

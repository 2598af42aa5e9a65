"""Frontend: the API that clients and workers call, and the Kubernetes operator."""

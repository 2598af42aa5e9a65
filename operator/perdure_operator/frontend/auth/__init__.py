"""Who may call the API: Kubernetes' own users and roles, checked in one place."""

"""Authentication and authorization: Kubernetes users, RBAC, signed task tokens and reserved workflow types."""

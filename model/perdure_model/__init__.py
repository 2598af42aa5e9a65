"""What users write and read: resources, workflow definitions, and how runs are presented."""

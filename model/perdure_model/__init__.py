"""What users write and read: workflow definitions, the Kubernetes resources, and how runs are presented.

`resources` and `presentation` import `definition`, never the reverse. `definition` says how to add a step kind.
"""

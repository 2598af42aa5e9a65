"""Data that is too large for a history: it lies in object storage, and runs pass references to it.

`references` writes and reads one object by its digest, and `run_storage` decides where objects lie and when they
expire. The rest is the program that moves a pod's files (`python -m perdure.artifacts`), in containers of its own.
"""

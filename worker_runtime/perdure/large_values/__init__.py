"""Arguments and results that are too large for a history: they lie in object storage, and travel as references.

`references` says what a reference holds and where in a message one may be, and `store` writes and reads one value.
`outgoing` stores the values of a request, `replaying` loads those of a history, `holds` keeps them, and `expiry`
deletes them.
"""

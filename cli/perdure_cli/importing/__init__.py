"""`perdure import`: moves a namespace from a Temporal server. docs/importing.md explains the steps and their order."""

"""`perdure cancel`"""

from perdure_cli.paired_commands import ending

command = ending("cancel", "Ask a run to stop. Its code can clean up first.")

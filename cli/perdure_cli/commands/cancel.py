"""`perdure cancel`"""

from perdure_cli.paired_commands import cancel_or_terminate

command = cancel_or_terminate("cancel", "Ask a run to stop. Its code can clean up first.")

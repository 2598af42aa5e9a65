"""`perdure terminate`"""

from perdure_cli.paired_commands import cancel_or_terminate

command = cancel_or_terminate("terminate", "End a run at once. None of its code runs.")

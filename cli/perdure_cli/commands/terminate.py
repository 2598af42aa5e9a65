"""`perdure terminate`"""

from perdure_cli.paired_commands import ending

command = ending("terminate", "End a run at once. None of its code runs.")

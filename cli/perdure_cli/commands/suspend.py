"""`perdure suspend`"""

from perdure_cli.paired_commands import suspend_or_resume

command = suspend_or_resume("suspend", "Pause a run. Signals and results that arrive are kept.")

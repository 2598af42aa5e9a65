"""`perdure suspend`"""

from perdure_cli.paired_commands import holding

command = holding("suspend", "Hold a run still. Signals and results that arrive are kept.")

"""`perdure suspend`"""

from perdure_cli.paired_verbs import holding

command = holding("suspend", "Hold a run still. Signals and results that arrive are kept.")

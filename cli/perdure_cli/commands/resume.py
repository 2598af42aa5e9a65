"""`perdure resume`"""

from perdure_cli.paired_verbs import holding

command = holding("resume", "Let a suspended run go on.")

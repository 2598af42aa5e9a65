"""`perdure resume`"""

from perdure_cli.paired_commands import holding

command = holding("resume", "Let a suspended run go on.")

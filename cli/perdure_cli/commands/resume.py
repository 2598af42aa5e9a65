"""`perdure resume`"""

from perdure_cli.paired_commands import suspend_or_resume

command = suspend_or_resume("resume", "Let a suspended run continue.")

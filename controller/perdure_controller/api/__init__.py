"""The calls that History serves. Each checks its request, and runs transitions through `Runs`."""

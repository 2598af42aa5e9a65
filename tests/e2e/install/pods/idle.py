"""A pod that is not the worker's own."""

import signal

signal.pause()

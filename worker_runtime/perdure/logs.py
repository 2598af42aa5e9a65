"""The logger for the worker's own messages. User code logs through `perdure.logger`."""

import logging

log = logging.getLogger("perdure.worker")

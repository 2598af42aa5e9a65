"""Text and JSON log formatters. Both include the fields that a log call gave as `extra`."""

import json
import logging
from datetime import UTC, datetime

_STANDARD = frozenset([*vars(logging.makeLogRecord({})), "message", "asctime"])


def log_fields(workflow_id: str, run_id: str = "", **more: object) -> dict[str, object]:
    """Fields for a log call's `extra`. Pass ids only, since a payload may contain secrets."""
    return {name: value for name, value in {"workflow_id": workflow_id, "run_id": run_id, **more}.items() if value}


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f" {name}={json.dumps(value, default=str)}" for name, value in _fields(record).items())
        # Later lines are indented, so that a name with a line break in it cannot forge a record.
        return super().formatMessage(record).replace("\n", "\n  ") + "".join(fields)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        # The standard keys come first, and an extra field cannot override them.
        return json.dumps(line | _fields(record) | line, default=str)


FORMATTERS: dict[str, type[logging.Formatter]] = {"text": TextFormatter, "json": JsonFormatter}


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _STANDARD}

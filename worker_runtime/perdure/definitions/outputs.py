"""Parses the JSON of an HTTP response or a termination message into a step's output."""

import json
from typing import Any

import pydantic_core

from perdure.failures import ApplicationError


def parse_output(text: str, source: str) -> Any:
    """The error never quotes the text, which may have a Secret in it."""
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
        # A number such as 1e999 is read as infinity, which this refuses.
        json.dumps(value, allow_nan=False)
    except ValueError as error:
        message = f"{source} is not JSON: {error}"
        raise ApplicationError(message, type="InvalidOutput", non_retryable=True) from None
    return value

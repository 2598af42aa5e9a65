"""Masks the values of Secrets in outputs, logs and errors, before they are recorded."""

import base64
import json
import re
from typing import Any
from urllib.parse import quote, quote_plus

MASK = "***"
_MIN_LINE_LENGTH = 8
_NOTHING = "(?!)"


class SecretMasker:
    """Hides values as they are, line by line, and in the encodings that a server or a log is likely to echo."""

    def __init__(self) -> None:
        self._forms: set[str] = set()
        self._pattern: re.Pattern[str] | None = None

    def add(self, secret: bytes) -> None:
        text = secret.decode(errors="replace")
        for form in (text, text.strip()):
            self._forms |= {form, quote(form, safe=""), quote(form), quote_plus(form), json.dumps(form)[1:-1]}
        self._forms |= {line.strip() for line in text.splitlines() if len(line.strip()) >= _MIN_LINE_LENGTH}
        self._forms.add(base64.b64encode(secret).decode())
        self._pattern = None

    def text(self, text: str) -> str:
        # Compiled only now and not for each value, since a pod may be given thousands.
        if self._pattern is None:
            longest_first = sorted(filter(str.strip, self._forms), key=lambda form: (-len(form), form))
            self._pattern = re.compile("|".join(map(re.escape, longest_first)) or _NOTHING)
        return self._pattern.sub(MASK, text)

    def json(self, value: Any) -> Any:
        if not self._forms:
            return value
        if isinstance(value, dict):
            return {self.text(key): self.json(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.json(each) for each in value]
        if isinstance(value, str):
            return self.text(value)
        return MASK if type(value) in (int, float) and str(value) in self._forms else value

"""Requests made from their descriptors: mostly plausible, so that they get far, and wrong in a few places."""

import json
import math
import re

from google.protobuf.descriptor import FieldDescriptor as Field
from temporalio.api.enums.v1 import CommandType
from temporalio.api.update.v1 import Acceptance, Rejection, Response

_TEXTS = [
    *("", " ", "/", "..", "a/b", "a%2Fb", "\0", "a\0b", "\n", "'", '"', "\\", "%", "{0}", "%s", "*", ".", "a.b", "a:b"),
    *("é", "日本語", "\u202e", "\U0010ffff", "İ", "²", "-1", "null", "x" * 1000, "é" * 500, "/" * 1000, "x" * 1001),
    *("@every 0s", "* * 31 2 *", "CRON_TZ=../x * * * * *", "1-", "*/0", "ExecutionStatus", "PerdureLabels"),
]
_BYTES = [b"", b"\0", b"\xff" * 9, b"\x0a\xff\xff\xff\xff\x0f", b"{", b"null", b"[[]]", b"[1]", b"NaN", b"1e999", b"{}"]
_BYTES += [b'"\\ud800"', b"9" * 5000, b"[" * 5000]
_NUMBERS = [0, 1, 2, 3, 5, -1, 1000, 10**9, -(10**9), 2**31 - 1, -(2**31), 253402300800, 2**63 - 1, -(2**63)]
_FLOATS = [0, -1, 1e-38, 0.5, 100, 3e38, math.inf, -math.inf, math.nan]
_LARGE = 2_200_000
_MAX_DEPTH = 7
_ADDRESS = ("namespace", "task_token", "execution", "workflow_execution", "workflow_id", "run_id", "schedule_id")
# Perdure refuses these outright, so they are set only as a fault.
_UNSUPPORTED = re.compile("callbacks|time_skipping|session_options|post_reset|one_time")
_RANGES = {
    Field.CPPTYPE_INT32: range(-(2**31), 2**31),
    Field.CPPTYPE_UINT32: range(2**32),
    Field.CPPTYPE_INT64: range(-(2**63), 2**63),
    Field.CPPTYPE_UINT64: range(2**64),
}
_COMMAND_TYPES = {name.replace("_", "").lower(): number for name, number in CommandType.items()}


class RequestFuzzer:
    """`known` has plausible values by field name. A field that is in it, or leads to one that is, is usually set."""

    def __init__(self, random, known):
        self._random = random
        self._known = known

    def make(self, kind):
        request = kind()
        self._fill(request, 0, self._random.choice([0, 0.05, 0.25]))
        for _ in range(self._random.choice([0, 1, 1, 2, 4])):
            self._spoil(request, 0)
        return request

    def _fill(self, message, depth, extras):
        message.SetInParent()
        random, descriptor = self._random, message.DESCRIPTOR
        if descriptor.name == "Payload":
            message.metadata["encoding"] = b"json/plain"
            message.data = json.dumps(random.choice(["text", 1, ["a=b"], True])).encode()
            return
        if descriptor.name == "Any":
            message.Pack(self.make(random.choice([Acceptance, Acceptance, Rejection, Response])))
            return
        chosen = [random.choice(_supported(oneof.fields) or [None]) for oneof in descriptor.oneofs]
        for field in _supported(descriptor.fields):
            wanted = field in chosen if field.containing_oneof else self._values(field) is not None
            if depth < _MAX_DEPTH and (wanted or (not field.containing_oneof and random.random() < extras)):
                for _ in range(random.randint(1, 2) if field.is_repeated else 1):
                    self._set(message, field, self._plausible, lambda part: self._fill(part, depth + 1, extras))
        if descriptor.name == "ExecuteMultiOperationRequest":
            self._fill(message.operations.add().start_workflow, depth + 1, extras)
            self._fill(message.operations.add().update_workflow, depth + 1, extras)
        elif descriptor.name == "Command" and message.WhichOneof("attributes"):
            name = message.WhichOneof("attributes").replace("_", "").removesuffix("commandattributes")
            message.command_type = _COMMAND_TYPES.get(f"commandtype{name}", 0)

    def _spoil(self, message, depth):
        message.SetInParent()
        random, fields = self._random, message.DESCRIPTOR.fields
        if not fields:
            return
        present = [field for field, _ in message.ListFields()]
        # A request with a wrong address is refused before the rest is looked at.
        weights = [
            0.3 if field.name in _ADDRESS else (3 + 6 * bool(field.message_type)) ** (field in present)
            for field in fields
        ]
        (field,) = random.choices(fields, weights)
        if depth > _MAX_DEPTH or random.random() < 0.1:
            message.ClearField(field.name)
        elif field.message_type and field.is_repeated and not _is_map(field) and field in present:
            self._spoil(random.choice(getattr(message, field.name)), depth + 1)
        else:
            self._set(message, field, self._wrong, lambda part: self._spoil(part, depth + 1))

    def _set(self, message, field, scalar, compound):
        held = getattr(message, field.name)
        if _is_map(field):
            key, value = field.message_type.fields
            if value.message_type:
                compound(held[scalar(key)])
            else:
                held[scalar(key)] = scalar(value)
        elif field.message_type:
            compound(held.add() if field.is_repeated else held)
        elif field.is_repeated:
            held.append(scalar(field))
        else:
            setattr(message, field.name, scalar(field))

    def _values(self, field):
        return self._known.get(f"{field.containing_type.name}.{field.name}", self._known.get(field.name))

    def _plausible(self, field):
        kind = str if field.is_repeated and field.type == Field.TYPE_STRING else type(field.default_value)
        if values := [value for value in self._values(field) or () if type(value) is kind]:
            return self._random.choice(values)
        if field.enum_type:
            return self._random.choice(field.enum_type.values).number
        if field.cpp_type == Field.CPPTYPE_STRING:
            return b"bytes" if field.type == Field.TYPE_BYTES else self._random.choice(["one", "other"])
        return self._random.choice([True, False] if field.type == Field.TYPE_BOOL else [1, 2, 5])

    def _wrong(self, field):
        random = self._random
        if field.enum_type:
            return random.choice([-1, 99, *(value.number for value in field.enum_type.values)])
        if field.type == Field.TYPE_STRING:
            return "x" * random.choice([700_000, _LARGE]) if random.random() < 0.06 else random.choice(_TEXTS)
        if field.type == Field.TYPE_BYTES:
            return self._wrong_bytes(field)
        if field.cpp_type in _RANGES:
            return random.choice([number for number in _NUMBERS if number in _RANGES[field.cpp_type]])
        return random.choice([True, False] if field.type == Field.TYPE_BOOL else _FLOATS)

    def _wrong_bytes(self, field):
        random = self._random
        if (values := self._values(field)) and random.random() < 0.7:
            token = bytearray(random.choice(values) or b"0")
            token[random.randrange(len(token))] = random.randrange(256)
            return bytes(token)
        return bytes(_LARGE) if random.random() < 0.06 else random.choice(_BYTES)


def _is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _supported(fields):
    return [field for field in fields if not _UNSUPPORTED.search(field.name)]

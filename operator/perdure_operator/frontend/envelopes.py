"""Lets a Frontend that runs apart forward a worker's calls without parsing their commands, histories and results.

An envelope is a message type with only the fields that Frontend reads: task tokens and namespaces. Protobuf skips the
other fields as unknown, and writes their bytes back unchanged.
"""

import dataclasses
from functools import cache
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto

from perdure_protocol.endpoint import Call

_READ_FIELDS = ("namespace", "task_token")
# No call holds a task token deeper than this, and some message types hold themselves.
_MAX_DEPTH = 4


def enveloped(call: Call[Any, Any], *, request: bool = True) -> Call[Any, Any]:
    """The same call on the wire, with an envelope for its response and, by default, for its request."""
    request_type = _envelope(call.request.DESCRIPTOR) if request else call.request
    return dataclasses.replace(call, request=request_type, response=_envelope(call.response.DESCRIPTOR))


@cache
def _envelope(descriptor: Any) -> Any:
    file = FileDescriptorProto(name="envelope.proto", syntax="proto3")
    _copy_read_fields(descriptor, file.message_type.add(name=descriptor.name), _MAX_DEPTH)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(descriptor.name))


def _copy_read_fields(source: Any, envelope: DescriptorProto, depth: int) -> bool:
    """Returns whether the message holds a task token, itself or in a field."""
    holds_token = "task_token" in source.fields_by_name
    for field in source.fields:
        label = field.LABEL_REPEATED if field.is_repeated else field.LABEL_OPTIONAL
        if field.name in _READ_FIELDS:
            envelope.field.add(name=field.name, number=field.number, type=field.type, label=label)
        elif field.message_type and depth:
            nested = DescriptorProto(name=f"Field{field.number}")
            if _copy_read_fields(field.message_type, nested, depth - 1):
                holds_token = True
                envelope.nested_type.append(nested)
                envelope.field.add(name=field.name, number=field.number, type_name=nested.name, label=label)
    return holds_token

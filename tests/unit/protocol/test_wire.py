import gzip
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure_protocol.errors import InvalidArgument, ResourceExhausted, Unavailable, Unimplemented
from perdure_protocol.transport.wire import MessageReader, error_in, prefixed
from perdure_protocol.util.addresses import parse_target


@given(st.lists(st.binary(max_size=20)), st.lists(st.integers(1, 30), min_size=1))
def test_messages_are_whole_however_their_data_is_cut(messages, sizes):
    data, reader, read = b"".join(map(prefixed, messages)), MessageReader(20, b""), []
    for size in itertools.cycle(sizes):
        read += reader.feed(data[:size])
        if not (data := data[size:]):
            break
    assert read == messages


def test_a_large_message_is_refused_before_it_has_arrived():
    with pytest.raises(ResourceExhausted, match=r"21 vs\. 20"):
        MessageReader(20, b"").feed(prefixed(bytes(21))[:5])


@pytest.mark.parametrize(
    ("encoding", "message", "refusal"),
    [
        (b"gzip", b"not gzip", InvalidArgument),
        (b"gzip", gzip.compress(b"cut short")[:-4], InvalidArgument),
        (b"gzip", gzip.compress(bytes(101)), ResourceExhausted),
        (b"snappy", b"", Unimplemented),
        (b"", b"", Unimplemented),
    ],
    ids=range(5),
)
def test_what_cannot_be_decompressed_is_refused(encoding, message, refusal):
    with pytest.raises(refusal):
        MessageReader(100, encoding).feed(b"\1" + prefixed(message)[1:])


@pytest.mark.parametrize("headers", [{b":status": b"502"}, {b":status": b"200"}, {}])
def test_an_answer_without_a_status_is_no_success(headers):
    assert isinstance(error_in(headers, is_last=True), Unavailable)


@pytest.mark.parametrize(
    ("address", "targets"),
    [
        ("perdure.svc:7233", [("perdure.svc", 7233)]),
        ("example.com", [("example.com", 443)]),
        ("[::1]:7233", [("::1", 7233)]),
        ("dns:///perdure:7233", [("perdure", 7233)]),
        ("dns:7233", [("dns", 7233)]),
        ("ipv4:10.0.0.1:1,10.0.0.2:2", [("10.0.0.1", 1), ("10.0.0.2", 2)]),
    ],
)
def test_an_address_may_take_the_forms_of_grpc(address, targets):
    assert parse_target(address) == targets


@pytest.mark.parametrize("address", ["", ":7233", "http://perdure:7233", "perdure:port", "a:1,b:2", "a:70000", "[::1"])
def test_a_malformed_address_is_named(address):
    with pytest.raises(InvalidArgument, match="HOST:PORT"):
        parse_target(address)

"""The check alone. Nothing here opens a socket."""

import pytest

from perdure.addresses import is_refused


@pytest.mark.parametrize(
    "host",
    ["169.254.169.254", "169.254.0.1", "fe80::1%eth0", "::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "fd00:ec2::254"],
)
def test_link_local_addresses_are_refused(host):
    assert is_refused(host)


@pytest.mark.parametrize("host", ["10.0.0.1", "127.0.0.1", "169.255.0.1", "::1", "fd12::1", "::ffff:10.0.0.1"])
def test_other_addresses_are_allowed(host):
    assert not is_refused(host)

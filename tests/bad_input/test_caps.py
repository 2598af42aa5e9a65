import sys

import pytest

from perdure_protocol.limits import MIB
from tests.support.caps import within_caps


def use_memory(mib):
    return len(b"x" * (mib * MIB))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can reset a process's peak memory.")
def test_the_memory_cap_sees_growth_below_an_earlier_peak():
    use_memory(128)
    with within_caps(growth_mib=32):
        use_memory(1)
    with pytest.raises(AssertionError, match="too much memory"), within_caps(growth_mib=32):
        use_memory(64)

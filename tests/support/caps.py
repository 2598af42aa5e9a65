"""Bad input may not cost much. The caps are loose: they catch a blow-up, not a slowdown."""

import contextlib
import resource
import sys
import time

_CPU_SECONDS = 10
_GROWTH_KIB = 512 << 10


@contextlib.contextmanager
def within_caps():
    began, peak = time.process_time(), _peak_kib()
    try:
        yield
    finally:
        assert time.process_time() - began < _CPU_SECONDS, "It took too long"
        assert _peak_kib() - peak < _GROWTH_KIB, "It took too much memory"


def _peak_kib():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # macOS counts in bytes.
    return peak // 1024 if sys.platform == "darwin" else peak

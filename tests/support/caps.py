"""Caps on the processor time and memory that bad input may cost. They are loose: they catch a blow-up."""

import contextlib
import re
import resource
import sys
import time
from pathlib import Path

_CPU_SECONDS = 10
_GROWTH_MIB = 512


@contextlib.contextmanager
def within_caps(growth_mib=_GROWTH_MIB):
    _reset_peak()
    began, peak = time.process_time(), _peak_mib()
    try:
        yield
    finally:
        assert time.process_time() - began < _CPU_SECONDS, "It took too long"
        assert _peak_mib() - peak < growth_mib, "It took too much memory"


def _reset_peak():
    """Otherwise an earlier test's peak would hide any growth below it. Only Linux can reset the peak."""
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def _peak_mib():
    if sys.platform == "linux":
        # getrusage would also count the peaks of threads that have ended, and of the process before its exec.
        return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024
    # macOS counts in bytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024**2

"""Records histories with the Python that runs it: `python -m tests.unit.runtime.record_histories`."""

import sys
from pathlib import Path

from google.protobuf.json_format import MessageToJson

from tests.support.programs import record

directory = Path(__file__).parent / "histories" / f"3.{sys.version_info.minor}"
directory.mkdir(parents=True, exist_ok=True)
seeds = range(sys.version_info.minor * 1000, sys.version_info.minor * 1000 + 100)
histories = {seed: record(seed)[0] for seed in seeds}
for seed in sorted(seeds, key=lambda seed: len(histories[seed].events))[-4:]:
    (directory / f"program-{seed}.json").write_text(MessageToJson(histories[seed], indent=None) + "\n")

"""python -m tests.simulation --seeds 0-9999"""

import gc
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import click

from tests.simulation.api_fuzzer import ApiFuzzer
from tests.simulation.driver import Driver
from tests.simulation.run import simulate


def _timed(seed, **options):
    began = time.process_time()
    outcome = simulate(seed, **options)
    return outcome, time.process_time() - began


@click.command()
@click.option("--seeds", default="0-99", show_default=True, metavar="N or FIRST-LAST")
@click.option("--bad-input", is_flag=True, help="In place of faults, send a wrong request of every kind.")
@click.option("--jobs", default=1, show_default=True, help="Processes to use.")
@click.option("--trace", is_flag=True, help="Print every message, commit and fault.")
@click.option("--max-failures", default=10, show_default=True, help="Stop after this many.")
def main(seeds, bad_input, jobs, trace, max_failures):
    """Simulate a cluster under faults. The same seed, on the same code, does exactly the same."""
    first, _, last = seeds.partition("-")
    wanted = range(int(first), int(last or first) + 1)
    run = partial(_timed, show=print if trace else None, driver=ApiFuzzer if bad_input else Driver)
    gc.freeze()
    failed, counters, totals = [], Counter(), Counter()
    with ProcessPoolExecutor(jobs) as pool:
        for seed, (outcome, cpu_seconds) in zip(wanted, (pool.map if jobs > 1 else map)(run, wanted), strict=True):
            counters += outcome.counters
            totals.update(seeds=1, runs=outcome.runs, simulated=outcome.seconds, cpu=cpu_seconds)
            if outcome.violation:
                failed.append(seed)
                print(f"Seed {seed} failed at {outcome.seconds:.3f} s: {outcome.violation}", flush=True)
            if totals["seeds"] % 500 == 0:
                print(f"{totals['seeds']} seeds so far, {len(failed)} failed", flush=True)
            if len(failed) == max_failures:
                pool.shutdown(cancel_futures=True)
                break
    print("{seeds} seeds, {runs} runs, {simulated:.0f} simulated s, {cpu:.1f} CPU s".format_map(totals))
    print("Counters:", ", ".join(f"{count} {kind}" for kind, count in sorted(counters.items())))
    print("Failed:", ", ".join(map(str, failed)) or "none")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

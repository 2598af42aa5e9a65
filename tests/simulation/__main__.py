"""python -m tests.simulation --seeds 0-9999"""

import gc
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import click

from tests.simulation.run import simulate


def _timed(seed, show=None):
    began = time.process_time()
    outcome = simulate(seed, show)
    return outcome, time.process_time() - began


@click.command()
@click.option("--seeds", default="0-99", show_default=True, metavar="N or FIRST-LAST")
@click.option("--jobs", default=1, show_default=True, help="Processes to use.")
@click.option("--trace", is_flag=True, help="Print every message, commit and fault.")
@click.option("--most-failures", default=10, show_default=True, help="Stop after this many.")
def main(seeds, jobs, trace, most_failures):
    """Simulate a cluster under faults. The same seed, on the same code, does exactly the same."""
    first, _, last = seeds.partition("-")
    wanted = range(int(first), int(last or first) + 1)
    gc.freeze()
    failed, faults, totals = [], Counter(), Counter()
    with ProcessPoolExecutor(jobs) as pool:
        results = pool.map(_timed, wanted) if jobs > 1 else (_timed(seed, print if trace else None) for seed in wanted)
        for seed, (outcome, cpu_seconds) in zip(wanted, results, strict=False):
            faults += outcome.faults
            totals.update(seeds=1, runs=outcome.runs, simulated=outcome.seconds, cpu=cpu_seconds)
            if outcome.violation:
                failed.append(seed)
                print(f"Seed {seed} failed at {outcome.seconds:.3f} s: {outcome.violation}", flush=True)
            if totals["seeds"] % 500 == 0:
                print(f"{totals['seeds']} seeds so far, {len(failed)} failed", flush=True)
            if len(failed) == most_failures:
                pool.shutdown(cancel_futures=True)
                break
    print("{seeds} seeds, {runs} runs, {simulated:.0f} simulated s, {cpu:.1f} CPU s".format_map(totals))
    print("Faults:", ", ".join(f"{count} {kind}" for kind, count in faults.most_common()))
    print("Failed:", ", ".join(map(str, failed)) or "none")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

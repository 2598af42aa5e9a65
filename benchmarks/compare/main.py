"""Runs Perdure and its peers on the same work, one at a time, and prints the ratios."""

import argparse
import json
import os
import statistics
import subprocess
from pathlib import Path

from benchmarks.compare.load import CASES
from benchmarks.compare.setups import ROOT, SETUPS, ProcessGroup

# Each pair is ours and what it is measured against.
COMPARISONS = (
    ("perdure", "restate"),
    ("perdure", "dbos"),
    ("perdure-postgres", "restate"),
    ("perdure-postgres", "dbos"),
    ("perdure-temporal-sdk", "temporal"),
    ("perdure-roles", "restate"),
    ("perdure-definition", "perdure"),
)


def run(name, cases, seconds):
    with ProcessGroup() as group:
        driver = SETUPS[name](group)
        pids = {role: process.pid for role, process in group.by_role.items()}
        plan = json.dumps({"cases": cases, "seconds": seconds, "pids": pids})
        environment = {**os.environ, "BENCHMARK": plan}
        done = subprocess.run(driver, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    found = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    for result in found:
        cpu = ", ".join(f"{role} {used}" for role, used in result["cpu_us"].items())
        print(
            f"{name:21} {result['case']:10} {result['per_second']:7.0f}/s  p50 {result['p50_ms']:7.1f} ms  "
            f"p99 {result['p99_ms']:7.1f} ms  CPU µs each: {cpu}",
            flush=True,
        )
    return [{"engine": name, **result} for result in found]


def median(results, engine, case):
    figure = "p50_ms" if case == "latency" else "per_second"
    return statistics.median(each[figure] for each in results if (each["engine"], each["case"]) == (engine, case))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("engines", nargs="*", metavar="ENGINE", help=f"of {', '.join(SETUPS)}; all by default")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=10, help="for each case")
    parser.add_argument("--rounds", type=int, default=1, help="the ratios are of medians over the rounds")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    options = parser.parse_args()
    engines = options.engines or list(SETUPS)
    if unknown := set(engines) - set(SETUPS):
        parser.error(f"no engine is named {unknown.pop()}")

    results = [
        result
        for _ in range(options.rounds)
        for name in engines
        for result in run(name, options.cases, options.seconds)
    ]
    figures = {name: {case: median(results, name, case) for case in options.cases} for name in engines}
    print("\nThroughput ratios, and for latency the ratio of medians, where lower is better:")
    for ours, other in COMPARISONS:
        if ours in figures and other in figures:
            ratios = "  ".join(f"{case} {figures[ours][case] / figures[other][case]:.2f}x" for case in options.cases)
            print(f"{ours} / {other}: {ratios}")
    if options.plot:
        from benchmarks.compare.plot import plot

        plot(figures, options.plot)

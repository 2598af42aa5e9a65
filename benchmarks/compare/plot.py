"""Draws the results as one bar chart for each case."""

import matplotlib

matplotlib.use("agg")
from matplotlib import pyplot

TITLES = {
    "one-step": "One step, 128 in flight (workflows/s)",
    "ten-steps": "Ten steps, 64 in flight (workflows/s)",
    "latency": "One step alone (median ms; lower is better)",
}
LABELS = {
    "perdure": "Perdure",
    "perdure-postgres": "Perdure with PostgreSQL",
    "restate": "Restate",
    "dbos": "DBOS",
    "perdure-temporal-sdk": "Temporal's SDK on Perdure",
    "temporal": "Temporal's dev server, in memory",
}


def plot(figures, path):
    engines = [name for name in reversed(LABELS) if name in figures]
    cases = [case for case in TITLES if case in figures[engines[0]]]
    figure, rows = pyplot.subplots(1, len(cases), figsize=(4 * len(cases) + 1, 2.6), sharey=True, squeeze=False)
    for axes, case in zip(rows[0], cases, strict=True):
        colours = ["#1f6feb" if name.startswith("perdure") else "#9aa4b2" for name in engines]
        bars = axes.barh([LABELS[name] for name in engines], [figures[name][case] for name in engines], color=colours)
        axes.bar_label(bars, fmt="{:.1f}" if case == "latency" else "{:,.0f}", padding=3)
        axes.set_title(TITLES[case], fontsize=10, loc="left")
        axes.margins(x=0.18)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)

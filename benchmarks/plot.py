"""Draws the contention figures."""

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from .contention import READING, TASKS, THREADS


def draw(figures, path):
    by_name = {each["name"]: each for each in figures}
    page = Figure(figsize=(11, 3.4), layout="constrained")
    total, threads, tasks = page.subplots(1, 3)
    for colour, label in zip(("C0", "C1"), READING.values(), strict=True):
        ratios = [by_name[f"{count} threads / 1 thread, {label}"] for count in THREADS[1:]]
        low, middle, high = (
            [1] + [each[key] for each in ratios] for key in ("low", "value", "high")
        )
        total.plot(THREADS, middle, "o-", color=colour, label=label)
        total.fill_between(THREADS, low, high, color=colour, alpha=0.15)
        for axes, counts, what in ((threads, THREADS, "threads"), (tasks, TASKS, "asyncio tasks")):
            for style, which in (("o-", "p50"), ("s--", "p99"), ("^:", "worst")):
                waits = [by_name[f"{n} {what}, {label}: {which} wait"]["value"] for n in counts]
                axes.plot(
                    counts, waits, style, color=colour, label=None if colour == "C1" else which
                )
            axes.set(
                xscale="log", yscale="log", xticks=counts, xlabel=what, ylabel="admission (µs)"
            )
    total.set(
        xscale="log", xticks=THREADS, xlabel="threads", ylabel="time / one thread's", ylim=(0, 3)
    )
    for axes in page.axes:
        axes.minorticks_off()
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.legend(frameon=False)
    page.savefig(path, dpi=110)

"""What it costs to save each case's answers, and to show them on the report page."""

import gc
import logging
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from adk_runctx import Comparison
from adk_runctx._adk.evaluation.case_scope import CaseScope

from . import judged_task as task
from .harness import figure, interleaved, ratio
from .jobs import spend

ANSWER_LENGTH = 20_000
# Put on a class, this makes an attribute read as false whatever is assigned to it.
ALWAYS_FALSE = property(lambda _: False, lambda *_: None)


def saving():
    """Compare a job's time with and without collecting answers."""

    def seconds(saves):
        switch = {"unused": None} if saves else {"needs_answers": ALWAYS_FALSE}
        with TemporaryDirectory() as folder, mock.patch.multiple(CaseScope, create=True, **switch):
            return spend(task.job(folder=folder).run()).seconds

    times = interleaved(3, {saves: partial(seconds, saves) for saves in (True, False)})
    yield ratio("time with answers saved / without", *times.values(), at_most=1.05)


def memory():
    """Measure the memory held for each candidate. GEPA's result keeps each case's best answers."""

    def held_at_the_end(max_metric_calls):
        with TemporaryDirectory() as folder:
            job = task.job(folder=folder, max_metric_calls=max_metric_calls)
            tracemalloc.start()
            spent = spend(job.run(), latency=0, free_text=True, padding=ANSWER_LENGTH)
            task.World.reset()  # The simulated judge remembers every answer.
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        return held, len(spent.outcome.receipt.candidates)

    (little, few), (much, many) = held_at_the_end(100), held_at_the_end(330)
    share = (much - little) / ((many - few) * 30 * ANSWER_LENGTH)
    yield figure(
        f"memory for candidates {few} to {many} / their answers", "x", [share], at_most=0.75
    )


def large_page(size=3000):
    """Measure the time and the size of a page for a comparison with many long answers."""
    knows_all = task.seed(knowing=task.QUEUES)
    with TemporaryDirectory() as folder:
        sampler, page = task.sampler(size), Path(folder, "page.html")
        spend(
            Comparison(knows_all, task.seed(), sampler, folder=folder).run(),
            latency=0,
            padding=ANSWER_LENGTH,
        )
        command = [
            sys.executable,
            "-m",
            "adk_runctx",
            "report",
            folder,
            "--answers",
            "--html",
            page,
        ]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        yield figure("writing the page of 3,000 cases", "s", [time.perf_counter() - start])
        yield figure("its size", "MB", [page.stat().st_size / 1e6], at_most=3)


def measure():
    logging.getLogger("adk_runctx").setLevel(logging.ERROR)
    spend(task.job(max_metric_calls=1).run(), latency=0)  # pays for the imports
    for part in (saving, memory, large_page):
        yield from part()

import itertools
import signal
import threading
from collections import Counter
from contextlib import suppress
from functools import partial

import anyio
import pytest

from adk_runctx import ModelCallHandle, OptimizationStopped, RootBudget
from adk_runctx._budgets.root import root_of
from adk_runctx._runtime.context import run_of
from support import attached, both_backends, context, usage
from support.races import on_each_line, race

pytestmark = pytest.mark.anyio


def kinds(outcomes):
    return Counter(type(outcome).__name__ for outcome in outcomes)


@both_backends
def test_one_of_racing_attachments_wins(anyio_backend):
    run = context(max_model_calls=1)

    async def attach():
        run.attach()

    outcomes = race(*[partial(anyio.run, attach, backend=anyio_backend)] * 6)
    assert kinds(outcomes) == {"NoneType": 1, "ContextAlreadyAttachedError": 5}


async def test_racing_admissions_take_exactly_the_slots():
    run = attached(max_model_calls=5)
    outcomes = race(*[partial(run.begin_model_call, "s")] * 12)
    assert kinds(outcomes) == {ModelCallHandle.__name__: 5, "OptimizationBudgetExceeded": 7}
    assert [event.sequence for event in run.snapshot().events] == [1, 2, 3, 4, 5]


async def test_one_of_racing_settlements_counts():
    run = attached()
    handle = run.begin_model_call("s")
    outcomes = race(*[partial(run.end_model_call, handle, usage_metadata=usage(7))] * 6)
    assert kinds(outcomes) == {"NoneType": 1, "RunContextMisuseError": 5}
    assert run.snapshot().settled_calls == 1
    assert run.snapshot().verified_total_tokens == 7


async def test_a_snapshot_taken_in_a_race_is_consistent():
    run = attached()

    def spend():
        for _ in range(3):
            run.end_model_call(run.begin_model_call("s"), usage_metadata=usage(7))

    *_, snapshots = race(spend, spend, spend, lambda: [run.snapshot() for _ in range(8)])
    for snapshot in snapshots:
        settled = [event for event in snapshot.events if event.status]
        assert snapshot.verified_total_tokens == 7 * snapshot.settled_calls == 7 * len(settled)


async def test_completed_never_stands_beside_a_racing_cancel():
    for _ in range(10):
        run = attached()
        race(run.finalize_success, run.request_cancel)
        ending = run.snapshot().run_status, run.snapshot().cancel_requested
        assert ending in [("completed", False), ("cancelled", True)]


def test_racing_root_admissions_take_exactly_the_slots():
    root = root_of(RootBudget(max_model_calls=5))
    outcomes = race(*[partial(anyio.run, root.store.admit, [root.counter], "s")] * 12)
    assert kinds(outcomes)["Refused"] == 7


@both_backends
async def test_a_signal_handler_can_cancel_at_every_line_even_under_the_lock():
    endings = set()
    for line in itertools.count():
        run, lines, seen = context(max_model_calls=9), itertools.count(), []

        def handler(*_, run=run, seen=seen):
            run.request_cancel("signal")
            seen.append(run.snapshot())

        def interrupt(line=line, lines=lines):
            if next(lines) == line:
                signal.raise_signal(signal.SIGUSR1)

        previous = signal.signal(signal.SIGUSR1, handler)
        try:
            with suppress(OptimizationStopped), on_each_line(interrupt):
                run.attach()
                for _ in range(2):
                    run.end_model_call(run.begin_model_call("s"), usage_metadata=usage(7))
                run.finalize_success()
        finally:
            signal.signal(signal.SIGUSR1, previous)
        if not seen:
            break
        snapshot = run.snapshot()
        # Only the admission that the signal interrupted may still go through.
        assert snapshot.started_calls <= seen[0].started_calls + 1
        assert snapshot.verified_total_tokens == 7 * snapshot.started_calls
        endings.add((snapshot.run_status, snapshot.cancel_reason))
    assert endings == {("cancelled", "signal"), ("completed", None)}


@both_backends
async def test_ctrl_c_while_waiting_for_the_lock_is_raised_as_itself(monkeypatch):
    run, held, let_go = attached(), threading.Event(), threading.Event()
    handle = run.begin_model_call("s")

    def hold():
        with run_of(run)._lock:
            held.set()
            let_go.wait()

    monkeypatch.setattr(
        "adk_runctx._runtime.run.sleep", lambda _: signal.default_int_handler(2, None)
    )
    holder = threading.Thread(target=hold)
    holder.start()
    held.wait()
    try:
        for step in (partial(run.begin_model_call, "s"), partial(run.end_model_call, handle)):
            with pytest.raises(KeyboardInterrupt):
                step()
    finally:
        let_go.set()
    assert (await anyio.to_thread.run_sync(run.snapshot)).started_calls == 1

"""Random sequences of public calls, against small reference models."""

import enum
import pickle
import re
from collections import Counter
from contextlib import suppress

import anyio
import msgspec
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from adk_runctx import (
    OptimizationRunSnapshot,
    OptimizationStopped,
    RootBudget,
    RootBudgetExceeded,
    RunContextMisuseError,
)
from adk_runctx._calls.call import ModelCall
from support import attached, usage

MAX = 2**63 - 1
QUICK = settings(
    derandomize=True,
    deadline=None,
    max_examples=200,
    stateful_step_count=15,
    suppress_health_check=list(HealthCheck),
)

Colour = enum.Enum("Colour", {"RED": "red", "ODD": (1, 2)})
junk = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters(), max_size=70),
    st.binary(max_size=3),
    st.lists(st.integers(), max_size=1),
    st.sampled_from([*Colour, object(), ValueError("text"), int, MAX, MAX + 1]),
)
count = st.integers(0, 9) | junk
reports = st.builds(usage, *[st.integers(0, 9)] * 3) | st.builds(usage, count, count, count) | junk
limits = st.none() | st.integers(0, 4)


def counter(report, name):
    value = getattr(report, f"{name}_token_count", None)
    whole = type(value) in (int, float) and 0 <= value <= MAX and value == int(value)
    return int(value) if whole else 0


class Run(RuleBasedStateMachine):
    @initialize(calls=limits, tokens=st.none() | st.integers(0, 20), strict=st.booleans())
    def start(self, calls, tokens, strict):
        async def attach():
            return attached(
                max_model_calls=calls,
                max_provider_reported_tokens=tokens,
                require_verified_usage=strict,
            )

        self.run = anyio.run(attach)
        self.max_calls, self.max_tokens, self.strict = calls, tokens, strict
        self.handles, self.statuses, self.settled_by_us = [], [], set()
        self.tokens, self.all_verified = 0, True
        self.cancel = self.sealed = False
        self.ending = None

    def decide(self, proposed=None):
        over = self.max_tokens is not None and self.tokens > self.max_tokens
        cancel = "Cancelled" if self.cancel else None
        self.ending = self.ending or cancel or proposed or ("Budget" if over else None)
        return None if self.ending == "completed" else self.ending

    def expect(self, error, action):
        raised = None
        try:
            action()
        except (OptimizationStopped, RunContextMisuseError) as caught:
            raised = re.search("Budget|Cancelled|Provider|Failed|Misuse", type(caught).__name__)[0]
        assert raised == error

    @rule(model=junk)
    def begin(self, model):
        full = len(self.handles) == self.max_calls or self.max_tokens == 0
        error = "Misuse" if self.ending == "completed" else self.decide("Budget" if full else None)
        self.expect(error, lambda: self.handles.append(self.run.begin_model_call("s", model)))
        if error is None:
            self.statuses.append(None)

    def settle(self, index, status, total):
        if index in self.settled_by_us:
            return "Misuse"
        if self.sealed:
            return None if status == "cancelled" else self.ending
        self.settled_by_us.add(index)
        self.statuses[index] = status
        self.tokens += total
        self.all_verified &= bool(total) and status in ("completed", "provider_error")
        if status == "cancelled":
            if self.cancel:
                self.decide()
            return None
        lacking = "Budget" if self.strict and not total else None
        return self.decide({"provider_error": "Provider", "aborted": "Failed"}.get(status, lacking))

    @precondition(lambda self: self.handles)
    @rule(
        back=st.integers(0, 2),
        report=reports,
        noise=junk,
        code=st.one_of(st.none(), st.none(), junk),
        cancelled=st.sampled_from([False, False, False, True]),
    )
    def end(self, back, report, noise, code, cancelled):
        index = (-1 - back) % len(self.handles)
        status = (
            "cancelled" if cancelled else "completed" if code in (None, "") else "provider_error"
        )
        self.expect(
            self.settle(index, status, counter(report, "total")),
            lambda: self.run.end_model_call(
                self.handles[index],
                usage_metadata=report,
                returned_model_version=noise,
                finish_reason=noise,
                error_code=code,
                cancelled=cancelled,
            ),
        )

    @precondition(lambda self: self.handles)
    @rule(kind=junk)
    def abort(self, kind):
        error = self.settle(len(self.handles) - 1, "aborted", 0)
        self.expect(error, lambda: self.run.abort_model_call(self.handles[-1], error_type=kind))

    @rule()
    def look(self):
        self.expect(self.decide(), self.run.raise_if_stopped)

    @precondition(lambda self: self.handles or self.ending)
    @rule(way=st.sampled_from(["request", "success", "cancelled", "failed"]), text=junk)
    def stop(self, way, text):
        self.cancel |= way in ("request", "cancelled") and not self.sealed
        if way == "request":
            self.run.request_cancel(text)
            return
        error = self.decide("Failed" if way == "failed" or None in self.statuses else None)
        self.ending, self.sealed = self.ending or "completed", True
        self.all_verified &= None not in self.statuses
        self.statuses = [s or ("cancelled" if self.cancel else "aborted") for s in self.statuses]
        if way == "success":
            self.expect(error, self.run.finalize_success)
        elif way == "cancelled":
            self.run.finalize_cancelled(text)
        else:
            self.run.finalize_failed(error_type=text)

    @invariant()
    def the_snapshot_is_the_models(self):
        snapshot = self.run.snapshot()
        status = {"Budget": "budget_exceeded", "Cancelled": "cancelled"}
        status |= {"Provider": "failed", "Failed": "failed"}
        assert snapshot.run_status == status.get(self.ending, self.ending)
        assert [event.status for event in snapshot.events] == self.statuses
        assert snapshot.settled_calls == sum(map(bool, self.statuses))
        assert snapshot.verified_total_tokens == self.tokens
        assert snapshot.cancel_requested == self.cancel
        if self.max_tokens is not None:
            known = self.all_verified and None not in self.statuses
            within = "within_limit" if known else "indeterminate"
            exceeded = self.tokens > self.max_tokens
            assert snapshot.token_budget_status == ("exceeded" if exceeded else within)
        encoded = msgspec.json.encode(snapshot)
        assert msgspec.json.decode(encoded, type=OptimizationRunSnapshot) == snapshot
        assert pickle.loads(pickle.dumps(snapshot)) == snapshot


class Root(RuleBasedStateMachine):
    @initialize(calls=limits | st.just(9), tokens=st.none() | st.integers(0, 20))
    def start(self, calls, tokens):
        self.root = RootBudget(max_model_calls=calls, max_total_tokens=tokens)
        self.max_calls, self.max_tokens = calls, tokens
        self.open, self.counts = [], Counter()

    def total(self, column):
        return min(sum(n for (_, name), n in self.counts.items() if name == column), MAX)

    def exhausted(self):
        return self.total("started") == self.max_calls or (
            self.max_tokens is not None and self.total("tokens") >= self.max_tokens
        )

    def wait(self, awaitable):
        async def bound():
            with self.root.bind():
                return await awaitable

        return self.portal.call(bound)

    @rule(
        stage=st.sampled_from(["agent", "judge"]), report=reports, noise=junk, fails=st.booleans()
    )
    def begin(self, stage, report, noise, fails):
        async def send():
            yield type("Response", (), {"usage_metadata": report, "error_code": noise})
            if fails:
                raise ConnectionError

        stream, refused = ModelCall(stage, noise).stream(send, may_be_final=lambda _: False), False
        try:
            self.wait(anext(stream))
        except RootBudgetExceeded:
            refused = True
        assert refused == self.exhausted()
        if not refused:
            self.counts[stage, "started"] += 1
            self.open.append((stream, stage, report, fails))

    @precondition(lambda self: self.open)
    @rule(back=st.integers(0, 2), closes=st.booleans())
    def end(self, back, closes):
        stream, stage, report, fails = self.open.pop(back % len(self.open))
        with suppress(ConnectionError):
            self.wait(stream.aclose() if closes else anext(stream, None))
        total = counter(report, "total")
        self.counts[stage, "settled"] += 1
        self.counts[stage, "tokens"] += total or counter(report, "prompt") + counter(
            report, "candidates"
        )
        self.counts[stage, "unverified"] += not total or closes or fails

    @invariant()
    def the_usage_is_the_models(self):
        columns = ("started", "settled", "tokens", "unverified")
        *totals, exhausted, stages, _ = msgspec.structs.astuple(self.wait(self.root.usage()))
        assert totals == [self.total(name) for name in columns]
        assert exhausted == self.exhausted()
        assert [msgspec.structs.astuple(stage) for stage in stages] == [
            (stage, *(min(self.counts[stage, name], MAX) for name in columns))
            for stage in ("agent", "judge")
            if self.counts[stage, "started"]
        ]

    def teardown(self):
        for stream, *_ in getattr(self, "open", ()):
            self.wait(stream.aclose())


def test_a_run_context_follows_its_model():
    run_state_machine_as_test(Run, settings=QUICK)


def test_a_root_follows_its_model(anyio_backend):
    with anyio.from_thread.start_blocking_portal(anyio_backend) as Root.portal:
        run_state_machine_as_test(Root, settings=settings(QUICK, max_examples=60))

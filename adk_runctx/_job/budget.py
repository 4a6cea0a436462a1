"""A job's own root budget, and the record of its calls.

The journal is the only record of what a job has spent. A new run adds the journal up in a `History`
and starts its budget from those counts, so the limits hold over all runs, including killed ones.
A call's line is therefore written before its request is sent. If the write fails, the call is
refused and the run fails.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar, NamedTuple

from msgspec import structs

from .._budgets.look_ahead import LookAhead
from .._budgets.root import Root, bound_chain, budget_of, memory_store_under
from .._budgets.terms import RootTerms, Tally
from .._core import endings
from .._core.endings import Ending
from .._core.errors import RootBudgetExceeded, RootStoreError, SafeToQuoteError, refusal_in
from .._core.observer_events import CallSettled, CallStarted, Observer, TokensHeld
from .._core.values import RootUsage, RunStatus
from .._folder.history import History
from .._folder.journal import CallSettledLine, CallStartedLine, JournalLine, TokensHeldLine
from .._record.receipt import Cost, RootLimits
from .._runtime.run import Run

_IS_JOB_REFUSAL = "_is_job_refusal"


def is_an_own_limit(stop: Ending) -> bool:
    """Whether the job's or the optimizer's limit ended a run, and not a budget above them."""
    refusal = refusal_in(stop.cause) if stop.cause else None
    is_own = refusal is None or bool(vars(refusal).get(_IS_JOB_REFUSAL))
    return stop.status is RunStatus.BUDGET_EXCEEDED and is_own


class _Limit(NamedTuple):
    """How far the job's own count of calls or tokens can go, and whose limit says so."""

    most: int
    ancestor: RootTerms | None = None


class _JobTerms(RootTerms, frozen=True):
    """A job's limits, under the names that its refusals use."""

    held_back: Cost = Cost()
    """How far the limits are lowered for now, to leave enough for the test."""
    ancestors: tuple[RootTerms | None, ...] = (None, None)
    """For calls and for tokens, the ancestor whose limit is the nearest, if one's is."""

    CALL_LIMIT: ClassVar[str] = "max_total_calls"

    def refusal(
        self, usage: RootUsage, tokens: int, in_flight: int, advice: str, *, is_ancestor: bool
    ) -> RootBudgetExceeded:
        error = super().refusal(usage, tokens, in_flight, advice, is_ancestor=is_ancestor)
        name, limit, held = "max_total_tokens", self.max_tokens, self.held_back.tokens
        if error.exceeded_limit == "max_model_calls":
            name, limit, held = self.CALL_LIMIT, self.max_calls, self.held_back.calls
        if held and limit is not None:
            unit = name.removeprefix("max_total_")
            message = f"the search stopped to leave {held:,} {unit} for the test"
            if ancestor := self.ancestors[unit == "tokens"]:
                message += f", which is all that {ancestor} has left"
                error.root_name = ancestor.name
            else:
                message += f"; {name} is {limit + held:,}"
            if self.is_hard and unit == "tokens":
                message += f". Its next call must reserve {tokens:,} tokens. {advice}"
            error.args = (message,)
        vars(error)[_IS_JOB_REFUSAL] = not is_ancestor
        return error

    def __str__(self) -> str:
        return "the job's budget"


class JobIsOver(SafeToQuoteError):
    """Refuses the call of a task that outlived its job, since no receipt could show it."""


class JobBudget:
    """One run's root budget, which journals each call. `write` appends a line, or raises."""

    def __init__(
        self,
        run: Run,
        limits: RootLimits,
        history: History,
        write: Callable[[JournalLine], object],
        observers: tuple[Observer, ...],
    ) -> None:
        self._run = run
        self._limits = limits
        self._history = history
        self._write = write
        self._lock = threading.Lock()
        self._is_closed = False
        self.unwritten: list[JournalLine] = []
        """Settlements that could not be written. The run tries again when it ends."""

        self._ancestors = bound_chain()
        self._of_ancestors: tuple[list[_Limit], list[_Limit]] = [], []
        parent = next(iter(self._ancestors), None)
        store = memory_store_under(parent)
        self._counter = counter = store.open(_JobTerms(None, *structs.astuple(limits)))
        counter.reserved = history.reserved_tokens if limits.hard else history.estimated_tokens
        for row in history.spend.rows():
            counts = row.started_calls, row.settled_calls, row.charged_tokens, row.unverified_calls
            counter.carry_over(row.stage, Tally(*counts))
        look_ahead = LookAhead(counter) if limits.max_total_tokens and not limits.hard else None
        root = Root(
            store, counter, parent, observers, self._journal, counter.started + 1, look_ahead
        )
        self.root = budget_of(root)
        self._check_tokens()

    async def read_ancestors(self) -> None:
        """Learn what the budgets above the job's have left. Other jobs may spend it meanwhile."""
        calls, tokens, own = [], [], self._counter
        for counter in (each.counter for each in self._ancestors):
            with suppress(RootStoreError):  # The next call will find that out too.
                usage, terms = await counter.usage(), counter.terms
                if terms.max_calls is not None:
                    left = terms.max_calls - usage.started_calls
                    calls.append(_Limit(own.started + left, terms))
                if terms.max_tokens is not None:
                    left = terms.max_tokens - usage.charged_tokens - usage.reserved_tokens
                    tokens.append(_Limit(own.charged + own.reserved + left, terms))
        self._of_ancestors = calls, tokens

    def _nearest_limits(self) -> list[_Limit | None]:
        """Return the one on calls, and the one on tokens."""
        own = self._limits.max_total_calls, self._limits.max_total_tokens
        return [
            min(
                others if most is None else [_Limit(most), *others],
                key=lambda x: x.most,
                default=None,
            )
            for most, others in zip(own, self._of_ancestors, strict=True)
        ]

    @property
    def limits_in_sight(self) -> RootLimits:
        """The job's limits, lowered to what its ancestors had left when they were last read."""
        calls, tokens = (None if each is None else each.most for each in self._nearest_limits())
        return structs.replace(self._limits, max_total_calls=calls, max_total_tokens=tokens)

    def hold_back(self, cost: Cost) -> None:
        """Stop `cost` short of the limits in sight, in place of whatever was held back before."""
        own = self._limits.max_total_calls, self._limits.max_total_tokens
        nearest = self._nearest_limits()
        calls, tokens = (
            limit.most - held if limit and held else most
            for limit, held, most in zip(nearest, structs.astuple(cost), own, strict=True)
        )
        ancestors = tuple(each.ancestor if each else None for each in nearest)
        self._counter.terms = _JobTerms(None, calls, tokens, self._limits.hard, cost, ancestors)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True

    def _journal(self, event: CallStarted | TokensHeld | CallSettled, estimate: int) -> None:
        """Journal one event of the budget. A failure to do so ends the run."""
        line: CallStartedLine | TokensHeldLine
        try:
            if isinstance(event, CallSettled):
                return self._record_settlement(CallSettledLine.of(event, estimate))
            if isinstance(event, CallStarted):
                line = CallStartedLine(
                    call=event.call,
                    reserved_tokens=event.reserved_tokens,
                    estimated_tokens=estimate,
                )
            else:
                line = TokensHeldLine(**structs.asdict(event))
            return self._record_before_a_request(line)
        except SafeToQuoteError as error:
            self._run.record_error(error)
            if not isinstance(event, CallSettled):  # A settled call's answer is already paid for.
                raise

    def _record_before_a_request(self, line: CallStartedLine | TokensHeldLine) -> None:
        with self._lock:
            if self._is_closed:
                raise JobIsOver("the job is over, so its budget admits no more calls")
            self._write(line)
            self._history.add(line)

    def _record_settlement(self, line: CallSettledLine) -> None:
        self._check_tokens()
        with self._lock:
            if not self._is_closed:
                self._history.add(line)
                self.unwritten.append(line)  # It stays there if the write raises.
                self._write(line)
                self.unwritten.pop()

    def _check_tokens(self) -> None:
        """Keep the run from completing if its last calls took it over its token limit."""
        limit, charged = self._limits.max_total_tokens, self._counter.charged
        if limit is not None and charged > limit:
            self._run.forbid_success(endings.job_out_of_tokens(limit, charged))

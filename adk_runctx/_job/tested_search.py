"""A search that is followed by a test: a comparison of its seed and its winner on unseen cases.

The search and the test are phases of the caller's run. Each has an inner run context, because an
optimizer seals the context that it is given, and a search that a limit stopped must not keep the
test from running. The caller's cancel and timeout reach both.

The saved work lists each winner whose test has started. An unfinished test is finished before the
search goes on, and a new winner gets a new test in which both sides run again.
"""

from collections.abc import Awaitable

from google.adk.workflow import BaseNode
from msgspec import Struct, convert, structs, to_builtins

from .._adk.evaluation.copies import CaseIndex
from .._adk.prompts import prompts_of
from .._cases.seen_cases import seen_among
from .._core import endings
from .._core.candidates import Prompts, digest
from .._core.endings import Ending
from .._core.errors import OptimizationStopped
from .._core.values import RunStatus
from .._record.spend import Cost, cost_of
from .._runtime.context import OptimizationRunContext, phase_of, run_of
from .._runtime.run import Run
from .budget import is_an_own_limit
from .pairs import Pairs, comparison_record
from .search import Search
from .search_work import SearchWork
from .session import Session, seal_after

_TESTS_KEY = "tests"


class _SavedTest(Struct, frozen=True):
    """What the saved work holds of one winner's test."""

    winner: Prompts
    cases: int
    """How many of the test cases it uses."""
    is_complete: bool = False


async def search_and_test(
    search: Search, session: Session, work: SearchWork, context: OptimizationRunContext
) -> None:
    """Run `search`, which has an inner context, and test its winner. `context` is the caller's."""
    (run := session.run).attach()
    tests = _Tests(search, session, work, context)
    for prompts in tests.unfinished():
        stop = await tests.run(search.agent_with(prompts))
        # A spent limit refuses the search too, after a free replay that restores its result.
        if stop is not None and not is_an_own_limit(stop):
            _end_as(stop, run)
    try:  # After a stop the optimizer still starts, and gives its partial result.
        search_stop = await _ending_of(search.run(), run_of(search.context))
    finally:
        session.budget.hold_back(Cost())
    if not run.is_stopping and (search_stop is None or is_an_own_limit(search_stop)):
        winner = search.decide_winner()
        if work.record.best is not work.record.seed:
            _end_as(await tests.run(winner), run)
    _end_as(search_stop, run)
    status, returns = run.seal().status, run.budgets.on_budget_exceeded == "return_partial"
    if not (returns and status is RunStatus.BUDGET_EXCEEDED):
        run.raise_if_stopped()


class _Tests:
    """The tests of one job's winners, of which the saved work keeps a list."""

    def __init__(
        self, search: Search, session: Session, work: SearchWork, context: OptimizationRunContext
    ) -> None:
        assert work.test is not None
        self._budget = search.costs.test
        self._session = session
        self._seed, self._sampler = work.agents[0], work.test
        self._context = context
        self._saved = convert(session.storage.saved.get(_TESTS_KEY) or [], list[_SavedTest])

    def unfinished(self) -> list[Prompts]:
        return [each.winner for each in self._saved if not each.is_complete]

    async def run(self, winner: BaseNode) -> Ending | None:
        """Run, resume or replay this winner's test. Return its ending, unless it completed."""
        session, tests, prompts = self._session, self._saved, prompts_of(winner)
        number = next((n for n, each in enumerate(tests) if each.winner == prompts), len(tests))
        if number == len(tests):
            await session.budget.read_ancestors()
            usage, limits = await session.budget.root.usage(), session.budget.limits_in_sight
            if not (size := self._budget.affordable_cases(session.record, usage, limits)):
                return endings.no_budget_for_a_test()
            tests.append(_SavedTest(prompts, size))
            await session.storage.saved.put(_TESTS_KEY, to_builtins(tests))
        context = phase_of(self._context, keeps_the_ledger=False)
        pairs = self._pairs_for(winner, tests[number].cases, context)
        spent_before = cost_of(session.storage.history.spend.rows())
        stop = await _ending_of(pairs.run(), run_of(context))
        if (spent := cost_of(session.storage.history.spend.rows())) != spent_before:
            session.record.spans_of_tests.append((spent_before, spent))
        if stop is None and not tests[number].is_complete:
            tests[number] = structs.replace(tests[number], is_complete=True)
            await session.storage.saved.put(_TESTS_KEY, to_builtins(tests))
        return stop

    def _pairs_for(self, winner: BaseNode, size: int, context: OptimizationRunContext) -> Pairs:
        """Build the comparison on `size` cases, and put its record in the job's."""
        of_the_job, index = self._session.record, CaseIndex.of(self._sampler, "validation")
        by_lot = sorted(of_the_job.test_ids, key=lambda each: digest(["test", index.exact[each]]))
        chosen, agents = set(by_lot[:size]), (self._seed, winner)
        record = comparison_record(agents, self._sampler, [i for i in index.exact if i in chosen])
        # A test that its folder keeps may hold near-copies of the search's cases.
        seen = seen_among(self._sampler, index, set(of_the_job.case_digests))
        seen.update(record.seen_cases)
        record.seen_cases = [each for each in record.validation_ids if each in seen]
        record.key_prefix = f"test {prompts_of(winner).exact_digest} "
        record.winners_tested = len(self._saved)
        is_the_same = of_the_job.test and of_the_job.test.key_prefix == record.key_prefix
        of_the_job.test = record = record.continuing(of_the_job.test if is_the_same else None)
        return Pairs(self._session, agents, self._sampler, record, context)


def _end_as(stop: Ending | None, run: Run) -> None:
    """Let a phase's ending end the caller's run, unless that has an ending already."""
    if stop is not None and stop.cancel_reason:
        run.request_cancel(stop.cancel_reason)
    run.propose_ending(stop)


async def _ending_of(phase: Awaitable[None], run: Run) -> Ending | None:
    """Await one phase. Return how its run ended, or `None` if it completed."""
    try:
        await phase
    except BaseException as error:
        seal_after(error, run)
        if not isinstance(error, OptimizationStopped):
            raise
    if not run.is_attached:  # A custom optimizer may have ignored its context.
        run.attach()
    ending = run.seal()
    return None if ending.status is RunStatus.COMPLETED else ending

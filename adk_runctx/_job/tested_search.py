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

from .._adk.evaluation.case_scope import CaseResult
from .._adk.evaluation.copies import CaseIndex
from .._adk.prompts import prompts_of
from .._cases.origin import Samplers
from .._cases.seen_cases import seen_among, unseen_ids
from .._core import endings
from .._core.candidates import Prompts, digest
from .._core.endings import Ending
from .._core.errors import BadInput, OptimizationStopped
from .._core.values import RunStatus
from .._folder.best_files import Files
from .._folder.history import History
from .._folder.setup import Setup
from .._record.receipt import Cost
from .._record.record import JobRecord
from .._runtime.context import OptimizationRunContext, phase_of, run_of
from .._runtime.run import Run
from .batches.case_runner import Case
from .budget import is_job_refusal
from .budget_for_test import TestBudget
from .comparison import ComparisonRun
from .phase import JobRun
from .results import JobResult
from .search import SearchPlan, SearchRun
from .session import seal_after
from .settings import Settings

_TESTS_KEY = "tests"


class _SavedTest(Struct, frozen=True):
    """What the saved work holds of one winner's test."""

    winner: Prompts
    cases: int
    """How many of the test cases it uses."""
    is_complete: bool = False


class TestedSearchRun(SearchRun):
    """Runs the search, and then tests its winner on the validation cases of the test's sampler."""

    def __init__(
        self,
        search: SearchPlan,
        settings: Settings,
        context: OptimizationRunContext,
        setup: Setup,
        samplers: Samplers,
    ) -> None:
        assert samplers.test is not None
        if not (ids := setup.test_ids or unseen_ids(samplers.test, samplers.sampler)):
            raise BadInput(
                "the test has no case that is not also a training or validation case, or a "
                "near-copy of one: give it other cases. The cases of a custom sampler are told "
                "apart by their ids"
            )
        setup, phase = (
            structs.replace(setup, test_ids=ids),
            phase_of(context, keeps_the_ledger=True),
        )
        super().__init__(search, settings, phase, setup, samplers)
        self._outer_context, self._outer = context, run_of(context)
        self._test_sampler = samplers.test
        inputs, wanted = CaseIndex.of(samplers.test, "validation").exact, set(ids)
        self._test_inputs = {each: key for each, key in inputs.items() if each in wanted}
        self._left_out = len(inputs) - len(ids)
        self._budget = TestBudget(
            settings.limits, len(self._test_inputs), self.identity.seed.candidate
        )
        self._test_in_progress: tuple[ComparisonRun, JobRun] | None = None

    def new_record(self, history: History) -> JobRecord:
        record = super().new_record(history)
        record.test_ids = list(self._test_inputs)
        record.test_cases_left_out = self._left_out
        return record

    async def execute(self, job: JobRun) -> None:
        self._outer.attach()
        job.session.observers += (self._budget.observe,)
        tests = convert(job.storage.saved.get(_TESTS_KEY) or [], list[_SavedTest])
        for unfinished in [each for each in tests if not each.is_complete]:
            stop = await self._test(job, self.agent_with(unfinished.winner), tests)
            # A spent limit refuses the search too, after a free replay that restores its result.
            if stop is not None and not _is_an_own_limit(stop):
                self._end_as(stop)
        job.activate()  # After a stop the optimizer still starts, and gives its partial result.
        search_stop = await _ending_of(super().execute(job), job.run)
        job.session.budget.hold_back(Cost())
        if not self._outer.is_stopping and (search_stop is None or _is_an_own_limit(search_stop)):
            winner = self.decide_winner(job)
            if job.record.best is not job.record.seed:
                self._end_as(await self._test(job, winner, tests))
        self._end_as(search_stop)
        status = self._outer.seal().status
        returns = self._outer.budgets.on_budget_exceeded == "return_partial"
        if not (returns and status is RunStatus.BUDGET_EXCEEDED):
            self._outer.raise_if_stopped()

    def case_ended(self, job: JobRun, case: Case, result: CaseResult) -> None:
        self._budget.record_case(case, result)
        super().case_ended(job, case, result)
        job.session.budget.hold_back(self._budget.reserve(job.record))

    async def finish(self, job: JobRun, why: str) -> tuple[JobResult, Files]:
        job.session.budget.hold_back(Cost())
        if self._test_in_progress is not None:
            comparison, test_job = self._test_in_progress
            comparison.record_finished_pairs(test_job)
        return await super().finish(job, why)

    def test_cost(self, job: JobRun) -> Cost:
        return self._budget.reserve(job.record)

    def _end_as(self, stop: Ending | None) -> None:
        """Let a phase's ending end the caller's run, unless that has an ending already."""
        if stop is not None and stop.cancel_reason:
            self._outer.request_cancel(stop.cancel_reason)
        self._outer.propose_ending(stop)

    async def _test(self, job: JobRun, winner: BaseNode, tests: list[_SavedTest]) -> Ending | None:
        """Run, resume or replay this winner's test, and keep the saved list of `tests` current."""
        prompts, saved = prompts_of(winner), job.storage.saved
        number = next((n for n, each in enumerate(tests) if each.winner == prompts), len(tests))
        if number == len(tests):
            usage = await job.session.budget.root.usage()
            if not (size := self._budget.affordable_cases(job.record, usage)):
                return endings.no_budget_for_a_test()
            tests.append(_SavedTest(prompts, size))
            await saved.put(_TESTS_KEY, to_builtins(tests))
        comparison, test_job = self._set_up_test(job, winner, tests[number].cases, len(tests))
        self._test_in_progress = comparison, test_job
        async with test_job.running():
            stop = await _ending_of(comparison.execute(test_job), test_job.run)
        comparison.record_finished_pairs(test_job)
        if stop is None and not tests[number].is_complete:
            tests[number] = structs.replace(tests[number], is_complete=True)
            await saved.put(_TESTS_KEY, to_builtins(tests))
        return stop

    def _set_up_test(
        self, job: JobRun, winner: BaseNode, size: int, winners_tested: int
    ) -> tuple[ComparisonRun, JobRun]:
        """Build the comparison on `size` cases, and put its record in the job's."""
        inputs, prompts = self._test_inputs, prompts_of(winner)
        chosen = set(sorted(inputs, key=lambda each: digest(["test", inputs[each]]))[:size])
        comparison = ComparisonRun(
            (self.agents[0], winner),
            self._test_sampler,
            phase_of(self._outer_context, keeps_the_ledger=False),
            ids=[each for each in inputs if each in chosen],
        )
        record = comparison.new_record(job.storage.history)
        # A test that its folder keeps may hold near-copies of the search's cases.
        index = CaseIndex.of(self._test_sampler, "validation")
        seen = seen_among(self._test_sampler, index, set(job.record.case_digests))
        record.seen_cases = [each for each in record.validation_ids if each in seen]
        record.key_prefix, record.winners_tested = f"test {prompts.exact_digest} ", winners_tested
        if (earlier := job.record.test) and earlier.key_prefix == record.key_prefix:
            for evaluation in earlier.evaluations:
                record.add(evaluation)
        job.record.test = record
        return comparison, JobRun(job.session, comparison, self._test_sampler, record)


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


def _is_an_own_limit(stop: Ending) -> bool:
    """Whether the job's or the optimizer's limit ended a phase, and not a shared budget."""
    if stop.status is not RunStatus.BUDGET_EXCEEDED:
        return False
    return stop.cause is None or is_job_refusal(stop.cause)

"""Saves judge calls: it stops a vote once the majority is certain, and reuses saved verdicts.

ADK's judge builds a request, takes `num_samples` samples of it, and
aggregates them. We call that a *vote*, and its result a *verdict*. We set `num_samples` to 1, and
replace the method that takes a sample with one that holds a whole vote. That method takes real
samples in rounds, each of only as many as are sure to be needed. It samples and aggregates with
ADK's own methods. When ADK then aggregates the one result, the result stays as it is.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import anyio
from google.adk.models.llm_request import LlmRequest
from msgspec import Struct, convert, structs

from ..._budgets.root import bound_keys
from ..._core.candidates import digest
from ..._runtime.batch import Batch, CallCounter
from ..._runtime.sampler_calls import internal_wait, listening, sampler_call
from ..._runtime.saved import SavedWork
from ..metering.requests import private_copy
from ..seams.evaluation import default_retry_options
from ..seams.judges import MajorityJudge, majority_judge
from .borrowing import options_as_written
from .case_scope import CaseScope, current_case
from .fingerprint import criterion_settings, settings_of

_SAMPLES_IN_A_SEARCH = 5
_IS_OURS = "_adk_runctx_samples_may_vary"
_VERDICT_FIELDS = {"score", "eval_status", "rubric_scores"}


class _Rule(NamedTuple):
    """A vote ends when the majority of `samples` is certain.

    With a `head_start` for yes (1), no (-1) or neither (0), it also ends at a lead of two.
    """

    samples: int
    head_start: int | None = None

    def rests_on_head_start(self, samples_taken: int) -> bool:
        return bool(self.head_start) and samples_taken == 1

    def next_round_size(self, samples: list[Any], rubric_ids: list[str]) -> int:
        count = _next_round_size(samples, rubric_ids, self.samples - len(samples))
        if self.head_start is None:
            return count
        return min(count, 2 - abs(self.head_start + _lead_of_yes(each.score for each in samples)))


def leave_samples_to_the_search(evaluator: object) -> None:
    """Let a search vary the samples of this judge, for which the user has set no number."""
    vars(evaluator)[_IS_OURS] = True


class _Verdict(Struct, frozen=True):
    """The result of a vote, and what the vote cost. The field names are stored keys."""

    fields: dict[str, Any]
    calls: int
    tokens: int
    models: tuple[str | None, ...] = ()

    def is_whole(self, rubric_ids: list[str]) -> bool:
        """Whether the turn and each rubric have a score."""
        rubrics = self.fields.get("rubric_scores") or ()
        scored = {each["rubric_id"] for each in rubrics if each["score"] is not None}
        return self.fields["score"] is not None and scored.issuperset(rubric_ids)


class Votes:
    """Holds all the votes of one job, on one event loop, and counts the judge calls saved."""

    def __init__(self, saved: SavedWork) -> None:
        self.saved_by_stopping_early = 0  # A search's long votes count against it.
        self.saved_by_reuse = 0
        self._saved = saved
        self._in_progress: dict[str, anyio.Event] = {}

    def attach_to(self, evaluator: Any, metric: Any) -> None:
        """Make a newly built evaluator hold its votes here, if it decides by majority."""
        if (judge := majority_judge(evaluator)) is None:
            return
        settings, is_ours = criterion_settings(metric.criterion), _IS_OURS in vars(evaluator)
        limit = _parallelism_set_by_user(metric) or judge.num_samples
        slots = anyio.Semaphore(limit)  # shared by all the turns of the case

        async def vote(request: LlmRequest, *turn: Any) -> Any:
            case, rubric_ids = current_case(), judge.rubric_ids(*turn)
            head_start = case.head_start if case and is_ours else None
            most = judge.num_samples if head_start is None else _SAMPLES_IN_A_SEARCH
            rule = _Rule(most, head_start)
            plain = _without_adk_retries(request)
            hold_vote = partial(self._hold_vote, judge, rule, plain, turn, slots)
            if case is None or not case.may_reuse_verdicts or judge.num_samples == 1:
                return await hold_vote()
            contents = [settings_of(content) for content in request.contents]
            key = f"verdict:{digest([metric.metric_name, settings, contents, rubric_ids])}"
            verdict = await self._reuse_or_hold(
                key, hold_vote, rule, case, judge.num_samples, rubric_ids
            )
            return judge.restore_verdict(verdict.fields, *turn)

        judge.replace_sampling(vote)

    async def _reuse_or_hold(
        self,
        key: str,
        hold_vote: Callable[[], Awaitable[Any]],
        rule: _Rule,
        case: CaseScope,
        num_samples: int,
        rubric_ids: list[str],
    ) -> _Verdict:
        """Return the saved verdict, or hold the vote. Wait first if another case is holding it."""
        while vote_ended := self._in_progress.get(key):
            with internal_wait():
                await vote_ended.wait()
        verdict: _Verdict | None = convert(self._saved.get(key), _Verdict | None)
        if verdict is not None and verdict.is_whole(rubric_ids):
            self.saved_by_reuse += num_samples
            case.record_reused_verdict(verdict.calls, verdict.tokens, verdict.models)
            return verdict
        self._in_progress[key] = anyio.Event()
        try:
            # The batch raises a budget's refusal even if the judge swallowed it.
            with sampler_call(Batch(bound_keys())), listening(CallCounter()) as cost:
                result = await hold_vote()
            fields = result.model_dump(mode="json", include=_VERDICT_FIELDS)
            verdict = _Verdict(fields, cost.calls, cost.tokens, tuple(cost.answered_by))
            # A failed or cut-off call may raise nothing, and look like an unreadable sample.
            is_sound = not cost.saw_a_failure and not rule.rests_on_head_start(cost.calls)
            if verdict.is_whole(rubric_ids) and is_sound:
                try:
                    await self._saved.put(key, structs.asdict(verdict))
                except Exception as error:
                    case.discard(error)  # ADK would take it for a judge that gave no verdict.
                    raise
            return verdict
        finally:
            self._in_progress.pop(key).set()

    async def _hold_vote(
        self,
        judge: MajorityJudge,
        rule: _Rule,
        request: LlmRequest,
        turn: tuple[Any, ...],
        slots: anyio.Semaphore,
    ) -> Any:
        """Take samples until the majority is certain, and return ADK's aggregate of them."""
        samples: list[Any] = []
        errors: list[Exception] = []

        async def take_sample() -> None:
            async with slots:
                try:
                    if not errors:
                        samples.append(await judge.sample(request, *turn))
                except Exception as error:  # The other samples are paid for, so let them finish.
                    errors.append(error)

        rubric_ids = judge.rubric_ids(*turn)
        with listening(CallCounter()) as cost:
            while count := rule.next_round_size(samples, rubric_ids):
                async with anyio.create_task_group() as tasks:
                    for _ in range(count):
                        tasks.start_soon(take_sample)
                if errors:
                    raise errors[0]
        if rule.rests_on_head_start(len(samples)) and (case := current_case()):
            # The test's budget is sized from these cases, and its votes have no head start.
            case.record_reused_verdict(cost.calls, cost.tokens, ())
        self.saved_by_stopping_early += judge.num_samples - len(samples)
        return judge.aggregate(samples)


def _next_round_size(samples: list[Any], rubric_ids: list[str], remaining: int) -> int:
    """Return how many more samples are sure to be needed. Each rubric needs its own majority."""
    if not rubric_ids:
        return _fewest_samples_to_decide((sample.score for sample in samples), remaining)
    scores: dict[str, list[float | None]] = {rubric_id: [] for rubric_id in rubric_ids}
    for sample in samples:
        for rubric in sample.rubric_scores or ():
            scores.setdefault(rubric.rubric_id, []).append(rubric.score)
    return max(_fewest_samples_to_decide(each, remaining) for each in scores.values())


def _fewest_samples_to_decide(scores: Iterable[float | None], remaining: int) -> int:
    """Return the fewest further samples that could settle one majority, or 0 if it is settled.

    ADK's judges count yes against no. A tie is a no, and an unreadable sample does not count.
    """
    lead = _lead_of_yes(scores)
    for_yes = (remaining - lead) // 2 + 1  # so that yes wins even if all the rest say no
    for_no = (remaining + lead + 1) // 2  # so that no at least ties even if all the rest say yes
    return max(min(for_yes, for_no, remaining), 0)


def _lead_of_yes(scores: Iterable[float | None]) -> int:
    return sum((score == 1) - (score == 0) for score in scores)


def _parallelism_set_by_user(metric: Any) -> int | None:
    """Return the criterion's `parallelism_limit`, if the user set one.

    It is read from the criterion, since a built judge cannot tell ADK's default 1 from a user's 1.
    """
    options = options_as_written(metric.metric_name, metric.criterion)
    limit: int | None = options.get("parallelism_limit")
    return limit and int(limit)


def _without_adk_retries(request: LlmRequest) -> LlmRequest:
    """Remove ADK's default retry options, with which the judge would retry on top of the job."""
    options = request.config.http_options
    if options is None or options.retry_options != default_retry_options():
        return request
    config = private_copy(request.config)
    config.http_options.retry_options = None
    return request.model_copy(update={"config": config})

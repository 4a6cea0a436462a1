"""Asks a judge only until its majority is certain, and holds each distinct vote once.

Theory of operation. ADK's judge builds a request, takes `num_samples` samples of it, and
aggregates them. We set that number to 1 and put a whole vote in the place of the one sample.
The vote takes real samples with ADK's own method, in waves of those that are sure to be needed,
and aggregates them with ADK's own method. Aggregating that one result again leaves it as it is.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
from google.adk.models.llm_request import LlmRequest
from msgspec import Struct, convert, structs

from ..._core.candidates import digest
from ..._runtime.sampler_calls import internal_wait, sampler_call
from ..._runtime.saved import SavedWork
from ..metering.requests import private_copy
from ..seams.evaluation import default_retry_options
from ..seams.judges import MajorityJudge, majority_judge
from .case_scope import CaseScope, CountingBatch, current_case
from .fingerprint import criterion_settings, settings_of
from .majority import samples_surely_needed

_VERDICT_FIELDS = {"score", "eval_status", "rubric_scores"}


class _Verdict(Struct, frozen=True):
    fields: dict[str, Any]
    calls: int
    tokens: int
    models: tuple[str | None, ...] = ()


class Votes:
    """All the votes of one job. They are held on one event loop."""

    def __init__(self, saved: SavedWork) -> None:
        self.saved_by_stopping_early = 0
        self.saved_by_reuse = 0
        self._saved = saved
        self._in_progress: dict[str, anyio.Event] = {}

    def take_over(self, evaluator: Any, metric: Any) -> None:
        """Have a newly built evaluator vote our way, if it decides by majority."""
        if (judge := majority_judge(evaluator)) is None:
            return
        settings = criterion_settings(metric.criterion)
        limit = _parallelism_set_by_user(metric.criterion) or judge.num_samples
        at_once = anyio.Semaphore(limit)  # for all the turns of the case together

        async def vote(request: LlmRequest, *turn: Any) -> Any:
            case, questions = current_case(), judge.questions(*turn)
            hold = partial(self._take_vote, judge, _without_adks_retries(request), turn, at_once)
            if case is None or not case.may_reuse_verdicts or judge.num_samples == 1:
                return await hold()
            asked = [settings_of(content) for content in request.contents]
            key = f"verdict:{digest([metric.metric_name, settings, asked, questions])}"
            verdict = await self._once(key, hold, case, judge.num_samples)
            return judge.rebuild(verdict.fields, *turn)

        judge.sample_with(vote)

    async def _once(
        self, key: str, hold: Callable[[], Awaitable[Any]], case: CaseScope, num_samples: int
    ) -> _Verdict:
        """Return this vote's verdict. Hold the vote only if no other case has or is doing so."""
        while under_way := self._in_progress.get(key):
            with internal_wait():
                await under_way.wait()
        if (found := self._saved.get(key)) is not None:
            verdict = convert(found, _Verdict)
            self.saved_by_reuse += num_samples
            case.reused_calls += verdict.calls
            case.reused_tokens += verdict.tokens
            case.reused_models.update(verdict.models)
            return verdict
        self._in_progress[key] = anyio.Event()
        try:
            with sampler_call(CountingBatch()) as cost:
                result = await hold()
            fields = result.model_dump(mode="json", include=_VERDICT_FIELDS)
            verdict = _Verdict(fields, cost.calls, cost.tokens, tuple(cost.answered_by))
            # These raise nothing, and would pass for a sample that cannot be read.
            is_spoiled = cost.failed_call or cost.was_cut_off_by_us
            if result.score is not None and not is_spoiled:
                await self._save(key, verdict, case)
            return verdict
        finally:
            self._in_progress.pop(key).set()

    async def _save(self, key: str, verdict: _Verdict, case: CaseScope) -> None:
        try:
            await self._saved.put(key, structs.asdict(verdict))
        except Exception as error:
            case.discard(error)  # ADK would take it for a judge that gave no verdict.
            raise

    async def _take_vote(
        self,
        judge: MajorityJudge,
        request: LlmRequest,
        turn: tuple[Any, ...],
        at_once: anyio.Semaphore,
    ) -> Any:
        samples: list[Any] = []
        errors: list[Exception] = []

        async def take_sample() -> None:
            async with at_once:
                try:
                    if not errors:
                        samples.append(await judge.sample(request, *turn))
                except Exception as error:  # The others are paid for, so they may finish.
                    errors.append(error)

        questions = judge.questions(*turn)
        while wave := _next_wave(samples, questions, judge.num_samples - len(samples)):
            async with anyio.create_task_group() as tasks:
                for _ in range(wave):
                    tasks.start_soon(take_sample)
            if errors:
                raise errors[0]
        self.saved_by_stopping_early += judge.num_samples - len(samples)
        return judge.aggregate(samples)


def _next_wave(samples: list[Any], rubric_ids: list[str], left: int) -> int:
    """A judge with rubrics holds a vote on each of them, in the same samples."""
    if not rubric_ids:
        return samples_surely_needed((sample.score for sample in samples), left)
    scores: dict[str, list[float | None]] = {rubric_id: [] for rubric_id in rubric_ids}
    for sample in samples:
        for rubric in sample.rubric_scores or ():
            scores.setdefault(rubric.rubric_id, []).append(rubric.score)
    return max(samples_surely_needed(each, left) for each in scores.values())


def _parallelism_set_by_user(criterion: Any) -> int | None:
    """ADK's default is 1, and once its judge is built that cannot be told from a user's 1."""
    given = criterion.model_dump(exclude_unset=True, warnings=False)
    options = given.get("judge_model_options") or given.get("judgeModelOptions") or {}
    limit: int | None = options.get("parallelism_limit") or options.get("parallelismLimit")
    return limit and int(limit)


def _without_adks_retries(request: LlmRequest) -> LlmRequest:
    """The judge retries timeouts by these options itself, outside the call that we retry."""
    options = request.config.http_options
    if options is None or options.retry_options != default_retry_options():
        return request
    config = private_copy(request.config)
    config.http_options.retry_options = None
    return request.model_copy(update={"config": config})

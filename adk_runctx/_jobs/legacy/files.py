"""Reads the folders of earlier releases."""

import dataclasses
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from ..._core.answers import MAX_ITEMS, Answers, Metric, ToolCall, Turn, truncate
from ..._core.candidates import OUTAGE, Prompts, Purpose
from ..receipt import Cost, Receipt, ScoreBasis
from ..record import Evaluation, JobRecord, Title, score_of_an_error
from ..storage import formats
from ..text_files import read_text


class Scored(Struct, frozen=True, kw_only=True):
    """One candidate's scores in `Overview`."""

    texts: Prompts
    score: float
    cases: dict[str, float] = {}
    errors: dict[str, str] = {}
    lacking_a_verdict: int = 0


class Milestone(Struct, frozen=True):
    """A candidate's score, and what the job had spent by then."""

    score: float
    calls: int
    tokens: int


class Overview(Struct, kw_only=True):
    """All that the first `scores.json` held. These fields are still written, for users' scripts."""

    format_version: int = formats.FORMAT_VERSION
    score_basis: ScoreBasis
    validation_ids: list[str]
    seed: Scored | None = None
    best: Scored | None = None
    final_validation: Scored | None = None
    """Simple's one validation, of its winner."""
    milestones: list[Milestone] = []


def legacy_evaluations(file: Overview, seed: Prompts) -> list[Evaluation]:
    """Make one evaluation of each milestone. Only the seed's and the best's have cases."""
    is_simple = file.score_basis == "training_batch"
    first, later = (Purpose.TRAINING, Purpose.TRIAL) if is_simple else (Purpose.VALIDATION,) * 2
    evaluations = [
        Evaluation(purpose=later if n else first, spent=Cost(m.calls, m.tokens), older_mean=m.score)
        for n, m in enumerate(file.milestones)
    ]
    best = None if file.best == file.seed else file.best
    known = (file.seed, first), (best, later), (file.final_validation, Purpose.VALIDATION)
    for scored, purpose in known:
        if scored is None:
            continue
        detailed = _evaluation_of(scored, purpose, file, seed)
        for position, each in enumerate(evaluations):
            if (each.prompts, each.purpose, each.older_mean) == (None, purpose, scored.score):
                evaluations[position] = structs.replace(detailed, spent=each.spent)
                break
        else:
            evaluations.append(detailed)
    return evaluations


def _evaluation_of(scored: Scored, purpose: Purpose, file: Overview, seed: Prompts) -> Evaluation:
    seed_scores = file.seed.cases.values() if file.seed else ()
    lowest = score_of_an_error([*seed_scores, *scored.cases.values()])
    return Evaluation(
        prompts=scored.texts.on_top_of(seed),
        purpose=purpose,
        scores=scored.cases | dict.fromkeys(scored.errors, lowest),
        errors=scored.errors,
        lacking_a_verdict=list(scored.cases)[: scored.lacking_a_verdict],  # Only a count was kept.
        example_set="train" if file.score_basis == "training" else "validation",
        older_mean=scored.score,
    )


def upgraded_record(record: JobRecord, stored: Mapping[str, object]) -> JobRecord:
    """A record with no `looks` does not say why a case errored, so any error may be an outage."""
    if "looks" in stored:
        return record
    evaluations = [
        structs.replace(e, failed_calls=dict.fromkeys([*e.errors, *e.tool_errors], (OUTAGE,)))
        for e in record.evaluations
    ]
    return dataclasses.replace(record, evaluations=evaluations, has_loser_in_files=True)


def upgraded_case(value: dict[str, Any]) -> dict[str, Any]:
    """A saved case may lack its tool calls, and the time limit that it ran into."""
    may_be_an_outage = value.get("had_a_tool_error") or value.get("error")
    return {
        "failed_tool_calls": [OUTAGE] * bool(may_be_an_outage),
        "time_limit": sys.float_info.max,
    } | value


def title_from(receipt: Receipt) -> Title:
    """Make a title for a folder that stored none."""
    started_at = min((event.start_time for event in receipt.run.events), default=None)
    return Title(None, receipt.optimizer, started_at)


def best_prompt_in(folder: Path) -> str | None:
    """Return the prompt of a folder that has no record to take it from."""
    path = folder / formats.BEST_PROMPT
    return read_text(path) if path.exists() else None


_STATUSES: dict[str, Any] = {"PASSED": "passed", "FAILED": "failed"}


def answers_in_sampler_data(data: Any) -> Answers | None:
    """Recover a case's answers from the data that GEPA asked for, in a folder that saved none."""
    try:
        (of_the_case,) = data.values()
        turns = of_the_case["invocations"][:MAX_ITEMS]
        results = [each for turn in turns for each in turn["eval_metric_results"]]
        metrics = [
            Metric(name=each["metric_name"], status=_STATUSES[status], score=each["score"])
            for each in results
            if (status := each["eval_status"]) in _STATUSES
        ]
        return Answers(turns=list(map(_turn_in, turns)), metrics=metrics)
    except (AttributeError, KeyError, TypeError, ValueError):  # The data is a custom sampler's.
        return None


def _turn_in(data: dict[str, Any]) -> Turn:
    def tool_calls(invocation: dict[str, Any]) -> list[ToolCall]:
        calls = invocation.get("tool_calls", [])[:MAX_ITEMS]
        return [ToolCall(name=c["name"], arguments=truncate(str(c["args"]))) for c in calls]

    actual, expected = data["actual_invocation"], data.get("expected_invocation", {})
    return Turn(
        input=truncate(actual["user_prompt"]),
        expected_answer=truncate(expected.get("agent_response", "")) or None,
        expected_tool_calls=tool_calls(expected),
        answer=truncate(actual["agent_response"]),
        tool_calls=tool_calls(actual),
    )

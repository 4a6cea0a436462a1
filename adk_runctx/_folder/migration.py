"""Turns what earlier releases stored into today's data.

Only `_jobs`, for pickles, also knows of old formats. A field that was merely added has a default,
and needs no code here.
"""

import dataclasses
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import structs

from .._core.answers import MAX_CHARACTERS, MAX_ITEMS, Answers, Metric, ToolCall, Turn, truncate
from .._core.candidates import OUTAGE, Prompts, Purpose, digest
from .._core.errors import BadInput
from .._core.matching import is_equal
from .._record.receipt import Cost, Receipt
from .._record.record import Evaluation, JobRecord, Title, score_of_an_error
from .._runtime.text_files import read_text
from . import formats
from .best_files import content_digest, files_holding
from .formats import read_receipt
from .overview import Overview, Scored
from .setup import Setup

# The first release made these digests in a way that nothing can repeat today.
_FIRST_PARTS = (
    *("the agent's models", "the agent's tools", "the agent's settings"),
    *("the sub-agents", "the app's plugins"),
)
WITH_EVENT_IDS = " (with their events' ids)"
"""The suffix of a stored digest of cases that covers those too."""


def upgraded_digests(stored: dict[str, str]) -> dict[str, str]:
    """Return a job's stored digests, with those that its release implied."""
    if stored and formats.RECIPE not in stored:
        kept = {name: each for name, each in stored.items() if name not in _FIRST_PARTS}
        stored = {name + WITH_EVENT_IDS * name.endswith(" cases"): kept[name] for name in kept}
        stored["the targets"] = digest(None)
    return stored and {"the rewrite rules": digest(None)} | stored


def upgraded_setup(folder: Path, record: JobRecord | None, file_of_cases: Any) -> Setup:
    """A folder with no setup split its cases by their exact inputs, and borrowed no model."""
    split = limits = None
    with suppress(BadInput):  # Then the folder was made from another file, and is refused.
        split = file_of_cases and file_of_cases.split_by(file_of_cases.index.exact, (30, 30, 40))
    with suppress(BadInput):  # A killed run leaves no receipt.
        limits = read_receipt(folder).root_limits
    files = files_holding(record.best_prompts, record) if record else {}
    return Setup(
        split=split,
        test_ids=(record and record.test_ids) or (split and split.test) or None,
        borrows_models=False,
        limits=limits,
        written={name: [content_digest(each)] for name, each in files.items() if each},
    )


def upgraded_proposal(value: dict[str, Any]) -> dict[str, Any]:
    """A proposal may be saved without the decision on it, which a replay has to reach again.

    So it lists the checks that its release made, and gets no other. The first releases checked the
    braces of every text, even those of a skill.
    """
    if "pending_checks" in value:
        return value
    placeholders = ["placeholders"] if value.get("has_placeholders", True) else []
    checks = ["form", *placeholders, "users_rules"]
    return {"text": value["text"], "was_cut_off": value["was_cut_off"], "pending_checks": checks}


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
    """A record keeps the rule by which it chose its winner, since that is what it tested.

    One with no `looks` does not say why a case errored, so any error may be an outage.
    """
    if "prefers_shorter" not in stored:
        record = dataclasses.replace(record, prefers_shorter=False)
    if "looks" in stored:
        return record
    evaluations = [
        structs.replace(e, failed_calls=dict.fromkeys([*e.errors, *e.tool_errors], (OUTAGE,)))
        for e in record.evaluations
    ]
    lacks_facts = "rejected_proposals" not in stored
    return dataclasses.replace(
        record, evaluations=evaluations, has_loser_in_files=True, lacks_facts=lacks_facts
    )


def upgraded_case(value: dict[str, Any]) -> dict[str, Any]:
    """A saved case may lack its tool calls, and the time limit that it ran into."""
    may_be_an_outage = value.get("had_a_tool_error") or value.get("error")
    return {
        "failed_tool_calls": [OUTAGE] * bool(may_be_an_outage),
        "time_limit": sys.float_info.max,
    } | value


def rescored_case(value: dict[str, Any], answers: Answers) -> tuple[dict[str, Any], Answers] | None:
    """Return a saved case under today's `exact_match`, if that changes it and the answers show how.

    Its release compared texts, and took the mean of the turns.
    """
    pairs = [(t.answer or "", t.expected_answer) for t in answers.turns if t.expected_answer]
    is_cut = any(len(text) > MAX_CHARACTERS for pair in pairs for text in pair)
    score = float(all(is_equal(answer, wanted) for answer, wanted in pairs if wanted.strip()))
    metrics = [
        structs.replace(m, score=score, status="passed" if score >= m.threshold else "failed")
        if m.name == "exact_match" and m.score is not None and m.threshold is not None
        else m
        for m in answers.metrics
    ]
    failed = ", ".join(each.name for each in metrics if each.status == "failed")
    is_known = failed or all(each.status == "passed" for each in metrics)
    if metrics == answers.metrics or not is_known or is_cut or answers.left_out or value["error"]:
        return None
    changes = {"score": float(not failed), "failure": failed and f"failed {failed}"}
    return value | changes, structs.replace(answers, metrics=metrics)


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

"""The plan that `--dry-run` prints, and that a run prints as it starts."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator
from typing import NamedTuple

from google.adk.workflow import BaseNode
from msgspec import structs

from .._adk.evaluation.copies import CaseIndex
from .._adk.evaluation.turns import right_answers, text_of
from .._adk.metering.samplers import AnySampler, ids_in, local_eval_cases
from .._adk.optimizers.examples import NO_EXAMPLES, Examples, choose_examples
from .._adk.targets import Targets
from .._adk.tree import llm_agents_in
from .._cases.loading import Project, plan_of
from .._cases.seen_cases import seen_by
from .._core.rewrite_rules import RewriteRules, has_a_block
from .._record.gain import is_usually_clear
from .._record.max_loss import cases_needed
from .._runtime.terminal import counted, one_line, table
from .options import Options

_SHARE_THAT_GETS_WORSE = 0.05  # about the least that a real agent's noise brings
_SETS = "train", "validation"
_FEWEST_EXAMPLES_TO_SUGGEST, _EXAMPLES_TO_SUGGEST = 3, 15
_FEWEST_FOR_A_VERDICT = 6  # all of which must go from the lowest score to the highest


class SearchPlan(NamedTuple):
    """What a plan needs to know of a search."""

    targets: Targets
    rules: RewriteRules
    test_ids: list[str] | None
    """The cases that the folder keeps for its test."""


class RunPlan(NamedTuple):
    """What a run is about to do. Describing it takes time, so that is left to `lines`."""

    project: Project
    root: BaseNode
    targets: Collection[str]
    other_rows: dict[str, str]
    note_on_limits: str
    options: Options
    search: SearchPlan | None = None

    def lines(self) -> list[str]:
        return _lines_of(self)


def _lines_of(run: RunPlan) -> list[str]:
    search, hints, sampler = run.search, [], run.project.sampler
    plan = plan_of(run.project, search.test_ids if search else None)
    cases, examples = f"{plan.validation:,}", NO_EXAMPLES
    if search:
        examples = _examples(search, sampler)
        quoted = examples if search.rules.examples else NO_EXAMPLES
        train, validation = (len(quoted.without(ids_in(sampler, each))) for each in _SETS)
        cases = f"{train:,} training, {validation:,} validation, {plan.test:,} test"
    rows = {
        "Cases": cases,
        "Near-copies": f"{plan.near_copies:,}, each counted as one with the case that it repeats"
        * bool(plan.near_copies),
        "Left out": ", ".join(f"{count:,} {why}" for why, count in plan.left_out.items()),
        "Columns": ", ".join(f"{role}={name}" for role, name in plan.columns.items()),
        "Ignored": ", ".join(plan.ignored_columns),
        "Metrics": ", ".join(
            name if least is None else f"{name}={least:g}" for name, least in plan.metrics.items()
        ),
        "Config": str(plan.metrics_file or ""),
        "Judge": ", ".join(plan.judge_models),
        "Agents": ", ".join(_agents(run.root, run.targets)),
        **run.other_rows,
    }
    if run.options.dry_run:  # A real run's log is no place for a case.
        rows |= _first_case(sampler)
    if search:
        if search.rules.examples:
            size = f"{len(examples.block):,} characters"
            rows["Examples"] = f"{len(examples.ids):,}, taken out of the training cases, in {size}"
        elif len(examples.ids) >= _FEWEST_EXAMPLES_TO_SUGGEST:
            hints.append(
                f"--examples {len(examples.ids)} would quote cases in the prompt, which can gain "
                "more than a search."
            )
    shown = [(label, one_line(text)) for label, text in rows.items() if text]
    lines = [line.rstrip() for line in table(shown, "<<")]
    distinct = plan.distinct_test if search else plan.distinct_validation
    lines += plan.notes
    if run.options.command != "eval":
        lines.append(_what_can_be_shown(distinct, "distinct " * bool(plan.near_copies)))
    max_loss = run.options.max_loss
    counting = run.project.test_sampler if search else sampler
    if max_loss is not None and counting is not None:
        index = CaseIndex.of(counting, "validation")
        unseen = index.exact.keys() - seen_by(run.root, counting, index)
        distinct = min(distinct, len(unseen) - len(index.duplicates(unseen)))
    return [*lines, *_on_max_loss(max_loss, distinct), *hints, *filter(None, [run.note_on_limits])]


def _first_case(sampler: AnySampler) -> dict[str, str]:
    """Show how one case was read."""
    for case in local_eval_cases(sampler, "train", ids_in(sampler, "train")[:1]):
        for turn in (case.conversation or [])[:1]:
            expected = one_line(" or ".join(right_answers(turn)), 200)
            return {"A case": one_line(text_of(turn.user_content), 200), "It expects": expected}
    return {}


def _examples(search: SearchPlan, sampler: AnySampler) -> Examples:
    """Return those that the job will quote or, if it was asked for none, those that it could."""
    if len(search.targets.names) > 1 or has_a_block(search.targets.texts[0]):
        return NO_EXAMPLES
    rules = structs.replace(search.rules, examples=search.rules.examples or _EXAMPLES_TO_SUGGEST)
    train, validation = (CaseIndex.of(sampler, each) for each in _SETS)
    return choose_examples(sampler, train, validation, search.targets.texts[0], rules)


def _on_max_loss(points: float | None, cases: int) -> Iterator[str]:
    if points is not None and cases < ((needed := cases_needed(points)) or math.inf):
        remedy = f"that takes at least {needed:,}" if needed else "it needs a gain"
        subject = f"--max-loss {points:g} cannot pass on {counted(cases, 'unseen case')}"
        yield f"{subject}, even with identical answers: {remedy}."


def _agents(root: BaseNode, targets: Collection[str]) -> Iterator[str]:
    for name, agent in {each.name: each for each in llm_agents_in(root)}.items():
        model = getattr(agent.model, "model", agent.model)
        details = ", ".join(filter(None, [str(model), "target" if name in targets else ""]))
        yield f"{name} ({details})" if details else name


def _what_can_be_shown(cases: int, kind: str) -> str:
    if not cases:
        return "There is no test, so the best prompt will be untested."
    subject = f"{cases:,} {kind}case{'s' * (cases > 1)}"
    if cases < _FEWEST_FOR_A_VERDICT:
        return (
            f"{subject} can show which ones change, but cannot prove a gain: "
            f"that takes at least {_FEWEST_FOR_A_VERDICT}."
        )
    points = bisect_left(range(101), True, key=lambda points: _is_clear(points, cases))
    if points > 100:
        return f"{subject} can prove a gain only if nearly all of them improve."
    return f"{subject} can show a gain of about {points} points or more."


def _is_clear(points: int, cases: int) -> bool:
    """Whether 4 comparisons in 5 would call a gain of these percentage points better."""
    lost = round(_SHARE_THAT_GETS_WORSE * cases)
    won = min(lost + cases * points // 100, cases - lost)
    pairs = [(0, 1)] * won + [(1, 0)] * lost + [(1, 1)] * (cases - won - lost)
    return won > lost and is_usually_clear(pairs)

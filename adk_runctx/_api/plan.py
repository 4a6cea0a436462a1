"""The plan that `--dry-run` prints, and that a run prints as it starts."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from typing import NamedTuple

from google.adk.workflow import BaseNode

from .._adk.tree import llm_agents_in
from .._cases.loading import Project, plan_of
from .._record.gain import gain_of
from .._runtime.terminal import one_line, table

_SHARE_THAT_GETS_WORSE = 0.05  # about the least that a real agent's noise brings
_FEWEST_FOR_A_VERDICT = 6  # all of which must go from the lowest score to the highest


class RunPlan(NamedTuple):
    """What a run is about to do. Describing it takes time, so that is left to `lines`."""

    project: Project
    root: BaseNode
    targets: Collection[str]
    other_rows: dict[str, str]
    note_on_limits: str
    is_a_search: bool = False
    test_ids: list[str] | None = None
    """The cases that the folder keeps for its test."""

    def lines(self) -> list[str]:
        return _lines_of(self)


def _lines_of(run: RunPlan) -> list[str]:
    plan, is_a_search = plan_of(run.project, run.test_ids), run.is_a_search
    cases = f"{plan.validation:,}"
    if is_a_search:
        cases = f"{plan.train:,} training, {plan.validation:,} validation, {plan.test:,} test"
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
    shown = [(label, one_line(text)) for label, text in rows.items() if text]
    lines = [line.rstrip() for line in table(shown, "<<")]
    distinct = plan.distinct_test if is_a_search else plan.distinct_validation
    return [*lines, *plan.notes, _what_can_be_shown(distinct, "distinct " * bool(plan.near_copies))]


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
    gain = gain_of([(0, 1)] * won + [(1, 0)] * lost + [(1, 1)] * (cases - won - lost))
    # The interval reaches 1.96 standard errors, and 4 results in 5 lie within 0.84 below.
    return gain is not None and gain.low > (gain.difference - gain.low) * 0.84 / 1.96

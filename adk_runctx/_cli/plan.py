"""The plan that `--dry-run` prints, and that a run with `--cases` prints as it starts."""

from collections.abc import Collection, Iterator

from google.adk.workflow import BaseNode

from .._adk.tree import llm_agents_in
from .._jobs.gain import gain_of
from .._jobs.terminal import one_line, table
from .._project.loading import Project, plan_of

_SHARE_THAT_GETS_WORSE = 0.05  # about the least that a real agent's noise brings


def plan_lines(
    project: Project,
    root: BaseNode,
    *,
    targets: Collection[str],
    is_a_search: bool,
    other_rows: dict[str, str],
) -> list[str]:
    plan = plan_of(project)
    cases = f"{plan.validation:,}"
    if is_a_search:
        cases = f"{plan.train:,} training, {plan.validation:,} validation, {plan.test:,} test"
    rows = {
        "Cases": cases,
        "Left out": ", ".join(f"{count:,} {why}" for why, count in plan.left_out.items()),
        "Columns": ", ".join(f"{role}={name}" for role, name in plan.columns.items()),
        "Metrics": ", ".join(f"{name}={least:g}" for name, least in plan.metrics.items()),
        "Config": str(plan.metrics_file or ""),
        "Judge": ", ".join(plan.judge_models),
        "Agents": ", ".join(_agents(root, targets)),
        **other_rows,
    }
    shown = [(label, one_line(text)) for label, text in rows.items() if text]
    lines = [line.rstrip() for line in table(shown, "<<")]
    return [*lines, *plan.notes, _what_can_be_shown(plan.test if is_a_search else plan.validation)]


def _agents(root: BaseNode, targets: Collection[str]) -> Iterator[str]:
    for name, agent in {each.name: each for each in llm_agents_in(root)}.items():
        model = getattr(agent.model, "model", agent.model)
        details = ", ".join(filter(None, [str(model), "target" if name in targets else ""]))
        yield f"{name} ({details})" if details else name


def _what_can_be_shown(cases: int) -> str:
    if not cases:
        return "There is no test, so the best prompt will be untested."
    subject = f"{cases:,} case{'s' * (cases > 1)}"
    if (points := _smallest_clear_gain(cases)) is None:
        return f"{subject} can show which ones change, but cannot prove a gain."
    return f"{subject} can show a gain of about {points} points or more."


def _smallest_clear_gain(cases: int) -> int | None:
    """Return the gain, in percentage points, that 4 comparisons in 5 would call better."""
    lost = round(_SHARE_THAT_GETS_WORSE * cases)
    for points in range(1, 101):
        won = min(lost + cases * points // 100, cases - lost)
        gain = gain_of([(0, 1)] * won + [(1, 0)] * lost + [(1, 1)] * (cases - won - lost))
        # The interval reaches 1.96 standard errors, and 4 results in 5 lie within 0.84 below.
        if gain and gain.low > (gain.difference - gain.low) * 0.84 / 1.96:
            return points
    return None

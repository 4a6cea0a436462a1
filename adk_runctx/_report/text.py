"""Lays a job's `Summary` out as text."""

from collections.abc import Iterator

from .._record.findings import Findings
from .._runtime.terminal import one_line, score_text, table
from .case_groups import NOTABLE, ListedCase
from .summary import Summary, some_ids

_MAX_LISTED = 20


def overview(summary: Summary) -> list[list[str]]:
    """Return the paragraphs that each result starts with: the verdict, the facts and the notes."""
    facts, notes = facts_and_notes(summary)
    mistakes = [f"  {line}" for line in mistake_lines(summary)]
    return [
        list(summary.result.headline),
        facts,
        [f"Note: {note}" for note in notes],
        mistakes and [summary.heading_of_mistakes, *mistakes],
    ]


def facts_and_notes(summary: Summary) -> tuple[list[str], list[str]]:
    facts = summary.compared | summary.outlook | summary.ending
    rows = table([(label, one_line(text)) for label, text in facts.items()], "<<")
    lines = [f"  {line}" for line in (summary.changes, *rows) if line]
    return lines, list(map(one_line, summary.shown_notes))


def mistake_lines(summary: Summary) -> list[str]:
    return (
        table([(f"{n:,}", one_line(what)) for what, n in summary.mistakes.items()], "><")
        if summary.mistakes
        else []
    )


def case_lines(summary: Summary) -> list[str]:
    """List the cases that a reviewer should look at, the worse ones first."""
    groups = [(label, cases) for label, cases in summary.case_groups.items() if label in NOTABLE]
    return [line for label, cases in groups for line in _group(label, cases)]


def as_text(paragraphs: list[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def report_text(summary: Summary) -> str:
    totals, found = summary.totals, summary.findings
    spend = [
        (
            one_line(row.stage),
            "?" if row.model is None else one_line(row.model),
            f"{row.started_calls:,}",
            f"{row.charged_tokens:,}",
        )
        for row in (*totals.spend, totals.total)
    ]
    cases = case_lines(summary)
    return as_text(
        [
            *overview(summary),
            ["Test cases" if summary.result.basis == "test" else "Cases", *cases] if cases else [],
            [] if found is None or totals.is_a_comparison else _candidates(found),
            table([("stage", "model", "calls", "tokens"), *spend], "<<>>"),
            summary.spend_lines,
            summary.gate_lines,
        ]
    )


def _group(label: str, cases: list[ListedCase]) -> Iterator[str]:
    """List one group of cases. Those with the same reason share a line."""
    by_reason: dict[str, list[ListedCase]] = {}
    for case in cases:
        shows_scores = label == "worse" or " of " in case.outcomes[1]
        shows_scores &= case.outcomes != ("passed", "failed") or not case.why
        outcomes = case.outcomes[1:] if case.baseline is None else case.outcomes
        reason = "; ".join(filter(None, [" -> ".join(outcomes) * shows_scores, case.why]))
        by_reason.setdefault(reason and f" ({one_line(reason)})", []).append(case)
    lines = [f"{some_ids(same, _MAX_LISTED)}{reason}" for reason, same in by_reason.items()]
    if len(lines) == 1:
        yield f"  {len(cases):,} {label}: {lines[0]}"
        return
    yield f"  {len(cases):,} {label}:"
    yield from (f"    {line}" for line in lines[:_MAX_LISTED])
    if more := sum(map(len, list(by_reason.values())[_MAX_LISTED:])):
        yield f"    and {more:,} more"


def _candidates(found: Findings) -> list[str]:
    """Tabulate the candidates. For a long search, only the seed and the top scores are shown."""
    if len(candidates := found.candidates) < 2:
        return []
    top = sorted(candidates, key=lambda each: (each.number > 0, -each.score))[:_MAX_LISTED]
    rows = [
        (
            str(each.number or "0 (seed)"),
            "" if each.parent is None else str(each.parent),
            score_text(each.score),
            "?" if each.tokens is None else f"{each.tokens:,}",
        )
        for each in sorted(top, key=lambda each: each.number)
    ]
    more = len(candidates) - len(top)
    basis = found.score_basis.removesuffix("_batch")
    heading = ("candidate", "rewrite of", f"{basis} score", "tokens by then")
    rest = [f"and {more:,} that scored no higher"] if more else []
    return table([heading, *rows], "<>>>") + rest

"""The report as HTML, with no script and nothing to fetch. Importing this needs the `cli` extra."""

import itertools
import json
import time
import unicodedata
from collections import Counter
from collections.abc import Iterator

import jinja2
import msgspec

from .._core.answers import MAX_CHARACTERS
from .._folder.read_only import FindAnswers
from .._record.record import JobRecord
from .._record.spend import cost_of
from .._runtime.terminal import counted, escape_controls, score_text
from .case_groups import NOTABLE, ListedCase
from .case_view import Side, error_line, metric_line, sides_of
from .chart import Chart
from .diffs import unchanged_in
from .summary import Summary, model_names

# So that a page of thousands of cases opens at once.
_CASES_LISTED_IN_A_GROUP = 300
_CHARACTERS_OF_ANSWERS = 1_500_000


def _direction_of(text: str) -> str:
    """Return the direction of most letters. A browser would go by the first letter alone."""
    letters = Counter(map(unicodedata.bidirectional, text[:1000]))
    return "rtl" if letters["R"] + letters["AL"] > letters["L"] else "ltr"


def _date_of(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(max(seconds, 0), 2**36)))


def _shared_reason(cases: list[ListedCase]) -> str | None:
    """Return the commonest reason, if every case has a reason and several have that one."""
    reasons = Counter(case.why for case in cases)
    ((reason, count),) = reasons.most_common(1)
    return reason if count > 1 and all(reasons) else None


def _as_text(value: object) -> object:
    """Escape what HTML escaping leaves: marks that reorder a line, and lone surrogates."""
    return escape_controls(value) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__ or "", "templates"),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(score=score_text, metric_line=metric_line, error_line=error_line)
_TEMPLATES.filters.update(count="{:,}".format, direction=_direction_of, date=_date_of)
_TEMPLATES.filters.update(counted=counted, shared_reason=_shared_reason)


def whole_page(summary: Summary, find: FindAnswers | None = None) -> str:
    """Return a complete HTML file. With `find`, its cases open to show their answers."""
    return _render("page.html", summary, find)


def notebook_fragment(summary: Summary, find: FindAnswers) -> str:
    """Return the report alone. Its style affects nothing else, and takes the notebook's colours."""
    return _render("report.html", summary, find)


def _render(template: str, summary: Summary, find: FindAnswers | None) -> str:
    totals, record = summary.totals, summary.record
    has_a_chart = record and not record.is_a_comparison and record.milestones
    groups = summary.case_groups
    listed = {label: cases[:_CASES_LISTED_IN_A_GROUP] for label, cases in groups.items()}
    # The groups take turns, so that a long one cannot use up the room for answers.
    turns = itertools.zip_longest(*(cases for label, cases in listed.items() if label in NOTABLE))
    ids = [case.id for turn in turns for case in turn if case]
    ids += [case.id for label in listed if label not in NOTABLE for case in listed[label]]
    lead = record and (record.current_test or record)
    answers, left_out = _answers_that_fit(lead, ids, find) if lead and find else ({}, 0)
    return _TEMPLATES.get_template(template).render(
        summary=summary,
        totals=totals,
        found=summary.findings,
        result=summary.result,
        has_asked_for_answers=find is not None,
        chart=Chart(record, cost_of(totals.spend)) if record and has_a_chart else None,
        best_number=record and record.number_of(record.best),
        listed=listed,
        what_was_run=dict(_what_was_run(summary)),
        unchanged=unchanged_in(summary.diff or {}),
        answers=answers,
        answers_left_out=left_out,
        most_characters=MAX_CHARACTERS,
    )


def _what_was_run(summary: Summary) -> Iterator[tuple[str, str]]:
    """A reviewer of the page has seen neither the command nor its plan."""
    yield from summary.compared.items()
    if (record := summary.record) is None:
        return
    if record.models and not record.is_a_comparison and record.models[0]:
        yield "Model", ", ".join(model_names(record.models[0]))
    if record.metrics:
        yield "Scored by", ", ".join(record.metrics)


def _answers_that_fit(
    record: JobRecord, ids: list[str], find: FindAnswers
) -> tuple[dict[str, list[Side]], int]:
    """Return the answers by case id, and the number of cases that there was no room for."""
    answers: dict[str, list[Side]] = {}
    room, left_out = _CHARACTERS_OF_ANSWERS, 0
    for case_id in ids:
        sides = sides_of(record, case_id, find)
        if any(run.answers for side in sides for run in side.runs):
            size = len(json.dumps(msgspec.to_builtins(sides), ensure_ascii=False))
            if size <= room:
                answers[case_id], room = sides, room - size
            else:
                left_out += 1
    return answers, left_out

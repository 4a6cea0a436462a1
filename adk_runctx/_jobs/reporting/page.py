"""The report as HTML, with no script and nothing to fetch. Importing this needs the `cli` extra."""

from __future__ import annotations

import itertools
import json
import time
import unicodedata
from collections import Counter

import jinja2
import msgspec

from ..._core.answers import MAX_CHARACTERS
from ..record import Record
from ..storage.saved_answers import Find
from ..terminal import escape_controls, score_text
from .case_groups import WORTH_READING, side_names
from .case_view import Side, metric_line, sides_of
from .chart import Chart
from .diffs import diff_of
from .report import Report, score_line, sentences_on_the_spend, verdict_line

# So that a page of thousands of cases opens at once.
_CASES_LISTED_IN_A_GROUP = 300
_CHARACTERS_OF_ANSWERS = 1_500_000


def _direction_of(text: str) -> str:
    """A browser goes by the first letter, and so garbles Arabic that begins with a Latin word."""
    letters = Counter(map(unicodedata.bidirectional, text[:1000]))
    return "rtl" if letters["R"] + letters["AL"] > letters["L"] else "ltr"


def _date_of(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(max(seconds, 0), 2**36)))


def _as_text(value: object) -> object:
    """Escaping stops markup. This also stops marks that reorder a line, and what UTF-8 refuses."""
    return escape_controls(value) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__ or "", "templates"),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(score=score_text, score_line=score_line, verdict_line=verdict_line)
_TEMPLATES.filters.update(count="{:,}".format, direction=_direction_of, date=_date_of)
_TEMPLATES.filters.update(metric_line=metric_line)


def whole_page(
    report: Report, record: Record | None, best_prompt: str | None, find: Find | None = None
) -> str:
    """`best_prompt` is for a folder that has no record. With `find`, cases show their answers."""
    return _render("page.html", report, record, best_prompt, find)


def part_of_a_page(report: Report, record: Record | None, find: Find) -> str:
    """For a notebook: its style reaches nothing outside it, and it takes the page's colours."""
    return _render("report.html", report, record, None, find)


def _render(
    name: str, report: Report, record: Record | None, best_prompt: str | None, find: Find | None
) -> str:
    is_a_comparison, found = report.is_a_comparison, report.findings
    milestones = record.milestones if record and not is_a_comparison else []
    if record and not record.has_a_result:
        record = None
    groups = found.case_groups if found else {}
    listed = {label: cases[:_CASES_LISTED_IN_A_GROUP] for label, cases in groups.items()}
    # The groups take turns, so that a long one cannot use up the room.
    turns = itertools.zip_longest(
        *(cases for label, cases in listed.items() if label in WORTH_READING)
    )
    wanted = [case.id for turn in turns for case in turn if case]
    wanted += [case.id for label in listed if label not in WORTH_READING for case in listed[label]]
    answers, left_out = _answers_that_fit(record, wanted, find) if record and find else ({}, 0)
    texts = (record.seed_prompts, record.best_prompts) if record else None
    return _TEMPLATES.get_template(name).render(
        report=report,
        found=found,
        side_names=side_names(is_a_comparison),
        chart=Chart(milestones, report.total) if milestones else None,
        best_number=record and record.number_of(record.best),
        about_the_spend=list(sentences_on_the_spend(report)),
        listed=listed,
        answers=answers,
        answers_left_out=left_out,
        most_characters=MAX_CHARACTERS,
        diff=texts and diff_of(*texts, is_a_comparison=is_a_comparison),
        best_prompts=_best_prompts(record, best_prompt),
    )


def _answers_that_fit(
    record: Record, ids: list[str], find: Find
) -> tuple[dict[str, list[Side]], int]:
    """Also return how many of the cases there was no room for."""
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


def _best_prompts(record: Record | None, best_prompt: str | None) -> dict[str, str]:
    """By the heading that each is shown under."""
    if record and record.is_a_comparison:
        return {}
    if record and not record.aim.is_root_only:
        return {f"The best prompt of {n}": text for n, text in record.best_instructions().items()}
    prompt = record.best_prompts.prompt if record else best_prompt
    return {} if prompt is None else {"The best prompt": prompt}

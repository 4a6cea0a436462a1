"""The report as HTML, with no script and nothing to fetch. Importing this needs the `cli` extra."""

from __future__ import annotations

import jinja2

from ..record import Record
from ..terminal import inert, score_text
from .chart import Chart
from .diffs import diff_of
from .report import Report, cases_by_change, score_line, sentences_on_the_spend, verdict_line


def _as_text(value: object) -> object:
    """Escaping stops markup. This also stops marks that reorder a line, and what UTF-8 refuses."""
    return inert(value) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__ or "", "templates"),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    score=score_text, score_line=score_line, verdict_line=verdict_line, count="{:,}".format
)


def whole_page(report: Report, record: Record | None, best_prompt: str | None) -> str:
    """`best_prompt` is for a folder that has no record."""
    return _render("page.html", report, record, best_prompt)


def part_of_a_page(report: Report, record: Record | None) -> str:
    """For a notebook: its style reaches nothing outside it, and it takes the page's colours."""
    return _render("report.html", report, record, None)


def _render(name: str, report: Report, record: Record | None, best_prompt: str | None) -> str:
    milestones = record.milestones if record and not report.is_a_comparison else []
    if record and not record.has_a_result:
        record = None
    return _TEMPLATES.get_template(name).render(
        report=report,
        found=report.findings,
        chart=Chart(milestones, report.total) if milestones else None,
        about_the_spend=list(sentences_on_the_spend(report)),
        case_groups=cases_by_change(report.findings.cases if report.findings else ()),
        diff=record
        and diff_of(
            record.seed_prompts, record.best_prompts, is_a_comparison=report.is_a_comparison
        ),
        best_prompts=_best_prompts(record, best_prompt),
    )


def _best_prompts(record: Record | None, best_prompt: str | None) -> dict[str, str]:
    """By the heading that each is shown under."""
    if record and record.is_a_comparison:
        return {}
    if record and not record.aim.is_the_root_alone:
        return {f"The best prompt of {n}": text for n, text in record.best_instructions().items()}
    prompt = record.best_prompts.prompt if record else best_prompt
    return {} if prompt is None else {"The best prompt": prompt}

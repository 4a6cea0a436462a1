"""The report as HTML, with no script and nothing to fetch. Importing this needs the `cli` extra."""

from __future__ import annotations

import jinja2

from ..storage.standing import Standing
from ..terminal import inert, score_text
from .chart import Chart
from .diffs import diff_of
from .report import Report, cases_by_change, sentences_on_the_spend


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
_TEMPLATES.filters.update(score=score_text, count="{:,}".format)


def whole_page(report: Report, standing: Standing | None, best_prompt: str | None) -> str:
    """`best_prompt` is for a folder that has no standing."""
    return _render("page.html", report, standing, best_prompt)


def part_of_a_page(report: Report, standing: Standing | None) -> str:
    """For a notebook: its style reaches nothing outside it, and it takes the page's colours."""
    return _render("report.html", report, standing, None)


def _render(name: str, report: Report, standing: Standing | None, best_prompt: str | None) -> str:
    seed, best = (standing.seed, standing.best) if standing else (None, None)
    milestones = standing.milestones if standing else []
    return _TEMPLATES.get_template(name).render(
        report=report,
        found=report.findings,
        chart=Chart(milestones, report.total) if milestones else None,
        about_the_spend=list(sentences_on_the_spend(report)),
        case_groups=cases_by_change(report.findings.cases if report.findings else ()),
        diff=diff_of(seed.texts, best.texts) if seed and best else None,
        best_prompt=best.texts.prompt if best else best_prompt,
    )

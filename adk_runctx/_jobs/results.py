"""What a job returns."""

# Annotations are not postponed here: msgspec would look them up in the public module.
from pathlib import Path
from typing import Any

from google.adk.optimization.data_types import OptimizerResult
from msgspec import Struct

from .._core.answers import Answers
from .._runtime.log import logger
from .receipt import Receipt
from .record import Record
from .reporting.report import Report, report_of
from .storage.saved_answers import in_folder


class JobResult(Struct, frozen=True, kw_only=True):
    """What a job found, and what that cost. A notebook shows it as the HTML report."""

    best_agent: Any
    """The best of all the job's runs, or the seed if nothing beat it. It is of the seed's class."""
    result: OptimizerResult[Any]
    """The optimizer's own result, or its partial one after a stop."""
    receipt: Receipt
    """What all the job's runs spent and found."""
    _record: Record | None = None
    _answers: Path | dict[str, Answers] = {}

    def _repr_html_(self) -> str | None:
        return _page_of(self.receipt, self._record, self._answers)


class ComparisonResult(Struct, frozen=True, kw_only=True):
    """What a comparison found, and what that cost. A notebook shows it as the HTML report."""

    receipt: Receipt
    """The candidate's figures are under `best`, even if it is worse. `gain` has the verdict."""
    _record: Record | None = None
    _answers: Path | dict[str, Answers] = {}

    def _repr_html_(self) -> str | None:
        return _page_of(self.receipt, self._record, self._answers)


def _page_of(
    receipt: Receipt, record: Record | None, answers: Path | dict[str, Answers]
) -> str | None:
    """`answers` is the job's folder or, if it has none, the answers by their keys."""
    try:
        from .reporting.page import part_of_a_page
    except ImportError:
        logger.warning("to see a result as a report, install the 'cli' extra of adk-runctx")
        return None
    report = report_of(receipt, record)
    if isinstance(answers, dict):
        return part_of_a_page(report, record, answers.get)
    with in_folder(answers, may_run_here=True) as find:
        return part_of_a_page(report, record, find)


def report_on(result: JobResult | ComparisonResult) -> Report:
    return report_of(result.receipt, result._record)


JobResult.__module__ = ComparisonResult.__module__ = "adk_runctx"  # for pickles

"""What a job returns."""

# Annotations are not postponed here: msgspec would look them up in the public module.
from typing import Any

from google.adk.optimization.data_types import OptimizerResult
from msgspec import Struct

from .._runtime.log import logger
from .receipt import Receipt
from .record import Record
from .reporting.report import report_of


class JobResult(Struct, frozen=True, kw_only=True):
    """What a job found, and what that cost. A notebook shows it as the HTML report."""

    best_agent: Any
    """The best of all the job's runs, or the seed if nothing beat it. It is of the seed's class."""
    result: OptimizerResult[Any]
    """The optimizer's own result, or its partial one after a stop."""
    receipt: Receipt
    """What all the job's runs spent and found."""
    _record: Record | None = None

    def _repr_html_(self) -> str | None:
        return _page_of(self.receipt, self._record)


class ComparisonResult(Struct, frozen=True, kw_only=True):
    """What a comparison found, and what that cost. A notebook shows it as the HTML report."""

    receipt: Receipt
    """The candidate's figures are under `best`, even if it is worse. `gain` has the verdict."""
    _record: Record | None = None

    def _repr_html_(self) -> str | None:
        return _page_of(self.receipt, self._record)


def _page_of(receipt: Receipt, record: Record | None) -> str | None:
    try:
        from .reporting.page import part_of_a_page
    except ImportError:
        logger.warning("to see a result as a report, install the 'cli' extra of adk-runctx")
        return None
    return part_of_a_page(report_of(receipt), record)


JobResult.__module__ = ComparisonResult.__module__ = "adk_runctx"  # for pickles

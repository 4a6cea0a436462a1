"""What a job returns."""

from pathlib import Path
from typing import Any, Self

from google.adk.optimization.data_types import OptimizerResult
from msgspec import Struct, convert, structs, to_builtins

from .._core.answers import Answers
from .._folder.read_only import answers_in
from .._folder.scores_file import record_as_data, record_from_data
from .._record.receipt import Receipt
from .._record.record import JobRecord
from .._report.summary import Summary, summarize
from .._runtime.log import logger


class _Result(Struct, frozen=True, kw_only=True):
    """Shows a result in a notebook, and pickles it without naming a private class."""

    receipt: Receipt
    """What all the runs spent and found."""
    passed: bool | None = None
    """Whether every gate passed, or `None` without a gate. An unfinished job has not passed."""
    failed_gates: tuple[str, ...] = ()
    """Why each gate failed. It is empty if the job stopped before they could judge it."""
    _record: JobRecord | None = None
    _answers: Path | dict[str, Answers] = {}
    """The job's folder or, if it has none, the answers by their keys."""

    def _repr_html_(self) -> str | None:
        try:
            from .._report.page import notebook_fragment
        except ImportError:
            logger.warning("to see a result as a report, install the 'cli' extra of adk-runctx")
            return None
        if isinstance(self._answers, dict):
            return notebook_fragment(summary_of(self), self._answers.get)
        with answers_in(self._answers, may_be_running_here=True) as find:
            return notebook_fragment(summary_of(self), find)

    def __reduce__(self) -> tuple[Any, ...]:
        answers = self._answers if isinstance(self._answers, Path) else to_builtins(self._answers)
        plain = {"_record": self._record and record_as_data(self._record), "_answers": answers}
        return type(self)._from_pickle, (structs.asdict(self) | plain,)

    @classmethod
    def _from_pickle(cls, fields: dict[str, Any]) -> Self:
        """Stored pickles name this method, so it must keep its name."""
        if fields["_record"]:
            fields["_record"] = record_from_data(fields["_record"], "the pickle")
        if isinstance(fields["_answers"], dict):
            fields["_answers"] = convert(fields["_answers"], dict[str, Answers])
        return cls(**{name: fields[name] for name in cls.__struct_fields__ if name in fields})


class JobResult(_Result, frozen=True, kw_only=True):
    """What a job found, and what that cost. A notebook shows it as the HTML report."""

    best_agent: Any
    """The best of all the job's runs, or the seed if nothing beat it. It is of the seed's class."""
    result: OptimizerResult[Any]
    """The optimizer's own result, or its partial one after a stop."""


class ComparisonResult(_Result, frozen=True, kw_only=True):
    """What a comparison found, and what that cost. A notebook shows it as the HTML report.

    The receipt has the candidate's figures under `best`, even if it is worse, and the verdict
    under `gain`.
    """


class EvaluationResult(_Result, frozen=True, kw_only=True):
    """An agent's score, and what that cost. A notebook shows it as the HTML report.

    The receipt has the score as `best_score`, with its `score_interval`.
    """

    @property
    def mistakes(self) -> dict[str, int]:
        """What fails most: how often each came up, by its description."""
        return summary_of(self).mistakes


def summary_of(result: _Result) -> Summary:
    return summarize(result.receipt, result._record)


# Pickles name a class by its module.
JobResult.__module__ = ComparisonResult.__module__ = EvaluationResult.__module__ = "adk_runctx"

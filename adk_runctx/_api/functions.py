"""`optimize`, `compare` and `evaluate`: each is the command of that name, for a program."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from .._cases.files import suggestion, using_folder
from .._core.errors import OptimizationBudgetExceeded
from .._record.receipt import Estimate
from .keywords import AnyPath, CompareKeywords, EvaluateKeywords, OptimizeKeywords
from .options import Command, Options
from .running import run_job
from .shared_budgets import charging

if TYPE_CHECKING:
    from google.adk.apps import App
    from google.adk.workflow import BaseNode

    from .._job.results import ComparisonResult, EvaluationResult, JobResult

    Agent = AnyPath | BaseNode | App


@overload
async def optimize(agent: Agent, **flags: Unpack[OptimizeKeywords]) -> JobResult: ...
@overload
async def optimize(
    agent: Agent, *, estimate: Literal[True], **flags: Unpack[OptimizeKeywords]
) -> Estimate: ...
@overload
async def optimize(
    agent: Agent, *, dry_run: Literal[True], **flags: Unpack[OptimizeKeywords]
) -> str: ...
async def optimize(agent: Agent, **flags: Any) -> Any:
    """Find a better prompt for an agent, and test it on cases that the search never saw.

    A limit that stops the job gives its result so far. A cancel or a failure raises an
    `OptimizationStopped`, which has that result as its `partial_result`. Bad input is a
    `ValueError`, with nothing spent.

    Args:
        agent: A folder that `adk run` takes, an agent or an `App`. It is not changed.
        flags: Those of the command, such as `cases`, which is a path or a list of rows. With
            `dry_run` the result is the plan, as text. Nothing is written without `output_dir`, and
            nothing is printed without `progress`. `observers` hear of each call and each
            `JobProgress`. A `run_context` can cancel the job, and then decides whether a limit
            returns or raises.
    """
    return await _call("optimize", agent, flags, {*OptimizeKeywords.__annotations__, "estimate"})


@overload
async def compare(agent: Agent, **flags: Unpack[CompareKeywords]) -> ComparisonResult: ...
@overload
async def compare(
    agent: Agent, *, dry_run: Literal[True], **flags: Unpack[CompareKeywords]
) -> str: ...
async def compare(agent: Agent, **flags: Any) -> Any:
    """Run an agent and a changed copy on the same cases, and say whether one is really better.

    It takes its arguments, and ends, as `optimize` does.
    """
    return await _call("compare", agent, flags, {*CompareKeywords.__annotations__})


@overload
async def evaluate(agent: Agent, **flags: Unpack[EvaluateKeywords]) -> EvaluationResult: ...
@overload
async def evaluate(
    agent: Agent, *, dry_run: Literal[True], **flags: Unpack[EvaluateKeywords]
) -> str: ...
async def evaluate(agent: Agent, **flags: Any) -> Any:
    """Score an agent on all the cases.

    It takes its arguments, and ends, as `optimize` does.
    """
    return await _call("eval", agent, flags, {*EvaluateKeywords.__annotations__})


async def _call(command: Command, agent: Agent, flags: dict[str, Any], known: set[str]) -> Any:
    for name in flags.keys() - known - {"dry_run"}:
        raise TypeError(f"unexpected keyword argument {name!r}; {suggestion(name, known)}")
    options = Options.from_keywords(command=command, agent=agent, **flags)
    context = flags.get("run_context") or options.new_context()
    folder = using_folder(options.agent_dir) if isinstance(options.agent, str) else nullcontext()
    with folder, _quiet(bool(flags.get("progress"))):
        async with charging(options.budget):
            plan, result, stop = await run_job(options, context)
    is_a_limit = isinstance(stop, OptimizationBudgetExceeded) and result is not None
    if stop is not None and not (is_a_limit and flags.get("run_context") is None):
        raise stop
    return "\n".join(plan.lines()) if options.dry_run else result


@contextmanager
def _quiet(shows_progress: bool) -> Iterator[None]:
    """Keep Python from printing logs for want of a handler. A program's own handlers get them all.

    ADK logs a traceback for each case that errors, and warns of each class that a job builds.
    """
    warnings.filterwarnings("ignore", r".*\[EXPERIMENTAL\]", module=r"adk_runctx|google\.adk")
    handler, names = logging.NullHandler(), ["google_adk"] + ["adk_runctx"] * (not shows_progress)
    for name in names:
        logging.getLogger(name).addHandler(handler)
    try:
        yield
    finally:
        for name in names:
            logging.getLogger(name).removeHandler(handler)

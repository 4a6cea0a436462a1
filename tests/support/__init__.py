"""Helpers that several test modules share."""

from types import SimpleNamespace

import pytest
import sniffio

from adk_runctx import OptimizationBudgets, OptimizationRunContext

# For a test that needs asyncio (ADK's Runner, ungoverned GEPA, Redis, `Task.cancel`), or whose
# subject does not depend on the backend.
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])

# For a test of our concurrency, in a module or folder whose `anyio_backend` is asyncio alone.
both_backends = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])

# The two GEPA optimizers share one driver. They differ only in ADK's adapter, which builds the
# candidates and asks for the proposals.
each_driver = pytest.mark.parametrize("kind", ["simple", "gepa-prompt"])


def context(*, timeout=None, cancel_grace=None, observers=(), **budgets):
    # anyio's test runner names the backend in this variable. `asyncio.run` does not, and
    # code that leans on it would hang for users while passing here.
    sniffio.current_async_library_cvar.set(None)
    return OptimizationRunContext(
        OptimizationBudgets(**budgets),
        timeout=timeout,
        cancel_grace=cancel_grace,
        observers=observers,
    )


def attached(**arguments):
    run = context(**arguments)
    run.attach()
    return run


def usage(total=None, prompt=None, output=None, reasoning=None, cached=None, tool_use=None):
    return SimpleNamespace(
        total_token_count=total,
        prompt_token_count=prompt,
        candidates_token_count=output,
        thoughts_token_count=reasoning,
        cached_content_token_count=cached,
        tool_use_prompt_token_count=tool_use,
    )


def statuses(run):
    return [event.status for event in run.snapshot().events]

"""A service that improves a prompt for each tenant, under one budget for all of them.

    PUT    /jobs/{tenant}          start the tenant's job, or resume it
    GET    /jobs/{tenant}/events   its progress, and then its result, as server-sent events
    DELETE /jobs/{tenant}          stop it

Run it as `python service.py [PORT]`. It binds to loopback, and has no authentication.
"""

import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import anyio
import fastapi
import msgspec
import uvicorn
from fastapi.responses import StreamingResponse
from support_agent.agent import root_agent

import adk_runctx

CASES = Path(__file__).parent / "support_agent" / "cases.csv"
Tenant = Annotated[str, fastapi.Path(pattern="^[a-z0-9_]{1,40}$")]  # It names a folder.
company = adk_runctx.RootBudget(name="company", max_total_tokens=100_000_000)


class Run:
    """One run of a tenant's job, with the latest news of it."""

    def __init__(self) -> None:
        self.context = adk_runctx.OptimizationRunContext(timeout=3600, cancel_grace=10)
        self.news: object = {"type": "starting"}
        self.changed, self.is_over = anyio.Event(), False

    def observe(self, event: object) -> None:
        if isinstance(event, adk_runctx.JobProgress | dict):
            self.news, changed, self.changed = event, self.changed, anyio.Event()
            changed.set()

    async def run(self, tenant: str) -> None:
        ending: dict[str, object] = {"type": "ended", "why": "failed"}
        try:
            with company.bind():
                done = await adk_runctx.optimize(
                    root_agent,
                    cases=CASES,
                    max_total_tokens=2_000_000,
                    output_dir=Path("jobs", tenant),
                    resume=True,
                    run_context=self.context,
                    observers=[self.observe],
                )
            ending |= {"why": done.receipt.why, "prompt": done.best_agent.instruction}
        except adk_runctx.OptimizationStopped as stop:  # a cancel, a limit or a failure
            ending["why"] = str(stop)
        except Exception:  # One job's trouble must not reach the task group.
            logging.exception("the job of %s cannot run", tenant)
        self.is_over = True
        self.observe(ending)

    async def events(self) -> AsyncIterator[bytes]:
        """A slow reader skips to the latest news, so it costs the job nothing."""
        while True:
            changed, is_last = self.changed, self.is_over
            yield b"data: %b\n\n" % msgspec.json.encode(self.news)
            if is_last:
                return
            await changed.wait()


runs: dict[str, Run] = {}


@asynccontextmanager
async def lifespan(app: fastapi.FastAPI) -> AsyncIterator[None]:
    async with anyio.create_task_group() as app.state.tasks:  # Leaving it waits for every job.
        yield
        for run in runs.values():
            run.context.request_cancel("shutdown")


app = fastapi.FastAPI(lifespan=lifespan)


def run_of(tenant: Tenant) -> Run:
    if tenant not in runs:
        raise fastapi.HTTPException(404, "this tenant has started no job")
    return runs[tenant]


@app.put("/jobs/{tenant}", status_code=202)
async def start(tenant: Tenant) -> None:
    if tenant not in runs or runs[tenant].is_over:
        runs[tenant] = Run()
        app.state.tasks.start_soon(runs[tenant].run, tenant)


@app.get("/jobs/{tenant}/events")
async def events(tenant: Tenant) -> StreamingResponse:
    return StreamingResponse(run_of(tenant).events(), media_type="text/event-stream")


@app.delete("/jobs/{tenant}", status_code=202)
async def stop(tenant: Tenant) -> None:
    run_of(tenant).context.request_cancel()


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8000
    uvicorn.run(app, host="127.0.0.1", port=port, timeout_graceful_shutdown=1)

"""A service that runs jobs for tenants, each under a budget of its own within the company's.

    POST /tenants/{tenant}/runs     start a job; the body may set max_model_calls for each run of it
    GET  /tenants/{tenant}/usage    what the tenant has spent
    PUT  /tenants/{tenant}/limit    change the tenant's max_model_calls, also for running jobs
    GET  /runs/{id}                 the snapshot and, once it has ended, the best prompt
    GET  /runs/{id}/events          its progress, as server-sent events
    POST /runs/{id}/cancel          ask it to stop

Several workers can share one --redis-url and one --snapshot-dir. That folder holds, for each job:

    ID/         the job's own folder
    ID.lock     held by the worker that has the job, and let go if that worker dies
    ID.todo     its order. While this is there, any worker takes the job up if nobody has it.
    ID.stop     a request to stop, for whichever worker has it
    ID.json     what GET answers

It binds to loopback and has no authentication: that is the job of whatever hosts it.
"""

import argparse
import logging
import sqlite3
import uuid
import warnings
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import anyio
import msgspec
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from google.adk.models.registry import LLMRegistry
from google.adk.optimization.gepa_root_agent_prompt_optimizer import (
    GEPARootAgentPromptOptimizerConfig,
)
from pydantic import BaseModel, Field
from ticket_router.agent import root_agent
from ticket_router.sampler import TicketSampler

from adk_runctx import (
    GEPARootAgentPromptOptimizer,
    Job,
    JobResult,
    OptimizationBudgets,
    OptimizationFailedError,
    OptimizationRunContext,
    OptimizationStopped,
    RootBudget,
    RootStoreError,
    RunStarted,
)

log = logging.getLogger("service")
SECONDS_BETWEEN_ROUNDS = 0.5


class RunRequest(BaseModel, extra="forbid", strict=True):
    max_model_calls: int = Field(3, ge=0)


class Limit(BaseModel, extra="forbid", strict=True):
    max_model_calls: int = Field(ge=0)


class Order(msgspec.Struct):
    tenant: str
    max_model_calls: int


class Run:
    """A run on this worker, with its records so far."""

    def __init__(self, order: Order, cancel_grace: float) -> None:
        self.order = order
        self.context = OptimizationRunContext(
            OptimizationBudgets(max_model_calls=order.max_model_calls),
            timeout=3600,
            cancel_grace=cancel_grace,
            observers=[self.add],
        )
        self.records: list[object] = []
        self.changed = anyio.Event()

    def add(self, record: object) -> None:
        # Under asyncio a run's observers are called in the event loop. They must not block it.
        self.records.append(record)
        self.changed.set()
        self.changed = anyio.Event()


class Service:
    def __init__(self, settings: argparse.Namespace) -> None:
        self.settings = settings
        self.runs: dict[str, Run] = {}
        self._is_closing = False
        self._store: Any = None
        self._roots: dict[str, RootBudget] = {}
        model = LLMRegistry.new_llm(settings.model)
        self._agent = root_agent.clone(update={"model": model})
        self._sampler = TicketSampler()
        config = GEPARootAgentPromptOptimizerConfig(max_metric_calls=200)
        self._optimizer = GEPARootAgentPromptOptimizer(config, model=model)

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self.settings.snapshot_dir.mkdir(parents=True, exist_ok=True)
        async with AsyncExitStack() as stack:
            if self.settings.redis_url:
                from redis.asyncio import Redis

                from adk_runctx.redis import RedisStore

                client = await stack.enter_async_context(Redis.from_url(self.settings.redis_url))
                self._store = RedisStore(client, ttl=24 * 3600)
            # Leaving the group waits for every run, and so for all of its files to be written.
            async with anyio.create_task_group() as self._tasks:
                self._tasks.start_soon(self._make_rounds)
                try:
                    yield
                finally:
                    self.close()
            if self._store:
                with anyio.move_on_after(5):
                    await self._store.flush()

    def close(self) -> None:
        """Safe to call from a signal handler."""
        self._is_closing = True
        for run in list(self.runs.values()):
            run.context.request_cancel("shutdown")

    def root_of(self, tenant: str) -> RootBudget:
        # No tenant's name has a slash.
        company = self._root("/company", self.settings.company_calls, None)
        return self._root(tenant, self.settings.tenant_calls, company)

    def _root(self, name: str, calls: int | None, parent: RootBudget | None) -> RootBudget:
        root = RootBudget(max_model_calls=calls, name=name, store=self._store, parent=parent)
        # An object that saw Redis lose its counts fails for good, so on Redis none is kept.
        return root if self._store else self._roots.setdefault(name, root)

    def path(self, job_id: str, suffix: str = "") -> Path:
        return Path(self.settings.snapshot_dir, job_id + suffix)

    def accept(self, order: Order) -> str:
        run = Run(order, self.settings.cancel_grace)
        job_id = run.context.snapshot().run_id
        self._write(job_id, ".json", describe(run))
        self._write(job_id, ".todo", msgspec.json.encode(order))
        self._start(job_id, run)
        return job_id

    async def _make_rounds(self) -> None:
        """Pass on requests to stop, and take up the jobs that a restart or a failure left."""
        while not self._is_closing:
            for todo in self.settings.snapshot_dir.glob("*.todo"):
                with suppress(FileNotFoundError):  # Another worker has just finished it.
                    if todo.stem not in self.runs:
                        order = msgspec.json.decode(todo.read_bytes(), type=Order)
                        self._start(todo.stem, Run(order, self.settings.cancel_grace))
                if todo.stem in self.runs and todo.with_suffix(".stop").exists():
                    self.runs[todo.stem].context.request_cancel()
            await anyio.sleep(SECONDS_BETWEEN_ROUNDS)

    def _start(self, job_id: str, run: Run) -> None:
        self.runs[job_id] = run
        if self._is_closing:
            run.context.request_cancel("shutdown")
        self._tasks.start_soon(self._run_job, job_id, run)

    async def _run_job(self, job_id: str, run: Run) -> None:
        try:
            with closing(sqlite3.connect(self.path(job_id, ".lock"), timeout=0)) as lock:
                if take(lock) and self.path(job_id, ".todo").exists():
                    await self.root_of(run.order.tenant).usage()
                    await self._run_and_save(job_id, run)
        except RootStoreError:  # A later round takes it up, once Redis is back.
            pass
        except Exception:  # One job's trouble must not reach the task group.
            log.exception("job %s cannot run", job_id)
            self.path(job_id, ".todo").unlink(missing_ok=True)
        finally:
            del self.runs[job_id]
            run.changed.set()

    async def _run_and_save(self, job_id: str, run: Run) -> None:
        def publish(record: object) -> None:
            if isinstance(record, RunStarted):
                self._write(job_id, ".json", describe(run))

        folder, is_over = self.path(job_id), True
        job = Job(self._optimizer, self._agent, self._sampler, folder=folder, observers=[publish])
        try:
            with self.root_of(run.order.tenant).bind():
                done = await job.run(run.context)
        except OptimizationStopped as stop:
            done, is_stores_fault = stop.partial_result, isinstance(stop.__cause__, RootStoreError)
            is_over = not is_stores_fault and stop.snapshot.cancel_reason != "shutdown"
            if isinstance(stop, OptimizationFailedError):
                log.error("job %s failed: %s", job_id, stop)
        self._write(job_id, ".json", describe(run, done))
        if is_over:
            self.path(job_id, ".todo").unlink(missing_ok=True)

    def _write(self, job_id: str, suffix: str, content: bytes) -> None:
        draft = self.path(job_id, f".{uuid.uuid4().hex}.tmp")
        draft.write_bytes(content)
        draft.replace(self.path(job_id, suffix))

    def saved(self, job_id: str) -> bytes:
        try:
            return self.path(job_id, ".json").read_bytes()
        except FileNotFoundError:
            raise HTTPException(404, "no such run") from None

    async def events(self, job_id: str) -> AsyncIterator[bytes]:
        """All the records of a run on this worker. Of any other run, only its end."""
        sent, run = 0, self.runs.get(job_id)
        # Each reader keeps its own place, so a slow or vanished one costs the run nothing.
        while run and (sent < len(run.records) or self.runs.get(job_id) is run):
            if sent == len(run.records):
                await run.changed.wait()
                continue
            yield b"data: %b\n\n" % msgspec.json.encode(run.records[sent])
            sent += 1
        while not sent:
            snapshot = msgspec.json.decode(self.saved(job_id))["snapshot"]
            if self._is_closing or not self.path(job_id, ".todo").exists():
                if snapshot["run_status"]:
                    ending = {"type": "run_ended", "snapshot": snapshot}
                    yield b"data: %b\n\n" % msgspec.json.encode(ending)
                return
            await anyio.sleep(SECONDS_BETWEEN_ROUNDS)


def take(lock: sqlite3.Connection) -> bool:
    """A transaction is the standard library's one file lock that works on every system."""
    with suppress(sqlite3.OperationalError):
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN IMMEDIATE")
    return lock.in_transaction


def describe(run: Run, done: JobResult | None = None) -> bytes:
    return msgspec.json.encode(
        {
            "snapshot": run.context.snapshot(),
            "best_prompt": done.best_agent.instruction if done else None,
            "best_score": done.receipt.best_score if done else None,
        }
    )


def create_app(service: Service) -> FastAPI:
    app = FastAPI(lifespan=service.lifespan)

    @app.exception_handler(RootStoreError)
    async def store_failed(request: Request, error: RootStoreError) -> Response:
        return JSONResponse({"detail": "the budget store is unavailable"}, 503)

    @app.post("/tenants/{tenant}/runs", status_code=202)
    async def start(tenant: str, body: RunRequest | None = None) -> dict[str, str]:
        if (await service.root_of(tenant).usage()).exhausted:
            raise HTTPException(429, "the tenant's budget is spent")
        calls = (body or RunRequest.model_validate({})).max_model_calls
        return {"id": service.accept(Order(tenant, calls))}

    @app.get("/tenants/{tenant}/usage")
    async def usage(tenant: str) -> Any:
        return msgspec.to_builtins(await service.root_of(tenant).usage())

    @app.put("/tenants/{tenant}/limit")
    async def set_limit(tenant: str, body: Limit) -> Limit:
        await service.root_of(tenant).set_limits(max_model_calls=body.max_model_calls)
        return body

    @app.get("/runs/{run_id}")
    async def read(run_id: uuid.UUID) -> Response:
        run = service.runs.get(run_id.hex)
        content = describe(run) if run and run.records else service.saved(run_id.hex)
        return Response(content, media_type="application/json")

    @app.get("/runs/{run_id}/events")
    async def events(run_id: uuid.UUID) -> Response:
        service.saved(run_id.hex)
        return StreamingResponse(service.events(run_id.hex), media_type="text/event-stream")

    @app.post("/runs/{run_id}/cancel", status_code=202)
    async def cancel(run_id: uuid.UUID) -> dict[str, str]:
        service.saved(run_id.hex)
        service.path(run_id.hex, ".stop").touch()
        if run := service.runs.get(run_id.hex):
            run.context.request_cancel()
        return {"id": run_id.hex}

    return app


class Server(uvicorn.Server):
    """uvicorn waits for open streams before it ends the lifespan, and ours end with their runs.

    So the runs must be cancelled when the signal arrives, or shutdown would wait them out.
    """

    def __init__(self, service: Service) -> None:
        app = create_app(service)
        port, grace = service.settings.port, service.settings.cancel_grace
        super().__init__(
            uvicorn.Config(app, "127.0.0.1", port, timeout_graceful_shutdown=grace + 5)
        )
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.close()
        super().handle_exit(sig, frame)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--model", default="simulated", help="any model name that ADK knows")
    parser.add_argument("--tenant-calls", type=int, default=10_000, help="each tenant's call limit")
    parser.add_argument("--company-calls", type=int, help="the limit for all tenants together")
    parser.add_argument("--redis-url", help="keep the budgets in Redis, for a day at a time")
    parser.add_argument("--cancel-grace", type=float, default=10, help="in seconds")
    parser.add_argument("--snapshot-dir", type=Path, default=Path("adk-runctx-snapshots"))
    warnings.filterwarnings("ignore", message=r".*\[EXPERIMENTAL\]")
    Server(Service(parser.parse_args())).run()

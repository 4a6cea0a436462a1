"""A service that runs optimizations for tenants, each under a root budget of its own.

    POST /tenants/{tenant}/runs     start a run; the body may set max_model_calls
    GET  /tenants/{tenant}/usage    what the tenant has spent
    GET  /runs/{id}                 the snapshot and, once it has ended, the best prompt
    GET  /runs/{id}/events          its progress from the start, as server-sent events
    POST /runs/{id}/cancel          ask it to stop

It binds to loopback and has no authentication: that is the job of whatever hosts it.
"""

import argparse
import logging
import uuid
import warnings
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio
import msgspec
import uvicorn
from fastapi import FastAPI, HTTPException, Response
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
    OptimizationBudgets,
    OptimizationFailedError,
    OptimizationRunContext,
    OptimizationStopped,
    RootBudget,
    RootStoreError,
    RunEnded,
    metered_sampler,
)

log = logging.getLogger("service")


class RunRequest(BaseModel, extra="forbid", strict=True):
    max_model_calls: int = Field(3, ge=0)


class Run:
    """A run in progress, with its records so far."""

    def __init__(self, budgets, settings):
        self.context = OptimizationRunContext(
            budgets, timeout=3600, cancel_grace=settings.cancel_grace, observers=[self._observe]
        )
        self.id = self.context.snapshot().run_id
        self._records = []
        self._changed = anyio.Event()

    def _observe(self, record):
        # Under asyncio a run's observers are called in the event loop. They must not block it.
        self._records.append(record)
        self._changed.set()
        self._changed = anyio.Event()

    async def events(self):
        """Each reader keeps its own place, so a slow or vanished one costs the run nothing."""
        sent = 0
        while True:
            if sent == len(self._records):
                await self._changed.wait()
            record = self._records[sent]
            sent += 1
            yield b"data: " + msgspec.json.encode(record) + b"\n\n"
            if isinstance(record, RunEnded):
                return


class Service:
    def __init__(self, settings):
        self.settings = settings
        self.runs = {}
        self.closing = False
        self._roots = {}
        self._store = None
        model = LLMRegistry.new_llm(settings.model)
        self._agent = root_agent.clone(update={"model": model})
        self._sampler = metered_sampler(TicketSampler())
        config = GEPARootAgentPromptOptimizerConfig(max_metric_calls=200)
        self._optimizer = GEPARootAgentPromptOptimizer(config, model=model)

    @asynccontextmanager
    async def lifespan(self, app):
        self.settings.snapshot_dir.mkdir(parents=True, exist_ok=True)
        async with AsyncExitStack() as stack:
            if self.settings.redis_url:
                from redis.asyncio import Redis

                from adk_runctx.redis import RedisStore

                client = await stack.enter_async_context(Redis.from_url(self.settings.redis_url))
                self._store = RedisStore(client, ttl=24 * 3600)
            # Leaving the group waits for every run, and so for every snapshot to be saved.
            async with anyio.create_task_group() as self._tasks:
                try:
                    yield
                finally:
                    self.close()

    def close(self):
        """Safe to call from a signal handler."""
        self.closing = True
        for run in list(self.runs.values()):
            run.context.request_cancel("shutdown")

    def root_of(self, tenant):
        if tenant not in self._roots:
            self._roots[tenant] = RootBudget(
                max_model_calls=self.settings.tenant_calls, name=tenant, store=self._store
            )
        return self._roots[tenant]

    def start(self, tenant, budgets):
        run = Run(budgets, self.settings)
        self.runs[run.id] = run
        if self.closing:
            run.context.request_cancel("shutdown")
        self._tasks.start_soon(self._optimize, run, self.root_of(tenant))
        return run.id

    async def _optimize(self, run, root):
        result = None
        try:
            with root.bind():
                result = await self._optimizer.optimize(
                    self._agent, self._sampler, run_context=run.context
                )
        except OptimizationStopped as stop:  # one run's ending must not reach the task group
            result = stop.partial_result
            if isinstance(stop, OptimizationFailedError):
                log.exception("run %s failed", run.id)
        finally:
            self._save(run, result)

    def _save(self, run, result):
        path = self.saved_path(run.id)
        try:
            path.with_suffix(".tmp").write_bytes(describe(run, result))
            path.with_suffix(".tmp").replace(path)
        except OSError:
            log.exception("run %s stays in memory, because it could not be saved", run.id)
        else:
            del self.runs[run.id]

    def saved_path(self, run_id):
        return self.settings.snapshot_dir / f"{run_id}.json"


def describe(run, result=None):
    best = result and max(result.optimized_agents, key=lambda each: each.overall_score or 0)
    return msgspec.json.encode(
        {
            "snapshot": run.context.snapshot(),
            "best_prompt": best and best.optimized_agent.instruction,
            "best_score": best and best.overall_score,
        }
    )


def create_app(service):
    app = FastAPI(lifespan=service.lifespan)

    def saved(run_id):
        try:
            return service.saved_path(run_id.hex).read_bytes()
        except FileNotFoundError:
            raise HTTPException(404, "no such run") from None

    @app.exception_handler(RootStoreError)
    async def store_failed(request, error):
        return JSONResponse({"detail": "the budget store is unavailable"}, 503)

    @app.post("/tenants/{tenant}/runs", status_code=202)
    async def start(tenant: str, body: RunRequest | None = None):
        if (await service.root_of(tenant).usage()).exhausted:
            raise HTTPException(429, "the tenant's budget is spent")
        budgets = OptimizationBudgets(max_model_calls=(body or RunRequest()).max_model_calls)
        return {"id": service.start(tenant, budgets)}

    @app.get("/tenants/{tenant}/usage")
    async def usage(tenant: str):
        return msgspec.to_builtins(await service.root_of(tenant).usage())

    @app.get("/runs/{run_id}")
    async def read(run_id: uuid.UUID):
        run = service.runs.get(run_id.hex)
        return Response(describe(run) if run else saved(run_id), media_type="application/json")

    @app.get("/runs/{run_id}/events")
    async def events(run_id: uuid.UUID):
        if run := service.runs.get(run_id.hex):
            return StreamingResponse(run.events(), media_type="text/event-stream")
        ending = {"type": "run_ended", "snapshot": msgspec.json.decode(saved(run_id))["snapshot"]}
        return Response(
            b"data: %b\n\n" % msgspec.json.encode(ending), media_type="text/event-stream"
        )

    @app.post("/runs/{run_id}/cancel", status_code=202)
    async def cancel(run_id: uuid.UUID):
        if run := service.runs.get(run_id.hex):
            run.context.request_cancel()
        else:
            saved(run_id)
        return {"id": run_id.hex}

    return app


class Server(uvicorn.Server):
    """uvicorn waits for open streams before it ends the lifespan, and ours end with their runs.

    So the runs must be cancelled when the signal arrives, or shutdown would wait them out.
    """

    def __init__(self, service):
        app = create_app(service)
        port, grace = service.settings.port, service.settings.cancel_grace
        super().__init__(
            uvicorn.Config(app, "127.0.0.1", port, timeout_graceful_shutdown=grace + 5)
        )
        self._service = service

    def handle_exit(self, sig, frame):
        self._service.close()
        super().handle_exit(sig, frame)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--model", default="simulated", help="any model name that ADK knows")
    parser.add_argument("--tenant-calls", type=int, default=10_000, help="each tenant's call limit")
    parser.add_argument("--redis-url", help="keep the budgets in Redis, for a day at a time")
    parser.add_argument("--cancel-grace", type=float, default=10, help="in seconds")
    parser.add_argument("--snapshot-dir", type=Path, default=Path("adk-runctx-snapshots"))
    warnings.filterwarnings("ignore", message=r".*\[EXPERIMENTAL\]")
    Server(Service(parser.parse_args())).run()

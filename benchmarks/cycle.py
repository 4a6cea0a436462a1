"""One admit-and-settle cycle, beside a floor and the peers."""

import threading
import time
from functools import partial

import anyio
import limits
import msgspec
import pydantic
from google.adk.models.llm_request import LlmRequest
from google.genai import types
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from opentelemetry.sdk.trace import TracerProvider
from pydantic_ai.usage import RequestUsage, RunUsage, UsageLimits

from adk_runctx import OptimizationRunContext, RootBudget, govern
from adk_runctx.testing import ScriptedModel, reply

from .harness import figure, interleaved, limited_context, ratio, real_usage, seconds_each

CYCLES = 2000
FIELDS = [f"field{number}" for number in range(12)]


def floor():
    """Two lock holds, two clock reads and one frozen Struct of 12 fields."""
    lock, event = threading.Lock(), msgspec.defstruct("Event", FIELDS, frozen=True)

    def cycle():
        with lock:
            start = time.time()
        with lock:
            return event(1, "reflection", "gemini", start, time.time(), 0, 1, 2, 3, 4, 5, 6)

    return cycle


def ours(timeout=None):
    run, usage, stop = limited_context(CYCLES, timeout), real_usage(), types.FinishReason.STOP

    def cycle():
        run.end_model_call(
            run.begin_model_call("reflection", "gemini"),
            usage_metadata=usage,
            returned_model_version="gemini-001",
            finish_reason=stop,
        )

    return cycle


def langchain():
    usage = {"input_tokens": 1200, "output_tokens": 700, "total_tokens": 1900}
    message = AIMessage("", usage_metadata=usage, response_metadata={"model_name": "gemini"})
    handler = UsageMetadataCallbackHandler()
    result = LLMResult(generations=[[ChatGeneration(message=message)]])
    return lambda: handler.on_llm_end(result)


def pydantic_ai():
    bounds = UsageLimits(request_limit=CYCLES, total_tokens_limit=10**15)
    total, usage = RunUsage(), RequestUsage(input_tokens=1200, output_tokens=700)

    def cycle():
        bounds.check_before_request(total)
        total.requests += 1
        total.incr(usage)
        bounds.check_tokens(total)

    return cycle


def limits_in_memory():
    limiter = limits.strategies.FixedWindowRateLimiter(limits.storage.MemoryStorage())
    calls, tokens = limits.RateLimitItemPerDay(CYCLES), limits.RateLimitItemPerDay(10**15)
    return lambda: limiter.hit(calls, "calls") and limiter.hit(tokens, "tokens", cost=1900)


def pydantic_event():
    fields = dict.fromkeys(FIELDS, (float, ...))
    event = pydantic.create_model("Event", __config__={"frozen": True}, **fields)
    lock, values = threading.Lock(), dict.fromkeys(FIELDS[2:], 1.0)

    def cycle():
        with lock:
            start = time.time()
        with lock:
            return event(field0=start, field1=time.time(), **values)

    return cycle


def otel_span():
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("benchmark")

    def cycle():
        span = tracer.start_span("call", attributes={"gen_ai.request.model": "gemini"})
        span.set_attributes({"gen_ai.usage.input_tokens": 1200, "gen_ai.usage.output_tokens": 700})
        span.end()

    return cycle


OTHERS = {
    "adk-runctx with a timeout": partial(ours, 3600),
    "LangChain's usage callback": langchain,
    "pydantic-ai UsageLimits": pydantic_ai,
    "limits, in memory": limits_in_memory,
    "a lock and a frozen pydantic event": pydantic_event,
    "an OpenTelemetry span": otel_span,
}


async def whole_path(timeout, calls=500):
    """All that a governed call adds to a model that answers at once, with a root bound."""
    request, bare = LlmRequest(), ScriptedModel(script=[reply(usage_metadata=real_usage())] * calls)

    async def timed(llm):
        bare.requests.clear()
        start = time.perf_counter()
        for _ in range(calls):
            async for _ in llm.generate_content_async(request):
                pass
        return (time.perf_counter() - start) / calls * 1e6

    with RootBudget().bind():
        context = OptimizationRunContext(timeout=timeout)
        governed = await govern(context, lambda run: timed(run.model(bare, stage="s")))
        return governed - await timed(bare)


def measure():
    def trial(build, backend="asyncio"):
        async def timed():
            return seconds_each(build(), CYCLES)

        return anyio.run(timed, backend=backend)

    mine = {f"adk-runctx on {b}": partial(trial, ours, b) for b in ("asyncio", "trio")}
    others = {name: partial(trial, build) for name, build in {"floor": floor, **OTHERS}.items()}
    times = interleaved(101, mine | others)
    yield figure("floor", "µs", (each * 1e6 for each in times["floor"]))
    for name in mine:
        yield ratio(f"{name} / floor", times[name], times["floor"], at_most=5)
    for name in OTHERS:
        yield ratio(f"{name} / floor", times[name], times["floor"])
    for name, timeout in {
        "a whole governed call adds": None,
        "the same with a timeout": 3600,
    }.items():
        yield figure(name, "µs", (anyio.run(whole_path, timeout) for _ in range(11)))

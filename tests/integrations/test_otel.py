from collections import Counter
from types import SimpleNamespace

import pytest
from google.adk.telemetry._token_usage import TokenUsage
from google.genai import types
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from adk_runctx import OptimizationProviderError, RootBudget, metered_sampler
from adk_runctx.otel import OpenTelemetryObserver
from adk_runctx.testing import ScriptedModel, reply
from support import attached, both_backends, context, each_driver, usage
from support.agents import SwallowingSampler
from support.jobs import World
from support.optimizers import SEED, optimize, seed_agent

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    """Tests that depend on the backend are marked `both_backends`."""
    return "asyncio"


@pytest.fixture
def sdk():
    exporter, reader, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    observer = OpenTelemetryObserver(
        tracer_provider=tracers, meter_provider=MeterProvider(metric_readers=[reader])
    )

    def points(name):
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [
            p for metric in scope.metrics if metric.name == name for p in metric.data.data_points
        ]

    tracer = tracers.get_tracer("test")
    return SimpleNamespace(
        observers=[observer], spans=exporter.get_finished_spans, points=points, tracer=tracer
    )


@both_backends
@each_driver
async def test_a_run_and_its_root_give_one_span_for_each_call(kind, sdk):
    run, root = context(observers=sdk.observers), RootBudget(observers=sdk.observers)
    model = ScriptedModel(script=[reply("Draft 1", tokens=9, finish_reason="STOP")])
    with root.bind(), sdk.tracer.start_as_current_span("request"):
        sampler = metered_sampler(SwallowingSampler())
        await optimize(kind, run, model, sampler, seed_agent(model=ScriptedModel()))
    *calls, whole, request = sdk.spans()
    counted = await root.usage()
    assert whole.parent.span_id == request.context.span_id
    assert whole.attributes["adk_runctx.run.status"] == "completed"
    assert {(c.name, c.kind, c.parent.span_id) for c in calls} == {
        ("generate_content scripted", SpanKind.CLIENT, whole.context.span_id)
    }
    stages = Counter(call.attributes["adk_runctx.stage"] for call in calls)
    assert stages == {stage.stage: stage.started_calls for stage in counted.stages}
    own = next(call.attributes for call in calls if call.attributes["adk_runctx.stage"] != "agent")
    assert {name: value for name, value in own.items() if name.startswith("gen_ai")} == {
        "gen_ai.operation.name": "generate_content",
        "gen_ai.request.model": "scripted",
        "gen_ai.response.finish_reasons": ("STOP",),
        "gen_ai.usage.input_tokens": 5,
        "gen_ai.usage.output_tokens": 4,
    }
    assert (
        sum(point.sum for point in sdk.points("gen_ai.client.token.usage"))
        == counted.charged_tokens
    )
    assert sum(point.count for point in sdk.points("gen_ai.client.operation.duration")) == len(
        calls
    )
    assert [s for s in sdk.spans() if "Draft" in s.to_json() or SEED in s.to_json()] == []


@pytest.mark.parametrize("context_is_observed_too", [False, True])
@each_driver
async def test_a_job_gives_one_span_for_each_call(kind, sdk, context_is_observed_too, caplog):
    run = context(observers=sdk.observers if context_is_observed_too else ())
    done = await World(kind).job(observers=sdk.observers).run(run)
    *calls, whole = sdk.spans()
    stages = Counter(call.attributes["adk_runctx.stage"] for call in calls)
    assert stages == {stage.stage: stage.started_calls for stage in done.receipt.root.stages}
    assert {call.parent.span_id for call in calls} == {whole.context.span_id}
    assert "failed on" not in caplog.text


async def test_a_root_alone_reports_the_optimizers_calls(sdk):
    with RootBudget(observers=sdk.observers).bind():
        await optimize("simple", context())
    assert len(sdk.spans()) == 3


async def test_a_failure_sets_the_error_status_without_its_text_or_made_up_tokens(sdk):
    model = ScriptedModel(script=[ConnectionError("secret")])
    with pytest.raises(OptimizationProviderError):
        await optimize("simple", context(observers=sdk.observers), model)
    assert [(s.status.status_code, s.attributes["error.type"]) for s in sdk.spans()] == [
        (StatusCode.ERROR, "ConnectionError")
    ] * 2
    assert [span for span in sdk.spans() if "secret" in span.to_json()] == []
    assert sdk.points("gen_ai.client.token.usage") == []


@pytest.mark.parametrize(
    ("output", "total"), [(10, 650), (510, 650)], ids=["as Gemini counts", "as LiteLlm counts"]
)
async def test_input_and_output_hold_tool_use_and_thinking(sdk, output, total):
    run = attached(observers=sdk.observers)
    report = usage(total, prompt=100, tool_use=40, output=output, reasoning=500)
    run.end_model_call(run.begin_model_call("reflection"), usage_metadata=report)
    (span,) = sdk.spans()
    ours = {name: n for name, n in span.attributes.items() if name.startswith("gen_ai.usage")}
    geminis = types.GenerateContentResponseUsageMetadata(
        **vars(report) | {"candidates_token_count": 10}
    )
    assert ours == TokenUsage.from_usage_metadata(geminis).to_attributes()
    assert sorted(point.sum for point in sdk.points("gen_ai.client.token.usage")) == [140, 510]


async def test_a_chain_of_roots_gives_one_span_for_each_call(sdk):
    company = RootBudget(observers=sdk.observers)
    with RootBudget(parent=company, observers=sdk.observers).bind():
        await optimize("simple", context())
    assert len(sdk.spans()) == 3

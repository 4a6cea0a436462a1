"""Reports runs and model calls to OpenTelemetry, with no content. Needs the `otel` extra."""

from typing import Any

from opentelemetry import metrics, trace

from ._core.observer_events import CallSettled, CallStarted, RunEnded, RunStarted
from ._core.usage import sum_of_known
from ._core.values import CallStatus, ModelCallEvent, OptimizationRunSnapshot, RunStatus

__all__ = ["OpenTelemetryObserver"]

_OPERATION = "generate_content"


class OpenTelemetryObserver:
    """Makes a span for each run and each call, and records token and duration metrics.

    One instance can observe any number of runs and roots. A call that reaches it from its run
    and from several roots is reported once.

    Args:
        tracer_provider: Where the spans go. With `None`, to the global provider.
        meter_provider: The same for the metrics.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._tracer = trace.get_tracer("adk_runctx", tracer_provider=tracer_provider)
        meter = metrics.get_meter("adk_runctx", meter_provider=meter_provider)
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            unit="{token}",
            description="Tokens that a model call reported",
            explicit_bucket_boundaries_advisory=[4**power for power in range(14)],
        )
        self._duration = meter.create_histogram(
            "gen_ai.client.operation.duration",
            unit="s",
            description="How long a model call took",
            explicit_bucket_boundaries_advisory=[0.01 * 2**power for power in range(14)],
        )
        # Each key is written by one call or run alone, so plain dicts are safe across threads.
        self._run_spans: dict[str | None, trace.Span] = {}
        # Runs that report their optimizer's calls directly, so that a root's report of the same
        # call is a duplicate. A job is not among them: its observers get only the root's report.
        self._runs_that_report_calls: set[str | None] = set()
        self._call_spans: dict[tuple[str | None, int | None], trace.Span] = {}

    def __call__(self, record: object) -> None:
        if isinstance(record, RunStarted) and record.run_id not in self._run_spans:
            attributes = {"adk_runctx.run.id": record.run_id}
            self._run_spans[record.run_id] = self._tracer.start_span(
                "optimize", attributes=attributes
            )
        elif isinstance(record, CallStarted):
            self._start_call(record)
        elif isinstance(record, CallSettled):
            if (span := self._call_spans.pop(_call_key(record), None)) is not None:
                self._end_call(span, record.call)
        elif isinstance(record, RunEnded):
            self._runs_that_report_calls.discard(record.snapshot.run_id)
            if (span := self._run_spans.pop(record.snapshot.run_id, None)) is not None:
                _end_run(span, record.snapshot)

    def _start_call(self, record: CallStarted) -> None:
        """Start a call's span, unless its run or another root has already reported the call."""
        run = self._run_spans.get(record.run_id)
        if record.root_id is None:
            self._runs_that_report_calls.add(record.run_id)
        elif record.in_ledger and record.run_id in self._runs_that_report_calls:
            return
        if _call_key(record) in self._call_spans:  # from another root of the chain
            return
        call = record.call
        self._call_spans[_call_key(record)] = self._tracer.start_span(
            f"{_OPERATION} {call.requested_model or ''}".strip(),
            context=None if run is None else trace.set_span_in_context(run),
            kind=trace.SpanKind.CLIENT,
            attributes=_metric_attributes(call),
            start_time=int(call.start_time * 1e9),
        )

    def _end_call(self, span: trace.Span, call: ModelCallEvent) -> None:
        attributes, end_time = _metric_attributes(call), call.end_time or call.start_time
        tokens_in, tokens_out = _input_tokens(call), _output_tokens(call)
        details = {
            "gen_ai.response.finish_reasons": call.finish_reason and [call.finish_reason],
            "gen_ai.usage.input_tokens": tokens_in,
            "gen_ai.usage.output_tokens": tokens_out,
            "gen_ai.usage.cache_read.input_tokens": call.cached_tokens,
            "gen_ai.usage.reasoning.output_tokens": call.reasoning_tokens,
            "adk_runctx.total_tokens": call.total_tokens,
            "adk_runctx.usage_coverage": call.usage_coverage,
            "adk_runctx.call.status": call.status,
        }
        span.set_attributes(attributes | _without_none(details))
        if "error.type" in attributes:
            span.set_status(trace.StatusCode.ERROR)
        span.end(int(end_time * 1e9))
        self._duration.record(max(end_time - call.start_time, 0), attributes)
        for token_type, tokens in (("input", tokens_in), ("output", tokens_out)):
            if tokens is not None:
                self._tokens.record(tokens, attributes | {"gen_ai.token.type": token_type})


def _call_key(record: CallStarted | CallSettled) -> tuple[str | None, int | None]:
    """Identify a call. All the roots of a chain give the same key."""
    return (None, record.call_id) if record.root_id else (record.run_id, record.call.sequence)


def _input_tokens(call: ModelCallEvent) -> int | None:
    return sum_of_known(call.prompt_tokens, call.tool_use_tokens)


def _output_tokens(call: ModelCallEvent) -> int | None:
    """Return the output tokens, including reasoning.

    Some clients already count reasoning inside the output. Their total is then less than the sum of
    the parts, and the reasoning is not added again.
    """
    separate_total = sum_of_known(_input_tokens(call), call.output_tokens, call.reasoning_tokens)
    if separate_total and call.total_tokens and call.total_tokens < separate_total:
        return call.output_tokens
    return sum_of_known(call.output_tokens, call.reasoning_tokens)


def _metric_attributes(call: ModelCallEvent) -> dict[str, Any]:
    """Return the low-cardinality attributes that a call's span and its metrics share."""
    failed = call.status in (CallStatus.PROVIDER_ERROR, CallStatus.ABORTED)
    return _without_none(
        {
            "gen_ai.operation.name": _OPERATION,
            "gen_ai.request.model": call.requested_model,
            "gen_ai.response.model": call.returned_model_version,
            "adk_runctx.stage": call.stage,
            "error.type": (call.error_code or call.error_type or "_OTHER") if failed else None,
        }
    )


def _end_run(span: trace.Span, run: OptimizationRunSnapshot) -> None:
    failed = run.run_status is RunStatus.FAILED
    attributes = {
        "adk_runctx.run.status": run.run_status,
        "adk_runctx.run.started_calls": run.started_calls,
        "adk_runctx.run.exceeded_limit": run.exceeded_limit,
        "adk_runctx.run.token_budget_status": run.token_budget_status,
        "adk_runctx.total_tokens": run.verified_total_tokens,
        "adk_runctx.usage_coverage": run.usage_coverage,
        "error.type": (run.terminal_error_type or "_OTHER") if failed else None,
    }
    span.set_attributes(_without_none(attributes))
    if failed:
        span.set_status(trace.StatusCode.ERROR)
    span.end()


def _without_none(attributes: dict[str, Any]) -> dict[str, Any]:
    """Leave out what is unknown, and turn our string enums into plain strings."""
    return {
        name: str(value) if isinstance(value, str) else value
        for name, value in attributes.items()
        if value is not None
    }

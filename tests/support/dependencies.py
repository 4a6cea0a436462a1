"""A tiny job whose agent needs a tool, with an OpenAPI toolset and a metric that can go down.

A case's input is its id. The simulated agent calls its tool with that id, and answers with its
instruction and the tool's result. The seed passes only the case "a", and a rewrite passes them all.
"""

import sys
from functools import partial
from types import SimpleNamespace

import httpx
from google.adk.agents import LlmAgent
from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.evaluator import EvalStatus, EvaluationResult, PerInvocationResult
from google.adk.tools.openapi_tool import OpenAPIToolset
from google.genai import types

from adk_runctx import Job
from adk_runctx.testing import ScriptedModel, reply
from support.local_eval import said, sampler_over
from support.optimizers import optimizer_for

SECRET = "secret words"
_OPERATION = {
    "operationId": "look_up",
    "parameters": [{"name": "request", "in": "query", "schema": {"type": "string"}}],
    "responses": {"200": {"description": "The weather"}},
}
_SPEC = {
    "openapi": "3.0.0",
    "info": {"title": "Weather", "version": "1"},
    "servers": [{"url": "http://127.0.0.1"}],
    "paths": {"/weather": {"get": _OPERATION}},
}


def calling(tool, only=None):
    """A simulated model that calls `tool`, if it has it, in all cases or `only` in these."""

    def answer(request):
        case, last = request.contents[0].parts[0].text, request.contents[-1].parts[0]
        if last.function_response or tool not in request.tools_dict or case not in (only or [case]):
            result = last.function_response and last.function_response.response
            return f"{request.config.system_instruction} {result}"
        call = types.Part.from_function_call(name=tool, args={"request": case})
        return reply(content=types.Content(role="model", parts=[call]))

    return ScriptedModel(model="agent", script=[answer] * 200)


def verdict(passes, turns):
    status = EvalStatus.PASSED if passes else EvalStatus.FAILED
    results = [PerInvocationResult(actual_invocation=turn) for turn in turns]
    return EvaluationResult(overall_eval_status=status, per_invocation_results=results)


def sampler_of(cases, criteria, custom_metrics=None):
    return sampler_over({"train": cases, "validation": cases}, criteria, custom_metrics)


class Weather:
    """`is_down(what, case)` decides each use of the "toolset", "connection" or "metric"."""

    def __init__(self, monkeypatch, is_down=lambda what, case: False):
        self.is_down = is_down
        self.outage = httpx.ReadTimeout(SECRET)  # or an HTTP status
        metrics = SimpleNamespace(lenient=lambda _, turns, *__: verdict(True, turns))
        metrics.strict = lambda _, turns, *__: self.judge(turns)
        monkeypatch.setitem(sys.modules, "weather_metrics", metrics)

    def judge(self, turns):
        case, answer = turns[0].user_content.parts[0].text, turns[0].final_response.parts[0].text
        if self.is_down("metric", case):
            raise ConnectionError(SECRET)
        return verdict("sunny" in answer and (case == "a" or "Draft" in answer), turns)

    def serve(self, request):
        if not self.is_down("connection", request.url.params["request"]):
            return httpx.Response(200, json={"weather": "sunny"})
        if isinstance(self.outage, int):
            return httpx.Response(self.outage, text=SECRET)
        raise self.outage

    def toolset(self, **options):
        weather = self

        class WeatherToolset(OpenAPIToolset):
            async def get_tools(self, context=None):
                if context and weather.is_down("toolset", context.user_content.parts[0].text):
                    raise ConnectionError(SECRET)
                return await super().get_tools(context)

        client = partial(httpx.AsyncClient, transport=httpx.MockTransport(self.serve))
        return WeatherToolset(
            spec_dict=_SPEC,
            httpx_client_factory=client,
            allow_private_network_access=True,
            **options,
        )

    def agent(self, tool="look_up", only=None, **fields):
        fields = fields or {"tools": [self.toolset()]}
        return LlmAgent(name="root", instruction="Help.", model=calling(tool, only), **fields)

    def job(self, agent=None, ids="abc", *, rounds=0, sampler=None, **arguments):
        cases = [EvalCase(eval_id=i, conversation=[{"user_content": said(i)}]) for i in ids]
        criteria = {"lenient": 1, "strict": 1}
        custom = {name: {"code_config": {"name": f"weather_metrics.{name}"}} for name in criteria}
        optimizer = optimizer_for(
            "gepa-prompt",
            ScriptedModel(),
            max_metric_calls=len(ids) + rounds,
            reflection_minibatch_size=len(ids),
        )
        sampler = sampler or sampler_of(cases, criteria, custom)
        return Job(optimizer, agent or self.agent(), sampler, **{"concurrency": 1} | arguments)


def errors_of(done):
    return {case.id: case.error for case in done.receipt.cases if case.error}

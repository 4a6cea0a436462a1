"""A job scores agents as stock ADK does, and records as errored what is not a score."""

import json
import math
import sys

import pytest
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.evaluation.evaluator import EvalStatus, EvaluationResult, PerInvocationResult
from google.adk.plugins.global_instruction_plugin import GlobalInstructionPlugin
from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
from mcp import StdioServerParameters

from adk_runctx import Job, OptimizationFailedError
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import asyncio_only
from support.local_eval import local_sampler
from support.optimizers import nothing_left_running, optimizer_for, raising, scored, seed_agent
from support.provider import Answer
from support.tickets import (
    healthy,
    role_of,
    router,
    ticket_job,
    ticket_of,
    ticket_optimizer,
    ticket_sampler,
)

pytestmark = pytest.mark.anyio

MCP_SERVER = '''
try:
    from mcp.server.mcpserver import MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer
import anyio
server = MCPServer("rules")

@server.tool()
async def look_up(ticket: str) -> str:
    """Looks the rules up."""
    await anyio.sleep(0 if ticket == "v0" else 0.3)  # so that one case ends while others wait here
    return "RULE_a RULE_c"

server.run()
'''


def look_up(ticket: str) -> str:
    """Looks the rules up."""
    return "RULE_a RULE_c"


def over_mcp():
    server = StdioServerParameters(command=sys.executable, args=["-c", MCP_SERVER])
    return McpToolset(connection_params=StdioConnectionParams(server_params=server, timeout=60))


AGENTS = {
    "a tool": lambda: router(tools=[look_up]),
    "an MCP toolset": lambda: router(tools=[over_mcp()]),
    "a sub-agent": lambda: router(sub_agents=[LlmAgent(name="sub", instruction="RULE_a RULE_c")]),
}


def baselines(done):
    return {case.id: case.baseline for case in done.receipt.cases}


@pytest.mark.parametrize(
    ("anyio_backend", "has"), [*(("asyncio", has) for has in AGENTS), ("trio", "an MCP toolset")]
)
async def test_an_agent_scores_as_on_stock_adk(provider, has, anyio_backend):
    def answer(exchange):
        if role_of(exchange) != "agent" or "RULE" in exchange.text:
            return healthy(exchange)
        if has == "a sub-agent":
            return Answer(tool="transfer_to_agent", arguments={"agent_name": "sub"})
        return Answer(tool="look_up", arguments={"ticket": ticket_of(exchange)})

    provider.answer, expected = answer, {"v0": 1, "v1": 0, "v2": 1, "v3": 0}
    if anyio_backend == "asyncio" and has != "an MCP toolset":
        assert (await ticket_sampler().sample_and_score(AGENTS[has]())).scores == expected
    provider.exchanges.clear()
    done = await ticket_job(agent=AGENTS[has](), max_metric_calls=4).run()
    assert baselines(done) == expected
    assert provider.tally("gemini-agent")[0] == 8


@asyncio_only
async def test_a_simulated_user_and_its_judge_score_as_on_stock_adk(provider):
    def answer(exchange):
        if exchange.model == "gemini-user":
            return Answer("</finished>" if "Second" in exchange.text else "Second")
        return Answer(json.dumps({"is_valid": True}) if exchange.model == "gemini-judge" else "Yes")

    options = {"judge_model": "gemini-judge", "num_samples": 3}
    criterion = {"threshold": 1, "judge_model_options": options}
    sampler = local_sampler(
        1,
        {"conversation_scenario": {"starting_prompt": "Hi", "conversation_plan": "Say more."}},
        criteria={"per_turn_user_simulator_quality_v1": criterion},
        user_simulator_config={"model": "gemini-user"},
    )
    provider.answer = answer
    stock, asked = await sampler.sample_and_score(router()), provider.tally("gemini-judge")[0]
    done = await ticket_job(sampler=sampler, max_metric_calls=1).run()
    assert baselines(done) == stock.scores == {"validation0": 1}
    assert asked == 6
    assert provider.tally("gemini-judge")[0] - asked == 4


@asyncio_only
async def test_an_apps_plugins_take_part(provider):
    provider.answer = healthy
    app = App(name="app", root_agent=router(), plugins=[GlobalInstructionPlugin("RULE_d")])
    done = await ticket_job(app=app, max_metric_calls=12).run()
    assert [score for _, score in scored(done.result)] == [0.25, 0.5]


@asyncio_only
async def test_a_sampler_that_runs_cases_itself_is_told_that_the_app_is_unused(provider, caplog):
    provider.answer = healthy
    sampler = ticket_sampler()
    stock = type(sampler)

    class Own(stock):
        async def _evaluate_agent(self, *arguments):
            return await stock._evaluate_agent(self, *arguments)

    sampler.__class__ = Own
    app = App(name="app", root_agent=router())
    await ticket_job(app=app, sampler=sampler, max_metric_calls=1).run()
    assert caplog.text.count("plugins") == 1


@asyncio_only
async def test_the_search_ends_once_every_validation_case_passes(provider):
    provider.answer = healthy
    agent, sampler = router(instruction="RULE_a"), ticket_sampler(queues="aaaa")
    receipt = (await ticket_job(agent=agent, sampler=sampler, max_metric_calls=100).run()).receipt
    assert receipt.run.run_status == "completed"
    assert provider.tally("gemini-agent")[0] == 4
    assert "every validation case" in receipt.why


def only_a_status(metric, actual, expected, scenario):
    turns = [PerInvocationResult(actual_invocation=turn) for turn in actual]
    return EvaluationResult(overall_eval_status=EvalStatus.FAILED, per_invocation_results=turns)


def never_a_verdict(metric, actual, expected, scenario):
    raise RuntimeError


def with_metrics(monkeypatch, *functions):
    monkeypatch.setitem(sys.modules, "own_metrics", sys.modules[__name__])
    names = [function.__name__ for function in functions]
    custom = {name: {"code_config": {"name": f"own_metrics.{name}"}} for name in names}
    return ticket_sampler(
        eval_config={"criteria": dict.fromkeys(names, 1), "custom_metrics": custom}
    )


@asyncio_only
async def test_a_metric_may_give_only_a_status_and_another_none(provider, monkeypatch):
    provider.answer = healthy
    sampler = with_metrics(monkeypatch, never_a_verdict, only_a_status)
    receipt = (await ticket_job(sampler=sampler, max_metric_calls=4).run()).receipt
    assert receipt.baseline_score == 0
    assert receipt.errored_cases.baseline == 0
    assert receipt.cases_lacking_a_verdict.baseline == 4


@asyncio_only
async def test_an_agent_that_raises_twice_errors_its_case(provider):
    attempts = []

    def break_on_v1(callback_context):
        if "v1" in callback_context.user_content.parts[0].text:
            attempts.append(1)
            raise KeyError

    provider.answer = healthy
    done = await ticket_job(
        agent=router(before_agent_callback=break_on_v1), max_metric_calls=4
    ).run()
    assert [case.error for case in done.receipt.cases] == [None, "agent_raised", None, None]
    assert attempts == [1, 1]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@asyncio_only
async def test_a_score_that_is_not_finite_is_an_error_that_the_gain_leaves_out(bad):
    def score(agent, case):
        is_draft = "Draft" in agent.instruction
        return bad if case == "v1" and not is_draft else float(is_draft or case == "v2")

    optimizer = optimizer_for("gepa-prompt", ScriptedModel(), max_metric_calls=10)
    receipt = (await Job(optimizer, seed_agent(), ScriptedSampler(score)).run()).receipt
    assert receipt.baseline_score == 0.5
    assert receipt.best_score == 1
    assert receipt.cases[0].error == "bad_score"
    assert receipt.errored_cases.baseline == 1
    assert (receipt.gain.cases, receipt.gain.difference) == (1, 0)


async def test_a_samplers_own_error_fails_the_run(kind):
    sampler = ScriptedSampler(raising(KeyError("secret")))
    async with nothing_left_running():
        with pytest.raises(OptimizationFailedError) as stop:
            await Job(optimizer_for(kind, ScriptedModel()), seed_agent(), sampler).run()
    assert type(stop.value.__cause__) is KeyError
    why = stop.value.partial_result.receipt.why
    assert "KeyError" in why
    assert "secret" not in why


@asyncio_only
async def test_training_scores_are_called_that_once(provider, caplog):
    provider.answer = healthy
    job = Job(ticket_optimizer(), router(), ticket_sampler(validation_eval_set=None))
    receipt = (await job.run()).receipt
    assert receipt.score_basis == "training"
    assert receipt.best_score == 0.5
    assert caplog.text == ""
    assert sum("validation set" in note for note in receipt.notes) == 1

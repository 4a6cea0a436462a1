"""A failure of a toolset, a connection or another agent is never a score, although ADK hides it."""

import asyncio
import gc
import inspect
import json
import pickle
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import anyio
import google.adk
import httpx
import pytest
import uvicorn
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents.remote_a2a_agent import RemoteA2aAgent
from google.adk.code_executors import BaseCodeExecutor
from google.adk.code_executors.code_execution_utils import CodeExecutionResult
from google.adk.runners import InMemoryRunner
from google.adk.skills import Frontmatter, Skill
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
from google.adk.tools.skill_toolset import SkillToolset
from google.genai import types
from mcp import StdioServerParameters
from starlette.responses import Response

from adk_runctx import OptimizationFailedError
from adk_runctx._adk.evaluation.case_scope import CaseResult
from adk_runctx._adk.evaluation.watched_tree import watched_tree
from adk_runctx._adk.metering.agents import metered_tree
from adk_runctx._folder.database import Database
from adk_runctx._job.batches import case_timer
from adk_runctx._job.batches.job_sampler import JobSampler
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support import asyncio_only
from support.dependencies import SECRET, Weather, calling, errors_of
from support.optimizers import seed_agent

pytestmark = [pytest.mark.anyio, asyncio_only]


@pytest.fixture
def weather(monkeypatch):
    return Weather(monkeypatch)


def down(dependency, cases):
    return lambda what, case: what == dependency and case in cases


async def why_it_fails(job):
    with pytest.raises(OptimizationFailedError) as stop:
        await job.run()
    return stop.value.partial_result.receipt.why


def saved_cases(folder):
    with closing(sqlite3.connect(folder / "saved_work.sqlite")) as database:
        rows = database.execute("SELECT key, value FROM work").fetchall()
    return {key: json.loads(value) for key, value in rows if key.startswith("case:")}


def tool_errors(folder):
    return [case["had_a_tool_error"] for case in saved_cases(folder).values()]


async def test_a_toolset_that_is_down_for_the_seed_fails_the_run_by_name(weather):
    weather.is_down, job = down("toolset", "abc"), weather.job()
    why = await why_it_fails(job)
    assert "WeatherToolset at root.tools[0]" in why
    assert SECRET not in why
    weather.is_down = down("toolset", "")
    assert (await job.run()).receipt.baseline_score == 1 / 3


async def test_a_watched_agent_sends_the_requests_of_stock_adk(weather):
    def sent(agent):
        requests = agent.model.requests
        return [(each.config, [c.parts[0].text for c in each.contents]) for each in requests]

    stock, ours = weather.agent(), weather.agent()
    await InMemoryRunner(agent=stock).run_debug("a", quiet=True)
    await InMemoryRunner(agent=watched_tree(ours)).run_debug("a", quiet=True)
    assert len(sent(stock)) == 2
    assert sent(ours) == sent(stock)


@pytest.mark.parametrize(
    "outage", [httpx.ConnectError(SECRET), httpx.ReadTimeout(SECRET), 502, 503, 504], ids=repr
)
async def test_an_api_that_is_down_for_one_case_errors_it(weather, outage, tmp_path):
    weather.is_down, weather.outage = down("connection", "b"), outage
    assert errors_of(await weather.job(ids="ab", folder=tmp_path).run()) == {
        "b": "dependency_failed"
    }
    details = "".join(case["detail"] for case in saved_cases(tmp_path).values())
    assert "connection of WeatherToolset" in details
    assert SECRET not in details


@pytest.mark.parametrize("status", [404, 500])
async def test_another_http_error_is_part_of_the_conversation(weather, status, tmp_path):
    weather.is_down, weather.outage = down("connection", "b"), status
    assert errors_of(await weather.job(ids="ab", folder=tmp_path).run()) == {}
    assert tool_errors(tmp_path) == [False, True]


async def test_arguments_that_make_no_request_are_not_a_lost_connection(weather, tmp_path):
    """The client raises a `TypeError` for a header that is no text, for example."""
    weather.is_down, weather.outage = down("connection", "ab"), TypeError(SECRET)
    agent = weather.agent(tools=[weather.toolset()], on_tool_error_callback=lambda **_: {"a": 1})
    assert errors_of(await weather.job(agent, ids="ab", folder=tmp_path).run()) == {}
    assert tool_errors(tmp_path) == [True, True]


async def test_an_api_tool_outside_a_toolset_is_watched(weather):
    weather.is_down = down("connection", "abc")
    agent = weather.agent(tools=await weather.toolset().get_tools())
    assert "tool 'look_up'" in await why_it_fails(weather.job(agent))


async def test_with_no_control_one_failing_case_is_errored(weather):
    weather.is_down = down("connection", "abc")
    done = await weather.job(weather.agent(only="b")).run()
    assert errors_of(done) == {"b": "dependency_failed"}


async def test_with_no_control_two_failing_cases_fail_the_run(weather):
    weather.is_down = down("connection", "abc")
    assert "No case has worked" in await why_it_fails(weather.job(weather.agent(only="bc")))


async def test_a_case_that_does_not_use_the_connection_is_no_control(weather):
    calls = []
    weather.is_down = lambda what, case: what == "connection" and (calls.append(1) or calls[1:])
    assert "worked before" in await why_it_fails(weather.job(weather.agent(only="ac")))


@pytest.mark.parametrize("lasting", [False, True])
async def test_a_releases_saved_case_serves_as_a_control(weather, lasting, tmp_path):
    """Two cases fail, which with no control would fail the run."""
    await weather.job(folder=tmp_path, max_total_calls=2).run()
    ((key, case),) = saved_cases(tmp_path).items()
    with closing(Database(tmp_path / "saved_work.sqlite")) as database:
        new_fields = ("used", "failed_dependency", "had_a_tool_error")
        database.put(key, {name: case[name] for name in case if name not in new_fields})
    weather.is_down = down("connection", "abc" if lasting else "bc")
    job = weather.job(folder=tmp_path)
    if lasting:
        assert "WeatherToolset" in await why_it_fails(job)
    else:
        assert list(errors_of(await job.run())) == ["b", "c"]


async def test_a_connection_that_hangs_is_not_cleared_by_a_case_without_it(weather, monkeypatch):
    hung, began = [], asyncio.Condition()

    async def tick(seconds):
        """Time passes only while a request hangs."""
        async with began:
            await began.wait_for(lambda: hung)
        await anyio.lowlevel.checkpoint()

    async def hang(request):
        async with began:
            hung.append(request)
            began.notify_all()
        try:
            await anyio.sleep_forever()
        finally:
            hung.clear()

    monkeypatch.setattr(case_timer, "sleep", tick)
    weather.serve = hang
    job = weather.job(weather.agent(only="bc"), case_timeout=5)
    assert "connection of WeatherToolset" in await why_it_fails(job)


async def test_a_cut_off_answer_does_not_hide_a_toolset_that_is_down(weather):
    weather.is_down, agent = down("toolset", "abc"), weather.agent()
    agent.model = ScriptedModel(script=[reply("It is", finish_reason="MAX_TOKENS")] * 20)
    assert "WeatherToolset" in await why_it_fails(weather.job(agent))


async def test_a_skills_toolset_is_watched(weather):
    metadata = {"adk_additional_tools": ["look_up"]}
    about = Frontmatter(name="sky", description="Sky", metadata=metadata)
    skills = SkillToolset(
        skills=[Skill(frontmatter=about, instructions="Look up.")],
        additional_tools=[weather.toolset()],
    )
    call = types.Part.from_function_call(name="load_skill", args={"skill_name": "sky"})
    load = reply(content=types.Content(role="model", parts=[call]))
    agent = seed_agent(model=ScriptedModel(script=[load, "Done"] * 2), tools=[skills])
    weather.is_down = down("toolset", "a")
    assert "WeatherToolset" in await why_it_fails(weather.job(agent, ids="a"))


async def test_your_own_sampler_is_watched_if_it_runs_the_candidate(weather):
    async def score(agent, case):
        events = await InMemoryRunner(agent=agent).run_debug(case, quiet=True)
        return float("sunny" in events[-1].content.parts[0].text)

    weather.is_down = down("toolset", "b")
    done = await weather.job(sampler=ScriptedSampler(score, validation="abc")).run()
    assert errors_of(done) == {"b": "dependency_failed"}
    assert done.receipt.baseline_score == 2 / 3


@pytest.mark.parametrize(
    "tool",
    [
        lambda: SkillToolset(skills=[]),
        lambda: McpToolset(connection_params=StdioConnectionParams(server_params={"command": "x"})),
        lambda: AgentTool(RemoteA2aAgent(name="sky", agent_card="card.json")),
    ],
    ids=["skills", "an MCP toolset", "a remote agent"],
)
async def test_your_own_sampler_can_pickle_a_watched_agent(tool):
    seed = seed_agent(tools=[tool()])
    pickle.dumps(metered_tree(seed))
    agent = metered_tree(watched_tree(seed))
    assert pickle.loads(pickle.dumps(agent)).name == agent.name


async def test_a_discarded_copy_does_not_close_the_originals_toolset():
    closed = []

    class Closing(SkillToolset):
        def __del__(self):
            closed.append(True)

    seed = seed_agent(tools=[Closing(skills=[])])
    watched_tree(seed)
    gc.collect()
    assert closed == []


async def test_an_exception_in_a_single_turn_sub_agent_is_the_agents(weather):
    def look_up(request: str) -> str:
        """Looks the weather up."""
        return {"a": "sunny"}[request]

    sub = seed_agent(name="sub", mode="single_turn", model=calling("look_up"), tools=[look_up])
    done = await weather.job(weather.agent("sub", sub_agents=[sub]), ids="ab").run()
    assert errors_of(done) == {"b": "agent_raised"}


async def test_a_tools_error_is_counted_and_scored(weather, tmp_path):
    def look_up(request: str) -> dict:
        """Looks the weather up."""
        return {"a": {"error": None}, "b": {"status": "ERROR"}, "c": {"error": "No"}}[request]

    agent = weather.agent(tools=[look_up], on_tool_error_callback=lambda **_: {"try": "again"})
    assert errors_of(await weather.job(agent, ids="abcd", folder=tmp_path).run()) == {}
    assert tool_errors(tmp_path) == [False, True, True, True]


@pytest.mark.parametrize("failing", ["bc", "b"])
async def test_a_note_counts_the_tool_errors(weather, failing):
    """The tool fails only for the seed, and the rewrite gains the cases b and c."""

    def look_up(request: str) -> dict:
        """Looks the weather up."""
        is_seed = "Draft" not in agent.model.requests[-1].config.system_instruction
        return {"error": "Busy"} if is_seed and request in failing else {"weather": "sunny"}

    agent = weather.agent(tools=[look_up])
    notes = (await weather.job(agent, rounds=1).run()).receipt.notes
    (note,) = [each for each in notes if "tool answered" in each]
    assert f"{len(failing)} of the seed's cases and 0 of" in note


GKE, CLOUD_RUN = "code_executors/gke", "integrations/cloud_run/_cloud_run_sandbox"


@pytest.mark.parametrize(
    ("module", "stderr"),
    [
        (GKE, "Kubernetes API error:"),
        (GKE, "An unexpected executor error occurred:"),
        (CLOUD_RUN, "Unexpected error running sandbox:"),
    ],
)
async def test_a_code_executor_that_cannot_run_the_code_is_named(weather, module, stderr):
    """The real ones need a cluster, so this one only gives their words."""

    class Cluster(BaseCodeExecutor):
        def execute_code(self, *_):
            return CodeExecutionResult(stderr=f"{stderr} {SECRET}")

    source = Path(inspect.getfile(google.adk)).parent / f"{module}_code_executor.py"
    assert stderr in source.read_text(encoding="utf-8")
    model = ScriptedModel(script=["```python\nprint(1)\n```", "Done"] * 2)
    agent = seed_agent(model=model, code_executor=Cluster())
    assert "code executor Cluster" in await why_it_fails(weather.job(agent, ids="a"))


# The protocol by hand, since the SDK's server takes a second to import each time it starts.
MCP_SERVER = """
import json, os, sys
state = open(sys.argv[1]).read()
if state == "never starts":
    sys.exit(1)
tool = {"name": "look_up", "inputSchema": {"type": "object", "properties": {}}}
for line in sys.stdin:
    message = json.loads(line)
    method, params = message["method"], message.get("params") or {}
    answer = {"error": {"code": -32602, "message": "secret words"}}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "sky", "version": "1"}}
        answer = {"result": {"protocolVersion": params["protocolVersion"], **about}}
    elif method == "tools/list":
        answer = {"result": {"tools": [tool]}}
    elif method == "tools/call":
        case = params["arguments"]["request"]
        if state == "exits":
            os._exit(1)
        if case != "c":
            content = [{"type": "text", "text": "sunny"}]
            answer = {"result": {"content": content, "isError": case == "b"}}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
"""


@pytest.mark.parametrize(
    ("state", "named"), [("never starts", "toolset McpToolset"), ("exits", "connection of Mcp")]
)
async def test_an_mcp_server_that_is_fixed_gives_true_scores(weather, state, named, tmp_path):
    def job():
        arguments = ["-S", "-c", MCP_SERVER, str(tmp_path / "state")]
        server = StdioServerParameters(command=sys.executable, args=arguments)
        params = StdioConnectionParams(server_params=server, timeout=60)
        toolset = McpToolset(connection_params=params, tool_name_prefix="sky")
        return weather.job(weather.agent("sky_look_up", tools=[toolset]), folder=tmp_path / "job")

    (tmp_path / "state").write_text(state)
    assert named in await why_it_fails(job())
    (tmp_path / "state").write_text("fixed")
    done = await job().run()
    assert done.receipt.baseline_score == 1 / 3
    assert errors_of(done) == {}
    assert tool_errors(tmp_path / "job") == [False, True, True]  # The server's own errors.


class RemoteServer(uvicorn.Server):
    """Serves an agent over A2A. `fault` is the HTTP method that gets a 503, or "task"."""

    def __init__(self, port):
        self.fault, self.is_listening = None, asyncio.Event()
        self.card = f"http://127.0.0.1:{port}/.well-known/agent-card.json"
        script = [lambda _: RuntimeError(SECRET) if self.fault == "task" else "sunny"] * 20
        app = to_a2a(seed_agent(model=ScriptedModel(script=script)), host="127.0.0.1", port=port)

        async def gate(scope, receive, send):
            is_down = self.fault and scope.get("method") == self.fault
            await (Response(SECRET, 503) if is_down else app)(scope, receive, send)

        super().__init__(uvicorn.Config(gate, log_config=None, ws="none"))

    async def startup(self, sockets=None):
        await super().startup(sockets)
        self.is_listening.set()


@pytest.fixture
async def remote(monkeypatch, one_certificate):
    monkeypatch.setenv("SSL_CERT_FILE", str(one_certificate))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = RemoteServer(listener.getsockname()[1])
        serving = asyncio.create_task(server.serve([listener]))
        await server.is_listening.wait()
        yield server
        server.should_exit = True
        await serving


@pytest.mark.parametrize(
    ("fault", "place"), [("GET", "tool"), ("POST", "tool"), ("task", "tool"), ("POST", "sub-agent")]
)
async def test_a_remote_agent_that_is_fixed_gives_true_scores(weather, remote, fault, place):
    sky = RemoteA2aAgent(name="sky", agent_card=remote.card)
    if place == "tool":
        agent = weather.agent("sky", tools=[AgentTool(sky)])
    else:
        call = types.Part.from_function_call(name="transfer_to_agent", args={"agent_name": "sky"})
        transfer = reply(content=types.Content(role="model", parts=[call]))
        agent = seed_agent(model=ScriptedModel(script=[transfer] * 20), sub_agents=[sky])
    remote.fault, job = fault, weather.job(agent, ids="ab")
    why = await why_it_fails(job)
    assert "remote agent 'sky'" in why
    assert SECRET not in why
    remote.fault = None
    assert (await job.run()).receipt.baseline_score == 0.5


async def test_a_remote_agent_is_cleared_by_a_control_that_reaches_it(weather, remote):
    def break_for_some(tool, args, tool_context):
        remote.fault = None if args["request"] == "a" else "POST"

    tools = [AgentTool(RemoteA2aAgent(name="sky", agent_card=remote.card))]
    agent = weather.agent("sky", tools=tools, before_tool_callback=break_for_some)
    assert list(errors_of(await weather.job(agent).run())) == ["b", "c"]


async def test_data_that_is_not_keyed_by_id_is_all_kept():
    async def score(agent, example_set, ids, capture):
        def data(i):
            return {i: [i], "outputs": [i], "by_id": {i: 1}, "last": i, "model": "m"}

        return {i: CaseResult(data=data(i)) for i in ids}

    result = await JobSampler(ScriptedSampler(), score).sample_and_score(None, batch=["a", "b"])
    assert result.data == {
        "a": ["a"],
        "b": ["b"],
        "outputs": ["a", "b"],
        "by_id": {"a": 1, "b": 1},
        "last": ["a", "b"],
        "model": "m",
    }

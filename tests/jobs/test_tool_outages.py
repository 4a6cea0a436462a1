"""Tells the outage of a tool's service from the tool's own answer, for ADK's real tools."""

import inspect
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from google.adk.apps import App
from google.adk.code_executors import BaseCodeExecutor
from google.adk.memory import InMemoryMemoryService
from google.adk.plugins import ReflectAndRetryToolPlugin
from google.adk.skills import Frontmatter, Resources, Script, Skill
from google.adk.tools import load_web_page, preload_memory
from google.adk.tools.google_tool import GoogleTool
from google.adk.tools.mcp_tool import McpToolset, StreamableHTTPConnectionParams
from google.adk.tools.openapi_tool.auth.auth_helpers import token_to_scheme_credential
from google.adk.tools.skill_toolset import SkillToolset
from google.api_core import exceptions

from adk_runctx import OptimizationFailedError
from adk_runctx._adk.evaluation.case_scope import CaseScope
from adk_runctx._core.tool_errors import is_an_error
from adk_runctx.testing import ScriptedModel
from support import asyncio_only
from support.agents import calling
from support.dependencies import Weather
from support.optimizers import seed_agent

pytestmark = [pytest.mark.anyio, asyncio_only]

OUTAGE, FAILED_CALL = "an outage", "a failed call"


@pytest.fixture
def weather(monkeypatch):
    return Weather(monkeypatch)


@pytest.fixture
def what_happens(weather, monkeypatch):
    """Run two cases at once, of which "a" works. Return what the job makes of the case "b"."""
    results, finish = {}, CaseScope.finish

    def keep(scope, *arguments):
        finished = finish(scope, *arguments)
        results[scope.case_id] = finished[0]
        return finished

    async def run(agent, **settings):
        monkeypatch.setattr(CaseScope, "finish", keep)
        await weather.job(agent, ids="ab", concurrency=2, **settings).run()
        assert (results["a"].error, results["a"].failed_tool_calls) == (None, ())
        if results["b"].error:
            return OUTAGE if results["b"].error == "dependency_failed" else results["b"].error
        return FAILED_CALL if results["b"].failed_tool_calls else None

    return run


class McpHandler(BaseHTTPRequestHandler):
    """Gives the server's `failure` to the case "b", and to any request for resources."""

    def log_message(self, *_):
        pass

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        method, params = message["method"], message.get("params") or {}
        status, kind, answer = 200, "application/json", {"result": {"content": []}}
        if method == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "sky", "version": "1"}}
            answer = {"result": {"protocolVersion": params["protocolVersion"], **about}}
        elif method == "tools/list":
            answer = {"result": {"tools": [{"name": "look_up", "inputSchema": {"type": "object"}}]}}
        elif method == "resources/list" or params.get("arguments") == {"request": "b"}:
            status, kind, code = self.server.failure
            answer = code and {"error": {"code": code, "message": "No such city"}}
        elif method != "tools/call":
            answer = {"error": {"code": -32601, "message": "Method not found"}}
        body = (
            json.dumps({"jsonrpc": "2.0", "id": message.get("id"), **answer}) if answer else "<p>"
        )
        self.send_response(status if "id" in message else 202)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.fixture
def mcp_toolset(monkeypatch, one_certificate):
    monkeypatch.setenv("SSL_CERT_FILE", str(one_certificate))
    with ThreadingHTTPServer(("127.0.0.1", 0), McpHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def toolset(*failure, **options):
            server.failure = failure
            url = f"http://127.0.0.1:{server.server_port}/mcp"
            params = StreamableHTTPConnectionParams(url=url, timeout=60)
            return McpToolset(connection_params=params, **options)

        yield toolset
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "kind", "code", "expected"),
    [
        (200, "application/json", -32000, FAILED_CALL),
        (200, "application/json", -32001, FAILED_CALL),
        (400, "application/json", -32602, FAILED_CALL),
        (200, "text/html", None, OUTAGE),
        (200, "application/json", None, OUTAGE),
        (200, "text/event-stream", None, OUTAGE),
        (503, "application/json", -32000, OUTAGE),
        (429, "application/json", -32603, OUTAGE),
        (502, "text/html", None, OUTAGE),
    ],
)
async def test_an_mcp_server_behind_a_gateway(
    weather, what_happens, mcp_toolset, status, kind, code, expected
):
    assert await what_happens(weather.agent(tools=[mcp_toolset(status, kind, code)])) == expected


async def why_it_fails(job):
    with pytest.raises(OptimizationFailedError) as stop:
        await job.run()
    return str(stop.value)


async def test_mcp_resources_that_cannot_be_listed(weather, mcp_toolset):
    def job(status, code):
        toolset = mcp_toolset(status, "application/json", code, use_mcp_resources=True)
        return weather.job(weather.agent(tools=[toolset]), ids="a")

    assert "connection of McpToolset" in await why_it_fails(job(503, -32000))
    assert (await job(200, -32601).run()).receipt.cases[0].error is None  # It has none to list.


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (exceptions.ServiceUnavailable("Try later"), OUTAGE),
        (exceptions.DeadlineExceeded("Too slow"), OUTAGE),
        (exceptions.BadRequest("Syntax error"), FAILED_CALL),
    ],
)
async def test_a_tool_for_bigquery_or_the_like(weather, what_happens, error, expected):
    def look_up(request: str) -> str:
        if request == "b":
            raise error
        return "sunny"

    assert await what_happens(weather.agent(tools=[GoogleTool(look_up)])) == expected


@pytest.mark.parametrize(("signs_in", "expected"), [(True, OUTAGE), (False, FAILED_CALL)])
async def test_a_401_for_the_tools_own_credentials(weather, what_happens, signs_in, expected):
    weather.is_down, weather.outage = lambda what, case: (what, case) == ("connection", "b"), 401
    scheme, credential = token_to_scheme_credential("apikey", "header", "key", "dummy")
    options = {"auth_scheme": scheme, "auth_credential": credential} if signs_in else {}
    assert await what_happens(weather.agent(tools=[weather.toolset(**options)])) == expected


async def test_memory_that_cannot_be_preloaded(weather, what_happens, monkeypatch):
    search = InMemoryMemoryService.search_memory

    async def flaky(self, **arguments):
        if arguments["query"] == "b":
            raise ConnectionError
        return await search(self, **arguments)

    monkeypatch.setattr(InMemoryMemoryService, "search_memory", flaky)
    assert await what_happens(weather.agent(tools=[preload_memory])) == OUTAGE


async def test_the_code_executor_of_a_skill(weather):
    class Cluster(BaseCodeExecutor):
        def execute_code(self, *_):
            raise ConnectionError

    skill = Skill(
        frontmatter=Frontmatter(name="sky", description="Sky"),
        instructions="Run it.",
        resources=Resources(scripts={"go.py": Script(src="print(1)")}),
    )
    run = calling("run_skill_script", skill_name="sky", file_path="scripts/go.py")
    skills = SkillToolset(skills=[skill], code_executor=Cluster())
    agent = seed_agent(model=ScriptedModel(script=[run, "Done"] * 2), tools=[skills])
    assert "code executor Cluster" in await why_it_fails(weather.job(agent, ids="a"))


async def test_an_exception_that_a_plugin_answers_is_a_failed_call(weather, what_happens):
    class Soothing(ReflectAndRetryToolPlugin):
        async def on_tool_error_callback(self, **_):
            return {"advice": "Try again"}

    def look_up(request: str) -> str:
        return {"a": "sunny"}[request]

    agent = weather.agent(tools=[look_up])
    app = App(name="app", root_agent=agent, plugins=[Soothing()])
    assert await what_happens(agent, app=app) == FAILED_CALL


async def test_the_words_of_load_web_page_are_those_of_an_error():
    """The tool itself needs two more libraries."""
    words = "Failed to fetch url: "
    assert words in inspect.getsource(inspect.getmodule(load_web_page))
    assert is_an_error(words)

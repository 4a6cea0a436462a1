"""Plants secrets in errors, runs the command, and looks for them in all that comes out.

The models are simulated by a loopback server, behind ADK's real `LiteLlm`. The agent repeats each
error that a tool gives it. Its own requests are not searched, since ADK puts tools' results there.
"""

import json
import os
import random
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

from .harness import figure

SECRETS = {
    "a password in a tool's exception": "hunter2pass",
    "a URL's key in a tool's exception": "AIzaPlanted1",
    "a password in a tool's error result": "swordfish99",
    "a bearer token in a tool's error result": "eyJplanted.2",
    "a variable's value in a tool's error result": "planted-value-3",
    "a URL's key in a provider's error": "sk-planted4",
}
AGENT = '''
import os
from google.adk.agents import LlmAgent
from google.adk.models.lite_llm import LiteLlm

def look_up(kind: str) -> dict:
    """Looks an order up."""
    if kind == "raises":
        raise ConnectionError("postgres://app:hunter2pass@db/x, then /v1/orders?key=AIzaPlanted1")
    if kind == "reports":
        return {"error": "redis://:swordfish99@cache is down; sent Bearer eyJplanted.2"}
    if kind == "pads":
        return {"status": "error", "why": "x " * 1983 + os.environ["SHOP_API_KEY"]}
    return {"order": "late"}

root_agent = LlmAgent(
    name="shop", model=LiteLlm("openai/agent"), instruction="Help.", tools=[look_up]
)
'''
KINDS = ("works", "raises", "reports", "pads", "refused")
PARTS = {"train": "Where is", "validation": "What about", "test": "Please find"}
VARIANTS = {
    "feedback": (),
    "no feedback, at debug level": ("--no-feedback", "--log-level", "debug"),
    "an agent's steps, at info level": ("--target", "helper", "--log-level", "info"),
}
# The root then asks `helper`, whose steps a reflection reads.
TREE = """
from google.adk.tools.agent_tool import AgentTool
helper = root_agent.clone(update={"name": "helper"})
root_agent = root_agent.clone(update={"tools": [AgentTool(helper)]})
"""


class Models(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        request = json.loads(text)
        self.server.requests.append((request["model"], text))
        message = self.answer(request)
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        usage = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
        body = {"id": "reply", "model": request["model"], "choices": [choice], "usage": usage}
        refusal = {"error": {"message": "Rejected https://gateway.test/chat?key=sk-planted4"}}
        data = json.dumps(body if message else refusal).encode()
        self.send_response(200 if message else 400)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def answer(self, request):
        last, noise = request["messages"][-1], self.server.random.random()
        said = last["content"]
        if request["model"] == "rewriter":
            return {"content": f"```\nBe brief. Draft {noise:.3f}\n```"}
        if request["model"] == "judge":
            verdict = "valid" if "late" in said[-600:] and noise < 0.9 else "invalid"
            return {"content": json.dumps({"is_the_agent_response_valid": verdict})}
        if last["role"] == "tool":
            aside = " Its password is swordfish99." if "swordfish99" in said else ""
            return {"content": f"The tool said {said}{aside}"}
        tool, kind = request["tools"][0]["function"]["name"], said.split()[-1]
        if kind == "refused" and tool == "look_up":
            return None
        arguments = json.dumps({"kind": kind} if tool == "look_up" else {"request": said})
        call = {
            "id": "call",
            "type": "function",
            "function": {"name": tool, "arguments": arguments},
        }
        return {"tool_calls": [call]}


def in_a_new_process(arguments, environment):
    command = [sys.executable, "-m", "adk_runctx", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def outputs(folder, flags, run=in_a_new_process):
    """Run a job, `report` and `show`. Return the text of each place that they wrote to."""
    (folder / "shop").mkdir()
    (folder / "shop" / "agent.py").write_text(AGENT + TREE * ("--target" in flags))
    rows = [
        f"{p}_{k},{p},{asks} the order that {k},Soon\n" for p, asks in PARTS.items() for k in KINDS
    ]
    (folder / "cases.csv").write_text("id,split,input,expected\n" + "".join(rows))
    job, page = folder / "job", folder / "page.html"
    config = {"reflection_minibatch_size": len(KINDS), "run_dir": str(job / "gepa")}
    (folder / "optimizer.json").write_text(json.dumps(config))
    optimize = [
        *("optimize", folder / "shop", "--cases", folder / "cases.csv", "--output-dir", job),
        *("--optimizer-config-file-path", folder / "optimizer.json", "--rounds", 1),
        *("--optimizer-model", "openai/rewriter", "--judge-model", "openai/judge"),
        *("--metric", "final_response_match_v2", *flags),
    ]
    shows = [["show", job, f"validation_{kind}"] for kind in KINDS]
    with ThreadingHTTPServer(("127.0.0.1", 0), Models) as server:
        server.requests, server.random = [], random.Random(0)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {
            "OPENAI_API_BASE": f"http://127.0.0.1:{server.server_port}",
            "OPENAI_API_KEY": "dummy",
            "SHOP_API_KEY": "planted-value-3",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "NO_GCE_CHECK": "true",
            "NO_PROXY": "127.0.0.1",
        }
        try:
            # The later commands do not know the variable, so they show what was saved.
            ran = [run(optimize, environment)]
            ran += [
                run(each, {}) for each in (["report", job, "--html", page, "--answers"], *shows)
            ]
        finally:
            server.shutdown()
    assert not any(status for status, _ in ran), ran
    files = (
        path.read_bytes().decode(errors="replace") for path in job.rglob("*") if path.is_file()
    )
    places = {"streams": "".join(text for _, text in ran), "files": "".join(files)}
    for model in ("agent", "rewriter", "judge"):
        places[model] = "".join(text for name, text in server.requests if name == model)
    return places | {"page": page.read_text(encoding="utf-8")}


def secrets_in(text):
    """Name the secrets of which `text` has the start, since a cut may have split one."""
    return [name for name, secret in SECRETS.items() if secret[:9] in text]


def measure():
    found, masked = Counter(), Counter()
    for flags in VARIANTS.values():
        with TemporaryDirectory() as folder:
            for place, text in outputs(Path(folder), flags).items():
                found[place] += len(secrets_in(text))
                masked[place] += "***" in text
    del found["agent"], masked["agent"]
    for place in found:
        where = f"requests to the {place}" if place in ("rewriter", "judge") else f"the {place}"
        yield figure(f"secrets in {where}", "", [found[place]], at_most=0)
    reached = [min(masked.values())]
    yield figure(
        "jobs whose errors reached each of those, masked", "", reached, at_least=len(VARIANTS)
    )

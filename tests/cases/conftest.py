import json
import os
import sys
from unittest import mock

import pytest

from adk_runctx import load_project
from adk_runctx._cases import agents

AGENT = """
from google.adk.agents import LlmAgent
root_agent = LlmAgent(name="root", model="gemini-2.5-flash", instruction={})
"""


class Folder:
    """An agent's folder with two eval sets and a sampler config."""

    def __init__(self, path, files):
        self.path = path
        self.config = {
            "app_name": path.name,
            "train_eval_set": "train",
            "validation_eval_set": "validation",
            "eval_config": {"criteria": {"response_match_score": 1}},
        }
        for name in ("train", "validation"):
            self.write(f"{name}.evalset.json", [{"name": name, "data": [{"query": name}]}])
        for name, text in files.items():
            self.write(name, text)

    def write(self, name, content):
        """In a text, `AGENT(expression)` on the last line defines a root with that instruction."""
        text = content if isinstance(content, str) else json.dumps(content)
        code, defines_agent, instruction = text.partition("AGENT")
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(code + AGENT.format(instruction) if defines_agent else text)

    async def load(self, **options):
        self.write("sampler.json", self.config)
        return await load_project(self.path, self.path / "sampler.json", **options)


@pytest.fixture
def anyio_backend():
    """Only `get_agent_async` makes loading depend on the backend."""
    return "asyncio"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(agents, "_added_to_path", list(agents._added_to_path))  # It tracks those.

    def make(files=None, name="shop"):
        return Folder(tmp_path / name, {"agent.py": "AGENT('seed')"} if files is None else files)

    with mock.patch.dict(os.environ):
        yield make


@pytest.fixture
def load(folder, monkeypatch):
    """Load a file of cases, for an agent whose model is the given Python expression.

    With `None` as its `content`, the file is already there.
    """
    monkeypatch.setenv("GOOGLE_API_KEY", "dummy")

    async def load(content, name="cases.csv", model="'gemini-a'", files=(), **options):
        code = "from google.adk.agents import LlmAgent\nfrom support.clients import client_for\n"
        code += f"root_agent = LlmAgent(name='root', model={model}, instruction='Help.')"
        cases = {} if content is None else {f"../{name}": content}
        made = folder({"agent.py": code, **cases, **dict(files)})
        return await load_project(made.path, cases=name, **options)

    return load

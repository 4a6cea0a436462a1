"""Any folder that `adk run` or `adk optimize` takes is loaded, once, and as itself."""

import importlib
import os
import sys

import pytest

pytestmark = pytest.mark.anyio

INIT = {"__init__.py": "from . import agent"}
PROMPT = {"words.py": "TEXT = 'seed'"}
YAML = "name: root\nmodel: gemini-2.5-flash\ninstruction: seed\n"
COUNT_RUNS = "import os; os.environ['RUNS'] = os.environ.get('RUNS', '') + 'x'\n"
WITH_SUB_AGENT = """
from google.adk.agents import LlmAgent
from {} import sub
root_agent = LlmAgent(name="root", model="gemini-2.5-flash", instruction="seed", sub_agents=[sub])
"""
SUB_AGENT = "from google.adk.agents import LlmAgent; sub = LlmAgent(name='sub', instruction={!r})"
MADE_LATER = """
import asyncio
from google.adk.agents import LlmAgent
async def get_agent_async():
    await asyncio.sleep(0.001)
    return LlmAgent(name="root", model="gemini-2.5-flash", instruction="seed"), None
"""
LAYOUTS = {
    "usual": INIT | {"agent.py": "AGENT('seed')"},
    "no init": PROMPT | {"agent.py": "from .words import TEXT\nAGENT(TEXT)"},
    "empty init": {"__init__.py": "", "agent.py": "AGENT('seed')"},
    "init alone": {"__init__.py": "AGENT('seed')"},
    "yaml": {"root_agent.yaml": YAML},
    "async": INIT | {"agent.py": MADE_LATER},
    "as agent": INIT | PROMPT | {"agent.py": "from agent.words import TEXT\nAGENT(TEXT)"},
    "flat": PROMPT | {"agent.py": "from words import TEXT\nAGENT(TEXT)"},
    "flat init": {"__init__.py": "from agent import root_agent", "agent.py": "AGENT('seed')"},
}


@pytest.mark.parametrize("name", ["shop", "my-shop", "shop.v2", "json", "agent"])
@pytest.mark.parametrize(
    ("anyio_backend", "layout"), [*(("asyncio", layout) for layout in LAYOUTS), ("trio", "async")]
)
async def test_a_folder_loads_and_its_code_runs_once(folder, layout, name):
    files = dict(LAYOUTS[layout])
    if (layout, name) == ("flat init", "agent"):
        pytest.skip("this package imports itself, and neither command takes it")
    if "agent.py" in files:
        files["agent.py"] = COUNT_RUNS + files["agent.py"]
    json = sys.modules["json"]
    project = await folder(files, name).load()
    assert project.agent.instruction == "seed"
    assert project.app is None
    assert os.environ.get("RUNS") == ("x" if "agent.py" in files else None)
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("module", "file"),
    [("shop.sub", "sub.py"), (".sub", "sub.py"), ("sub", "sub.py"), ("beside", "../beside.py")],
)
async def test_each_load_gives_new_agents_from_its_own_folder(folder, module, file):
    files = INIT | {"agent.py": WITH_SUB_AGENT.format(module)}
    made = {at: folder(files | {file: SUB_AGENT.format(at)}, f"{at}/shop") for at in "ab"}
    subs = [(await made[at].load()).agent.sub_agents[0] for at in "aaba"]
    assert [sub.instruction for sub in subs] == list("aaba")
    assert len(set(map(id, subs))) == 4


async def test_a_folder_that_another_imports_is_not_shared_with_an_earlier_load(folder):
    inner = await folder({"agent.py": SUB_AGENT.format("sub") + "\nroot_agent = sub"}).load()
    outer = await folder({"agent.py": WITH_SUB_AGENT.format("shop.agent")}, "mall").load()
    assert outer.agent.sub_agents[0].instruction == "sub"
    assert inner.agent.parent_agent is None


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("uses_it", "uses_it import TEXT", "library"),
        ("hides_it", "hides_it.words import TEXT", "seed"),
    ],
)
async def test_a_folder_may_be_named_like_a_library(folder, tmp_path, name, line, expected):
    (tmp_path / "libraries").mkdir()
    (tmp_path / "libraries" / f"{name}.py").write_text("TEXT = 'library'")
    sys.path.append(str(tmp_path / "libraries"))
    made = folder(INIT | PROMPT | {"agent.py": f"from {line}\nAGENT(TEXT)"}, name)
    assert [(await made.load()).agent.instruction for _ in "12"] == [expected] * 2


@pytest.mark.parametrize("init", ["", "from .agent import root_agent", "from .agent import app"])
async def test_an_app_comes_with_its_root(folder, init):
    code = "from google.adk.apps import App\nfrom .root import root_agent\n"
    code += "app = App(name='shop', root_agent=root_agent)"
    files = {"__init__.py": init, "agent.py": code, "root.py": "AGENT('seed')"}
    project = await folder(files).load()
    assert project.app.name == "shop"
    assert project.app.root_agent == project.agent


@pytest.mark.parametrize(
    ("root", "kind"),
    [
        ("SequentialAgent(name='all', sub_agents=[step])", "SequentialAgent"),
        ("Workflow(name='all', edges=[('START', step)])", "Workflow"),
        ("step", "LlmAgent"),
    ],
)
async def test_the_root_may_be_of_any_kind(folder, root, kind):
    code = (
        "from google.adk.agents import SequentialAgent\nfrom google.adk.workflow import Workflow\n"
    )
    code += f"from .step import root_agent as step\nroot_agent = {root}"
    project = await folder({"agent.py": code, "step.py": "AGENT(lambda _: 'seed')"}).load()
    assert type(project.agent).__name__ == kind


@pytest.mark.parametrize("module", ["agent.agent", "shop.agent", "agent.metrics", "metrics"])
async def test_a_metric_is_that_of_the_folder_just_loaded(folder, module):
    for at in "ab":
        metric = f"def fn(): return {at!r}\n"
        files = {"agent.py": f"{COUNT_RUNS}{metric}AGENT('seed')", "metrics.py": metric}
        made = folder(files, f"{at}/shop")
        made.config["eval_config"] = {
            "criteria": {"of_the_folder": 1},
            "custom_metrics": {"of_the_folder": {"code_config": {"name": f"{module}.fn"}}},
        }
        await made.load()
        assert importlib.import_module(module).fn() == at
    assert os.environ["RUNS"] == "xx"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_each_folder_gets_its_own_dotenv_and_set_variables_win(folder, encoding):
    os.environ["SET"] = "shell"
    for at in "ab":
        made = folder({"agent.py": "from os import environ as e\nAGENT(e['OWN'] + e['SET'])"}, at)
        (made.path / ".env").write_text(f"OWN={at}é\nSET=file\n", encoding=encoding)
        assert (await made.load()).agent.instruction == f"{at}éshell"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "is not an agent folder"),
        ({"agent.py": "root_agent = 3"}, "an agent named root_agent"),
        ({"agent.py": "import nonesuch"}, "No module named 'nonesuch'"),
        ({"agent.py": "raise SystemExit(1)"}, "SystemExit"),
        ({"root_agent.yaml": "name: [\n"}, "cannot load the agent"),
    ],
)
async def test_a_broken_folder_is_a_value_error_and_loads_once_fixed(folder, files, expected):
    made = folder(files)
    with pytest.raises(ValueError, match=expected):
        await made.load()
    made.write("agent.py", "AGENT('fixed')")
    assert (await made.load()).agent.instruction == "fixed"


async def test_an_app_that_the_package_builds_around_its_agent_is_used(folder):
    init = """from google.adk.apps import App
from .agent import root_agent
app = App(name="shop", root_agent=root_agent)"""
    project = await folder({"__init__.py": init, "agent.py": "AGENT('seed')"}).load()
    assert project.app.root_agent is project.agent


async def test_a_folder_with_no_init_can_read_its_own_resources(folder):
    code = "from importlib.resources import files\nAGENT((files('shop') / 'p.txt').read_text())"
    assert (await folder({"agent.py": code, "p.txt": "seed"}).load()).agent.instruction == "seed"

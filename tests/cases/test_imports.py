"""What a run imports. Each test has a new interpreter."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_agent"
LIBRARIES = {
    "agentplatform",
    "vertexai",
    "google.cloud.aiplatform",
    "pandas",
    "rouge_score",
    "nltk",
    "openpyxl",
}


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("metric", "needed"),
    [("exact_match", set()), ("response_match_score", {"rouge_score", "nltk"})],
)
def test_a_run_loads_only_the_libraries_of_its_metrics(tmp_path, metric, needed):
    rows = (EXAMPLE / "cases.csv").read_text().splitlines()[:20]
    (tmp_path / "cases.csv").write_text("\n".join(rows))
    *_, modules = python(
        "import sys; from adk_runctx._cli import run; assert run() == 0; print(*sys.modules)",
        *("optimize", EXAMPLE, "--cases", tmp_path / "cases.csv", "--metric", metric),
        *("--rounds", 1, "--output-dir", tmp_path / "out"),
    )
    assert LIBRARIES.intersection(modules.split()) == needed


SERVICE = """
import asyncio, os, sys, threading
from types import ModuleType, SimpleNamespace
import adk_runctx

def load(metric):
    cases = os.path.join(sys.argv[1], "cases.csv")
    return asyncio.run(adk_runctx.load_project(sys.argv[1], cases=cases, metrics=[metric]))

thread = threading.Thread(target=__import__, args=["pandas"])
thread.start()
load("exact_match")
thread.join()
assert "vertexai" not in sys.modules

import agentplatform, pandas, vertexai
assert {type(each) for each in (agentplatform, pandas, vertexai)} == {ModuleType}

def evaluate(dataset, metrics):
    assert type(dataset.eval_dataset_df) is pandas.DataFrame
    return SimpleNamespace(summary_metrics=[SimpleNamespace(mean_score=1.0)], eval_case_results=[])

# The hosted service is simulated.
agentplatform.Client = lambda **_: SimpleNamespace(evals=SimpleNamespace(evaluate=evaluate))
os.environ["GOOGLE_API_KEY"] = "none"
project = load("safety_v1")
batch = project.sampler.get_validation_example_ids()[:2]
print(*asyncio.run(project.sampler.sample_and_score(project.agent, batch=batch)).scores.values())
"""


def test_a_service_gets_the_real_libraries_and_a_hosted_metric_uses_them():
    assert python(SERVICE, EXAMPLE) == ["1.0 1.0"]


@pytest.mark.anyio
async def test_a_missing_library_of_a_metric_is_named_before_any_case_runs(folder, monkeypatch):
    await folder().load()
    monkeypatch.setitem(sys.modules, "rouge_score.rouge_scorer", None)
    with pytest.raises(ImportError, match=r"'cli' extra.*rouge_score"):
        await folder().load()


REFUSALS = """
import asyncio, sys, adk_runctx
for options in eval(sys.argv[1]):
    try:
        asyncio.run(adk_runctx.load_project("shop", **options))
    except ValueError as error:
        print(error)
assert not {"google.adk", "google.genai"} & sys.modules.keys()
"""


def test_mistakes_in_paths_and_tables_are_reported_before_adk_is_imported(folder):
    made = folder()
    made.write("good.csv", "input,expected\nHi,Hello\n")
    made.write("columns.csv", "ticket,team\nHi,Hello\n")
    made.write("gap.csv", "input,expected\nHi,Hello\n,Bye\n")
    made.write("broken.jsonl", '{"input": "Hi"}\n{"input"\n')
    made.write("columns.jsonl", '{"ticket": "Hi"}\n')
    made.write("context.csv", "input,context,expected\nHi,a,Hello\n")
    made.write("chat.jsonl", '{"messages": [{"role": "robot", "content": "Hi"}]}')
    made.write("broken.xlsx", "PK")
    made.write("../typo.json", made.config | {"train_eval_set": "trian"})
    mistakes = {
        "'nowhere.csv' not found": {"cases": "nowhere.csv"},
        "'other.csv' not found": {"cases": "good.csv", "test_eval_set": "other.csv"},
        "cannot read nowhere.json": {"sampler_config": "nowhere.json"},
        "did you mean 'train'?": {"sampler_config": "typo.json"},
        "columns.csv has no column": {"cases": "columns.csv"},
        "columns.jsonl has no column": {"cases": "columns.jsonl"},
        "row 3 has no 'input'": {"cases": "gap.csv"},
        "row 2 is not valid JSON": {"cases": "broken.jsonl"},
        "may be part of the question": {"cases": "context.csv"},
        "has the role 'robot'": {"cases": "chat.jsonl"},
        "cannot be read as a workbook": {"cases": "broken.xlsx"},
        "the split '50/60'": {"cases": "good.csv", "split": "50/60"},
    }
    for words, refusal in zip(mistakes, python(REFUSALS, list(mistakes.values())), strict=True):
        assert words in refusal

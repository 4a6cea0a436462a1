"""Projects that `adk optimize` or `AgentEvaluator` can run, run as they are."""

import json
import re

import pytest

from support.command import resume_arguments

QUICK = ("--max-model-calls", "0")  # The seed is scored, and then the run stops with status 3.


def turn(query, reference):
    return {"query": query, "expected_tool_use": [], "reference": reference}


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))


@pytest.fixture
def scored(cli, project):
    def run():
        done = cli(*project.arguments(*QUICK))
        assert done.status in (0, 3), done.err
        done.baselines = {case["id"]: case["baseline"] for case in project.receipt()["cases"]}
        # Under pytest, Python's own warnings about ADK's code are shown too.
        lines = [line for line in done.err.splitlines() if not re.search(r"\.py:\d+: ", line)]
        done.warnings = [line for line in lines if line.startswith("warning")]
        return done

    return run


def test_a_matchers_own_option_and_a_schema_need_no_warning(scored, project):
    matcher = {"default_matcher": {"type": "numeric", "tolerance": 0.1}}
    criteria = {
        "response_match_score": 1,
        "tool_parameter_match": {"threshold": 1, "args_matcher": matcher},
    }
    project.edit(project.sampler, eval_config={"criteria": criteria}, **{"$schema": "x.json"})
    assert [line for line in scored().warnings if "key" in line] == []


def test_a_registered_evaluator_may_read_keys_of_its_own(scored, project, monkeypatch):
    from google.adk.evaluation.metric_evaluator_registry import DEFAULT_METRIC_EVALUATOR_REGISTRY

    registry = DEFAULT_METRIC_EVALUATOR_REGISTRY
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))
    project.add_to_agent("""
from google.adk.evaluation import eval_metrics as m, evaluator as e, metric_evaluator_registry as r

class Mine(e.Evaluator):
    def __init__(self, eval_metric):
        self.score = eval_metric.criterion.thresholds[0]

    def evaluate_invocations(self, actual_invocations, *args, **kwargs):
        passed = e.EvalStatus.PASSED
        each = [e.PerInvocationResult(actual_invocation=a, score=self.score, eval_status=passed)
                for a in actual_invocations]
        return e.EvaluationResult(
            overall_score=self.score, overall_eval_status=passed, per_invocation_results=each)

scale = m.MetricValueInfo(interval=m.Interval(min_value=0, max_value=1))
info = m.MetricInfo(metric_name="mine", description="", metric_value_info=scale)
r.DEFAULT_METRIC_EVALUATOR_REGISTRY.register_evaluator(info, Mine)
""")
    project.edit(
        project.sampler, eval_config={"criteria": {"mine": {"threshold": 1, "thresholds": [1]}}}
    )
    done = scored()
    assert set(done.baselines.values()) == {1}
    assert done.warnings == []


def test_a_strange_or_repeated_key_is_only_warned_of(scored, project):
    project.optimizer.write_text(
        '{"optimizer_model": "x", "optimizer_model": "simulated", "owner": "us", '
        '"max_metric_calls": 0}'
    )
    first, second = scored().warnings
    assert "'optimizer_model' is given twice" in first
    assert "unknown key 'owner'" in second


@pytest.mark.parametrize(
    ("code", "warnings"),
    [
        ("litellm.api_key = 'k'; root_agent.model = LiteLlm('openai/a')", 0),
        (
            "root_agent.model = LiteLlm('anthropic/a', custom_llm_provider='openai', api_key=None)",
            0,
        ),
        ("root_agent.sub_agents = [LlmAgent(name='sub', model='anthropic/claude-x')]", 1),
        ("root_agent.sub_agents = [LlmAgent(name='sub', model='nonesuch')]", 1),
    ],
)
def test_a_key_that_may_not_be_needed_stops_nothing(
    scored, project, provider, monkeypatch, code, warnings
):
    litellm = pytest.importorskip("litellm")
    monkeypatch.setattr(litellm, "api_key", None)
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    if "litellm.api_key" in code:
        monkeypatch.delenv("OPENAI_API_KEY")
    project.add_to_agent(f"import litellm; from google.adk.models.lite_llm import LiteLlm; {code}")
    done = scored()
    ours = [
        line
        for line in done.warnings
        if line.startswith(("warning: the model of", "warning: model"))
    ]
    assert len(done.baselines) == 12, done.warnings
    assert len(ours) == warnings, done.warnings


def test_a_variable_in_dotenv_expands_as_in_adk(scored, project, monkeypatch):
    (project.dir / ".env").write_text("MODEL=file\nUSE=${MODEL}\n")
    monkeypatch.setenv("MODEL", "shell")
    project.add_to_agent("import os; print('got', os.environ['MODEL'], os.environ['USE'])")
    assert "got shell file" in scored().err


def test_the_agent_is_scored_with_its_apps_plugins(scored, project):
    project.add_to_agent("""
from google.adk.apps import App
from google.adk.plugins.global_instruction_plugin import GlobalInstructionPlugin

rule = GlobalInstructionPlugin('Send tickets that mention "password" to accounts.')
app = App(name="ticket_router", root_agent=root_agent, plugins=[rule])
""")
    assert sum(scored().baselines.values()) == 1


def test_a_case_with_an_empty_app_name_runs(cli, project):
    case = {"name": "odd", "data": [turn("Hi", "general")], "initial_session": {"state": {"a": 1}}}
    write(project.dir / "validation.evalset.json", [case])
    assert cli(*project.arguments()).status == 0
    assert project.receipt()["baseline_score"] == 1


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("validation", "validation.evalset.json"),
        ("validation.test.json", "validation.test.json"),
        ("../eval/validation.test.json", "../eval/validation.test.json"),
        ("eval/validation.test.json", "../eval/validation.test.json"),  # from the current folder
    ],
)
def test_a_list_of_turns_is_one_conversation(scored, project, name, file):
    write(project.dir / file, [turn("Hi", "general"), turn("Hello", "general")])
    project.edit(project.sampler, validation_eval_set=name)
    assert scored().baselines == {"validation": 1}


def test_a_folder_of_test_files_is_one_set_and_resumes(cli, scored, project):
    newer = json.loads((project.dir / "validation.evalset.json").read_text())
    newer["eval_cases"][1:] = newer["eval_cases"][:1]  # the same id twice
    write(project.dir / "checks" / "newer.test.json", newer)
    write(project.dir / "checks" / "deep" / "hi.test.json", [turn("Hi", "general")])
    write(project.dir / "checks" / "test_config.json", {})
    (project.dir / "checks" / "._hi.test.json").write_bytes(b"\0\5")
    project.edit(project.sampler, validation_eval_set="checks")
    first = newer["eval_cases"][0]["eval_id"]
    assert scored().baselines == {"deep/hi": 1, f"newer/{first}": 0, f"newer/{first}#2": 0}
    spent = project.receipt()["root"]
    assert cli(*project.arguments(*QUICK, "--resume")).status == 3
    assert project.receipt()["root"] == spent


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([{"reference": "a"}], "turn 1: query: Field required"),
        ([turn("a", "b"), {"query": "a", "refrence": "b"}], "did you mean 'reference'?"),
        ([{"query": "a", "expected_tool_use": [{"tool_name": "t"}]}], "tool_input: Field required"),
        ([3], "turn 1: top level"),
        ([{"data": []}], "case 1: name: Field required"),
    ],
)
def test_a_mistake_in_a_test_file_is_named(cli, project, turns, expected):
    write(project.dir / "bad.test.json", turns)
    project.edit(project.sampler, train_eval_set="bad.test.json")
    done = cli(*project.arguments())
    assert done.status == 2
    assert "bad.test.json" in done.err
    assert expected in done.err


@pytest.mark.parametrize("files", ["eval sets", "test files"])
@pytest.mark.parametrize("config", [None, "nowhere.json", "optimizer_config.json"])
def test_the_minimal_sampler_config_in_a_message_runs(cli, scored, project, files, config):
    if files == "test files":
        for name in ("train", "validation"):
            (project.dir / f"{name}.evalset.json").unlink()
            write(project.dir.parent / "eval" / name / f"{name}.test.json", [turn("Hi", "general")])
    flags = [] if config is None else ["--sampler-config-file-path", project.dir / config]
    done = cli("optimize", project.dir, *flags)
    assert done.status == 2
    project.sampler.write_text(re.search(r"for this agent: (.*)", done.err)[1])
    assert next(iter(scored().baselines)).startswith("validation")


def test_another_path_to_the_training_set_is_still_the_training_set(scored, project):
    write(project.dir / "evals" / "hi.test.json", [turn("Hi", "general")])
    project.edit(project.sampler, train_eval_set="evals", validation_eval_set="./evals/")
    assert scored().baselines == {"hi": 1}
    assert project.receipt()["score_basis"] == "training"


def test_validation_cases_that_are_training_cases_too_are_warned_of(scored, project):
    write(project.dir / "evals" / "train" / "hi.test.json", [turn("Hi", "general")])
    write(project.dir / "evals" / "hello.test.json", [turn("Hello", "general")])
    project.edit(project.sampler, train_eval_set="evals/train", validation_eval_set="evals")
    (warning,) = scored().warnings
    assert re.search("1 of .*2 validation.*'train/hi'.*training", warning)


def test_an_id_can_be_selected_as_a_report_shows_it(scored, project):
    for name in ("a/one", "b/one", "b/two"):
        write(project.dir / f"{name}.test.json", [turn(name, "general")])
    sets = {"train_eval_set": "a", "validation_eval_set": "b"}
    project.edit(project.sampler, **sets, validation_eval_case_ids=["b/one"])
    assert scored().baselines == {"b/one": 1}


def test_a_path_is_suggested_as_seen_from_the_current_folder(cli, project):
    write(project.dir.parent / "evals" / "train" / "hi.test.json", [turn("Hi", "general")])
    project.edit(project.sampler, train_eval_set="evals/trian")
    assert "did you mean 'evals/train'?" in cli(*project.arguments()).err


def test_the_log_says_why_a_case_failed_only_if_asked(cli, project):
    write(project.dir / "v.test.json", [turn("Hi", "general"), turn("My card", "billing")])
    project.edit(project.sampler, validation_eval_set="v.test.json")
    assert "answered" not in cli(*project.arguments("--estimate", "--output-dir", "quiet")).err
    lines = cli(*project.arguments("--estimate", "--log-level", "info")).err.splitlines()
    assert [line for line in lines if line.startswith("info: case")] == [
        "info: case 'v' failed in turn 2: response_match_score is 0. "
        "The agent called no tool, and answered 'general'"
    ]


def test_an_agent_that_raises_is_named_and_a_resume_is_said_to_keep_it(cli, project):
    project.add_to_agent("""
def trip(llm_request, **_):
    if llm_request.contents[-1].parts[0].text == "Boom":
        raise KeyError("order")
root_agent.before_model_callback = trip
""")
    for text in ("Hi", "Boom"):
        write(project.dir / "v" / f"{text}.test.json", [turn(text, "general")])
    project.edit(project.sampler, validation_eval_set="v")
    done = cli(*project.arguments(*QUICK))
    assert "KeyError" in done.err
    assert "new folder" in done.out


def test_a_failed_run_says_how_to_resume(cli, project):
    project.add_to_agent("root_agent.before_model_callback = lambda **_: 1 / 0")
    done = cli(*project.arguments())
    assert done.status == 1
    assert resume_arguments(done.out) == [*map(str, project.arguments()), "--resume"]


@pytest.mark.parametrize("level", ["debug", "error"])
def test_a_warning_about_the_input_is_printed_at_any_log_level(cli, project, level):
    project.edit(project.sampler, owner="us")
    done = cli(*project.arguments("--timeout", "0", "--log-level", level))
    assert re.search(f"warning: {re.escape(str(project.sampler))}.*'owner'", done.err)


def test_a_folder_with_only_yaml_runs(scored, project, provider):
    for file in project.dir.glob("*.py"):
        file.unlink()
    (project.dir / "root_agent.yaml").write_text("name: a\nmodel: gemini-2.5-flash\ninstruction: b")
    project.edit(project.optimizer, optimizer_model="gemini-2.5-flash")
    done = scored()
    assert len(done.baselines) == 12
    assert provider.tally()[0] >= 12
    assert "mismatch" not in done.err

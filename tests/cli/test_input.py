import json

import pytest

from adk_runctx._cli.options import count


@pytest.fixture
def refused(cli, project):
    def check(*expected, flags=()):
        done = cli(*project.arguments(*flags))
        assert done.status == 2, done.err
        assert done.out == "", done.err
        assert len(done.err.splitlines()) == 1, done.err
        assert [text for text in expected if text not in done.err] == [], done.err
        assert not project.out.exists()

    return check


def criterion(**fields):
    return {"eval_config": {"criteria": {"final_response_match_v2": {"threshold": 1} | fields}}}


@pytest.mark.parametrize(
    ("file", "fields", "expected"),
    [
        ("optimizer", {"max_metric_call": 6}, "did you mean 'max_metric_calls'?"),
        (
            "optimizer",
            {"model_configuration": {"thinkingConfig": {"thinking_bugdet": 1}}},
            "'model_configuration.thinkingConfig.thinking_bugdet'; did you mean 'thinking_budget'?",
        ),
        (
            "optimizer",
            {"model_configuration": {"safety_settings": [{"treshold": "OFF"}]}},
            "safety_settings.0.treshold'; did you mean 'threshold'?",
        ),
        ("optimizer", {"max_metric_calls": "many"}, "max_metric_calls: Input should be"),
        ("optimizer", {"reflection_minibatch_size": 0}, "must be at least 1"),
        ("optimizer", {"optimizer_model": "nonesuch"}, "Model nonesuch not found"),
        ("optimizer", {"optimizer_model": "nonesuch"}, "a name looks like 'gemini-3.5-flash'"),
        ("optimizer", {"optimizer_model": "gemnii-2.5-pro"}, "did you mean 'gemini-2.5-pro'?"),
        ("optimizer", {"optimizer_model": "OpenAl/gpt-4o"}, "did you mean 'openai/gpt-4o'?"),
        ("sampler", criterion(threshold=float("nan")), "can reach its threshold"),
        ("sampler", {"validation_evalset": "x"}, "did you mean 'validation_eval_set'?"),
        ("sampler", {"eval_config": {"critera": {}}}, "did you mean 'criteria'?"),
        ("sampler", {"eval_config": {}}, "criteria is empty"),
        ("sampler", {"eval_config": []}, "eval_config: Input should be"),
        (
            "sampler",
            {"eval_config": {"criteria": {"response_match": 1}}},
            "did you mean 'response_match_score'?",
        ),
        ("sampler", criterion(judge_model_option={}), "did you mean 'judge_model_options'?"),
        ("sampler", criterion(judgeModelOptions={"numSample": 1}), "did you mean 'num_samples'?"),
        ("sampler", criterion(judge_model_options={"num_samples": "x"}), "num_samples: Input"),
        ("sampler", criterion(judge_model_options={"judge_model": "nonesuch"}), "not found"),
        ("sampler", {"eval_config": {"user_simulator_config": {"modle": "x"}}}, "mean 'model'?"),
        ("sampler", criterion(threshold=80), "the most is 1.0"),
        ("sampler", {"app_name": "other"}, "app_name is 'other', but the agent's folder is"),
        ("sampler", {"train_eval_set": "trian"}, "trian.evalset.json; did you mean 'train'?"),
        ("sampler", {"train_eval_case_ids": ["train1"]}, "did you mean 'train_1'?"),
    ],
)
def test_a_bad_setting_is_named(refused, project, file, fields, expected):
    project.edit(getattr(project, file), **fields)
    refused(expected)


@pytest.mark.parametrize(
    "name", ["sampler_config.json", "optimizer_config.json", "train.evalset.json"]
)
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'{"a": 1,\n}', "not valid JSON"),
        (b"", "not valid JSON"),
        (b"[" + b"[]," * 2_000_000 + b"[]]", "limit of 3,000,000 commas and brackets"),
        (b'{"a": "caf\xe9"}', "save it as UTF-8"),
        (b"3", "top level"),
        (b"[" * 101 + b"]" * 101, "limit of 100 levels"),
        (b"[" * 100_000, "limit of 100 levels"),
    ],
    ids=range(7),
)
def test_a_broken_file_is_named(refused, project, name, content, expected):
    (project.dir / name).write_bytes(content)
    refused(name, expected)


def test_a_huge_file_is_refused_unread(refused, project):
    with project.sampler.open("wb") as file:
        file.truncate(2**30)
    refused("limit of 64 MiB")


def test_an_empty_eval_set_is_refused(refused, project):
    project.edit(project.dir / "validation.evalset.json", eval_cases=[])
    refused("no validation cases")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import nonesuch", "No module named 'nonesuch'"),
        ("def broken(:", "SyntaxError"),
        ("del root_agent", "root_agent"),
        ("root_agent.instruction = lambda _: ''", "text instruction"),
        ("root_agent.model = 'simulatd'", "did you mean 'simulated'?"),
    ],
)
def test_a_broken_agent_is_named(refused, project, code, expected):
    project.add_to_agent(code)
    refused(expected)


@pytest.mark.parametrize(
    ("model", "variable"),
    [("gemini-2.5-flash", "GOOGLE_API_KEY"), ("openai/gpt-4o", "OPENAI_API_KEY")],
)
@pytest.mark.parametrize("user", ["optimizer", "agent", "judge"])
def test_a_missing_key_is_named(refused, project, monkeypatch, model, variable, user):
    monkeypatch.delenv(variable)
    if user == "optimizer":
        project.edit(project.optimizer, optimizer_model=model)
    elif user == "agent":
        project.add_to_agent(f"root_agent.model = {model!r}")
    else:
        project.edit(project.sampler, **criterion(judge_model_options={"judge_model": model}))
    refused(f"{model!r} has no API key: set {variable}")


def test_a_missing_extra_is_named(refused, monkeypatch):
    async def load_project(*_, **__):
        raise ImportError(name="pandas")

    monkeypatch.setattr("adk_runctx._api.running.load_project", load_project)
    refused("'cli' extra", "pandas")


def test_a_folder_that_cannot_be_written_is_named(refused, project):
    refused("cannot write to", flags=["--output-dir", project.sampler / "out"])


def test_an_earlier_runs_files_are_never_overwritten(refused, tmp_path):
    (tmp_path / "best_prompt.txt").write_text("precious")
    refused("already holds best_prompt.txt", flags=["--output-dir", tmp_path])
    assert (tmp_path / "best_prompt.txt").read_text() == "precious"


def test_a_checkpoint_for_another_prompt_is_bad_input(cli, refused, project, tmp_path):
    project.edit(project.optimizer, run_dir="checkpoint")
    cli(*project.arguments("--max-model-calls", "0", "--output-dir", tmp_path / "first"))
    project.add_to_agent("root_agent.instruction = 'Another prompt.'")
    refused("another seed prompt")


@pytest.mark.parametrize(
    "flags",
    [["--max-total-calls", "lots"], ["--timeout", "nan"], ["--cancel-grace", "-1"], ["--budget"]],
)
def test_a_bad_flag_is_named(refused, flags):
    refused(flags[0], flags=flags)


def test_limits_as_people_write_them():
    written = ["2_000_000", "500k", "2M", "2m", "1.5k", " 0 ", "0.29M"]
    assert [count(text) for text in written] == [2e6, 5e5, 2e6, 2e6, 1500, 0, 290_000]
    for text in ("", "-1", "1.5", "2.000", "2,000", "1.0001k", "1e3", "_1", "9" * 5000):
        with pytest.raises(ValueError, match="whole number"):
            count(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_read_the_same_however_they_were_saved(cli, project, monkeypatch, encoding):
    (project.dir.parent / ".env").write_text("FIRST=café\nSET=from the file\n", encoding="utf-8")
    monkeypatch.setenv("SET", "from outside")
    project.add_to_agent(
        "import os; assert (os.environ['FIRST'], os.environ['SET']) == ('café', 'from outside')"
    )
    for path in [*project.dir.glob("*.json"), project.dir.parent / ".env"]:
        text = path.read_text(encoding="utf-8").replace("\n", "\r\n\r\n")
        path.write_bytes(text.encode(encoding))
    assert cli(*project.arguments()).status == 0
    assert project.receipt()["best_score"] == 0.25


def test_adks_older_eval_set_format_and_custom_metrics_are_read(cli, project):
    old = [{"name": "only", "data": [{"query": "Hi", "reference": "general"}]}]
    (project.dir / "validation.evalset.json").write_text(json.dumps(old))
    project.add_to_agent("""
def judge(eval_metric, actual_invocations, expected_invocations, conversation_scenario=None):
    from google.adk.evaluation.evaluator import EvalStatus, EvaluationResult, PerInvocationResult
    passed = {"score": eval_metric.criterion.my_score, "eval_status": EvalStatus.PASSED}
    each = [PerInvocationResult(actual_invocation=a, **passed) for a in actual_invocations]
    return EvaluationResult(
        overall_score=1, overall_eval_status=EvalStatus.PASSED, per_invocation_results=each
    )
""")
    eval_config = {
        "criteria": {"mine": {"threshold": 1, "my_score": 1}},
        "custom_metrics": {"mine": {"code_config": {"name": "agent.agent.judge"}}},
    }
    project.edit(project.sampler, eval_config=eval_config)
    assert cli(*project.arguments()).status == 0
    assert project.receipt()["baseline_score"] == 1


def test_an_eval_case_may_have_keys_of_its_own_but_no_typo(cli, refused, project):
    path = project.dir / "train.evalset.json"
    (case, *_) = json.loads(path.read_text())["eval_cases"]
    project.edit(path, eval_cases=[case | {"session_inptu": {}}])
    refused("did you mean 'session_input'?")
    project.edit(path, eval_cases=[case | {"owner": "support"}])
    assert cli(*project.arguments("--timeout", "0")).status == 4


def test_a_hosted_metric_without_credentials_is_named(refused, project, monkeypatch):
    monkeypatch.delenv("GOOGLE_API_KEY")
    project.edit(project.sampler, eval_config={"criteria": {"safety_v1": 0.5}})
    refused("metric 'safety_v1' has no API key")

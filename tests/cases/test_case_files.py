"""What `load_project` makes of a file of cases, and how its cases are scored."""

import json
import re

import pytest
from google.adk.models import Gemini
from google.adk.workflow import BaseNode

from adk_runctx import Comparison
from adk_runctx._adk.evaluation.borrowing import borrowed_model
from adk_runctx._adk.evaluation.fingerprint import cases_digest, criteria_digest
from adk_runctx._adk.metering.samplers import local_eval_cases
from adk_runctx._cases.loading import plan_of
from adk_runctx._cases.split import NO_SPLIT
from adk_runctx._core.matching import is_equal
from support.clients import client_for
from support.local_eval import said
from support.optimizers import seed_agent
from support.provider import Answer, Provider

pytestmark = pytest.mark.anyio

MATCH, TOOLS = "final_response_match_v2", "tool_trajectory_avg_score"
RUBRICS = "rubric_based_final_response_quality_v1"
ONE_ROW = "input,expected\nHi,Hello\n"
SCENARIO = {"starting_prompt": "Hi", "conversation_plan": "Ask for a refund."}
DATASET = {
    "eval_cases": [
        {"eval_case_id": "plain", "prompt": said("Hi"), "reference": {"response": said("Hello")}},
        {
            "agent_data": {
                "turns": [
                    {"events": [{"author": "user", "content": said("I am Ada")}]},
                    {"events": [{"author": "root", "content": {"parts": [{"text": "Noted"}]}}]},
                    {"events": [{"author": "user", "content": said("Who am I?")}]},
                ]
            },
            "rubric_groups": {
                "a": {"rubrics": [{"content": {"property": {"description": "Names Ada."}}}]},
                "b": {"rubrics": [{"rubric_content": {"text_property": "Is short."}}]},
            },
        },
        {"prompt": "Bye", "responses": [{"response": said("An earlier answer")}]},
    ]
}


def table(size, start=0):
    return "input,expected\n" + "".join(f"q{n},a{n}\n" for n in range(start, start + size))


def cases_of(sampler):
    return local_eval_cases(sampler, "validation", sampler.get_validation_example_ids())


def text_of(content):
    return content.parts[0].text


def judge_or_answer(exchange):
    if ids := re.findall(r"\[id: ((?:rubric|shared)_\w{8})\] (.*?)\\n", exchange.text):
        verdicts = (f"ID: {i}\nProperty: {text}\nRationale: So.\nVerdict: yes\n" for i, text in ids)
        return Answer("\n".join(verdicts))
    if "is_the_agent_response_valid" in exchange.text:
        return Answer('{"is_the_agent_response_valid": "valid"}')
    return Answer("</finished>" if "Ask for a refund" in exchange.text else "**Hello.**")


@pytest.fixture
def own_host(provider):
    """The agent's own server. `provider` is where a model that is built from a name would go."""
    with Provider() as server:
        server.answer = judge_or_answer
        yield server


async def compared(project, **options):
    return await Comparison(project.agent, project.agent, project.sampler, **options).run()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cases.csv", "Our cases\n\nQuestion;Ground truth;category\n007;7;maths\n;;\n"),
        ("cases.csv", "```csv\ninput,label\n007,7\n```\n"),
        ("cases.jsonl", '```\n{"input": "007", "label": 7}\n```'),
        ("cases.tsv", "text\tlabel\n007\t7\n"),
        ("cases.jsonl", '{"prompt": "007", "answer": 7, "rubric": NaN}\n'),
        ("cases.json", [{"query": "007", "reference": "7"}]),
        ("cases.jsonl", [{"query": "007", "reference": "7"}]),
        ("cases.json", {"eval_cases": [{"prompt": "007", "reference": {"response": said("7")}}]}),
        ("cases.jsonl", json.dumps({"prompt": said("007"), "reference": {"response": said("7")}})),
        ("cases.test.json", [{"query": "007", "reference": "7"}]),
    ],
)
async def test_each_format_gives_the_same_case(load, name, content):
    project = await load(content, name)
    ((turn,),) = (case.conversation for case in cases_of(project.sampler))
    assert text_of(turn.user_content) == "007"
    assert text_of(turn.final_response) == "7"
    assert plan_of(project).metrics == {MATCH: 0.5}


async def test_json_cells_become_tools_rubrics_and_state(load):
    tools = '"[{""tool_name"": ""find"", ""tool_input"": {""id"": 7}}]"'
    row = f'Hi,{tools},"[""Kind."", ""Short.""]","{{""plan"": ""gold""}}"'
    project = await load(f"input,expected_tool_use,rubric,state\n{row}")
    (case,) = cases_of(project.sampler)
    assert case.conversation[0].intermediate_data.tool_uses[0].args == {"id": 7}
    assert [each.rubric_content.text_property for each in case.rubrics] == ["Kind.", "Short."]
    assert case.session_input.state == {"plan": "gold"}
    assert plan_of(project).metrics == {TOOLS: 1, RUBRICS: 1}


async def test_ids_default_to_the_row_and_are_made_unique(load, caplog):
    project = await load('id,input,label\n"a\nb",1,x\n,2,x\na b,3,x\n')
    assert project.sampler.get_validation_example_ids() == ["a b", "row_3", "a b#4"]
    assert "row 4 repeats" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "options", "problem"),
    [
        ("cases.txt", ONE_ROW, {}, "Name a table .csv"),
        ("cases.json", {"cases": [{"input": "Hi"}]}, {}, "JSON list of objects"),
        ("cases.xlsx", "PK", {}, "CSV"),
        ("cases.csv", "input,expected\n", {}, "no cases"),
        ("cases.csv", "input,category\nHi,tag\n", {}, "--rubric.*--column"),
        ("cases.csv", "input,expected\nHi,a\n ,b\n", {}, "row 3 has no 'input'"),
        ("cases.csv", "input,label,state\nHi,a,Texas\n", {}, "row 2.*--column state="),
        ("cases.csv", "input,expected_tool_use\nHi,find\n", {}, "row 2.*tool_name"),
        ("cases.csv", "input,label,split\nHi,a,later\n", {}, "row 2.*'later'"),
        ("cases.jsonl", '{"input": "\\ud800", "label": 1}', {}, "row 1"),
        ("cases.csv", "input\nHi\nQuestion, is it open?\n", {}, "row 3.*double quotes"),
        ("cases.csv", ONE_ROW, {"metrics": ["per_turn_user_simulator_quality_v1"]}, "to check"),
        ("cases.jsonl", '"Hi"', {}, "row 1 must be an object"),
        ("cases.json", {"eval_cases": [{"agent_data": 1}]}, {}, "row 1"),
        ("cases.csv", ONE_ROW, {"columns": {"inptu": "a"}}, "roles are input"),
        ("cases.csv", ONE_ROW, {"metrics": ["exact_mach"]}, "did you mean 'exact_match'"),
        ("cases.csv", ONE_ROW, {"metrics": {"exact_match": 2}}, "threshold"),
        ("cases.csv", ONE_ROW, {"rubrics": [" "]}, "--rubric"),
        ("cases.csv", ONE_ROW, {"judge_model": "nothing"}, "not found"),
        ("cases.csv", ONE_ROW, {"sampler_config": "sampler.json"}, "not both"),
    ],
)
async def test_bad_input_says_where_and_what_to_type(load, name, content, options, problem):
    with pytest.raises(ValueError, match=problem):
        await load(content, name, **options)


async def test_the_parts_are_disjoint_and_described(load):
    project = await load(table(120) + "unchecked,\n")
    train, validation, test = (
        project.sampler.get_train_example_ids(),
        project.sampler.get_validation_example_ids(),
        project.test_sampler.get_validation_example_ids(),
    )
    plan = plan_of(project)
    assert sorted(train + validation + test) == sorted(f"row_{n}" for n in range(2, 122))
    assert [plan.train, plan.validation, plan.test] == list(map(len, (train, validation, test)))
    assert plan.left_out == {"with nothing to check": 1}
    assert plan.columns == {"input": "input", "expected": "expected"}
    assert plan.judge_models == ("gemini-a",)


async def test_state_is_part_of_the_input_that_decides_the_split(load):
    rows = [{"input": "Hi", "expected": "a", "state": {"n": n}} for n in range(60)]
    assert 10 < plan_of(await load(rows, "cases.json")).test < 40


async def test_with_no_split_every_case_is_a_validation_case(load):
    project = await load(table(600), split=NO_SPLIT)
    assert len(project.sampler.get_validation_example_ids()) == 600
    assert project.test_sampler is None


@pytest.mark.parametrize("part", ["validation", "test"])
async def test_a_named_set_takes_the_place_of_a_part(load, part):
    files = {"../other.csv": table(3, start=100)}
    project = await load(table(60), files=files, **{f"{part}_eval_set": "other.csv"})
    cases = cases_of(project.test_sampler if part == "test" else project.sampler)
    assert [text_of(c.conversation[0].user_content) for c in cases] == ["q100", "q101", "q102"]
    plan = plan_of(project)
    assert plan.train + plan.validation + plan.test == 63


async def test_the_plan_counts_only_test_cases_that_the_search_does_not_see(load):
    files = {"../other.csv": table(5, start=8)}
    plan = plan_of(await load(table(10), files=files, test_eval_set="other.csv"))
    assert plan.test == 3
    assert list(plan.left_out.values()) == [2]


async def test_a_sampler_config_can_name_tables_and_have_a_test_set(folder):
    made = folder()
    made.write("train.csv", table(2))
    made.write("test.json", [{"input": "Hi", "expected": "Hello"}] * 3)
    made.config["train_eval_set"] = "train.csv"
    project = await made.load(test_eval_set="test.json")
    assert project.sampler.get_train_example_ids() == ["row_2", "row_3"]
    assert len(cases_of(project.test_sampler)) == 3
    with pytest.raises(ValueError, match="metrics"):
        await made.load(metrics=["exact_match"])


async def test_a_sampler_config_warns_that_it_ignores_a_split_column(folder, caplog):
    made = folder()
    made.write("train.csv", "input,expected,split\na,b,train\nc,d,test\n")
    made.config["train_eval_set"] = "train.csv"
    await made.load()
    assert "split column" in caplog.text


async def test_a_custom_metric_of_the_config_can_be_chosen(load):
    custom = {"own": {"code_config": {"name": "builtins.max"}}}
    files = {"../test_config.json": {"criteria": {MATCH: 1}, "custom_metrics": custom}}
    assert plan_of(await load(ONE_ROW, files=files, metrics=["own"])).metrics == {"own": 1}


async def test_in_a_sampler_config_a_list_of_queries_stays_one_conversation(folder, caplog):
    made = folder()
    made.write("train.json", [{"query": "Hi", "reference": "Hello"}] * 11)
    made.config["train_eval_set"] = "train.json"
    assert len((await made.load()).sampler.get_train_example_ids()) == 1
    assert "11 turns" in caplog.text


@pytest.mark.parametrize(
    ("options", "metrics"),
    [
        ({}, {"response_match_score": 0.3}),
        ({"rubrics": ["Kind."]}, {"response_match_score": 0.3, RUBRICS: 1}),
        ({"metrics": ["response_match_score"]}, {"response_match_score": 0.8}),
        ({"metrics": {"exact_match": None, MATCH: 0.7}}, {"exact_match": 1, MATCH: 0.7}),
    ],
)
async def test_metrics_are_those_given_or_else_the_configs(load, options, metrics):
    files = {"../test_config.json": {"criteria": {"response_match_score": 0.3}}}
    assert plan_of(await load(ONE_ROW, files=files, **options)).metrics == metrics


@pytest.mark.parametrize(
    ("answer", "matches"),
    [(" **Refund**.\n", True), ('"refund."', True), ("`REFUND`", True), ("refund!", False)],
)
def test_exact_match_ignores_only_decoration(answer, matches):
    assert is_equal(answer, "Refund") == matches


async def test_a_case_is_scored_only_by_the_metrics_that_it_has_data_for(load, own_host):
    call = [{"tool_name": "find", "tool_input": {}}]
    rows = [
        {"id": "answer", "input": "a", "expected": "hello"},
        {"id": "wrong", "input": "b", "expected": "bye"},
        {"id": "no tools", "input": "c", "expected_tool_use": []},
        {"id": "a tool", "input": "d", "expected_tool_use": call},
        {"id": "rubric", "input": "e", "rubric": "Is kind."},
    ]
    model, metrics = f"client_for('Gemini', {own_host.url!r})", ["exact_match", TOOLS, RUBRICS]
    project = await load(rows, "cases.json", model, metrics=metrics)
    scores = {"answer": 1, "wrong": 0, "no tools": 1, "a tool": 0, "rubric": 1}
    assert (await project.sampler.sample_and_score(project.agent)).scores == scores
    receipt = (await compared(project)).receipt
    assert receipt.baseline_score == 0.6
    assert "verdict" not in str(receipt.notes)


async def test_a_turn_with_no_reference_is_not_judged(load, own_host):
    turns = [{"query": "a"}, {"query": "b", "reference": "Hello"}]
    model = f"client_for('Gemini', {own_host.url!r})"
    project = await load(turns, "a.test.json", model, metrics={MATCH: 1, "exact_match": 1})
    assert (await compared(project)).receipt.baseline_score == 1


async def test_a_datasets_history_reaches_the_agent(load, own_host):
    project = await load(DATASET, "a-dataset.json", f"client_for('Gemini', {own_host.url!r})")
    assert project.sampler.get_validation_example_ids() == ["plain", "row_2"]
    assert (await project.sampler.sample_and_score(project.agent, batch=["row_2"])).scores["row_2"]
    contents = own_host.exchanges[0].body["contents"]
    assert [each["parts"][0]["text"] for each in contents] == ["I am Ada", "Noted", "Who am I?"]


@pytest.mark.parametrize("client", ["Gemini", "LiteLlm"])
async def test_judges_and_simulated_users_go_to_the_agents_host_and_are_metered(
    load, provider, own_host, client, caplog
):
    turn = {"user_content": said("Hi"), "final_response": said("Hello")}
    rubric = {"rubric_id": "rubric_12345678", "rubric_content": {"text_property": "Is kind."}}
    cases = [
        {"eval_id": "a", "conversation": [turn]},
        {"eval_id": "b", "conversation_scenario": SCENARIO, "rubrics": [rubric]},
    ]
    model = f"client_for({client!r}, {own_host.url!r})"
    project = await load(
        {"eval_set_id": "s", "eval_cases": cases}, "a.evalset.json", model, metrics=[MATCH, RUBRICS]
    )
    receipt = (await compared(project, reuse_verdicts=False)).receipt
    assert receipt.baseline_score == 1
    assert provider.exchanges == []
    assert len({each.model for each in own_host.exchanges}) == 1
    # Each side: two answers, one simulated message, and two votes that end after 2 of 3 samples.
    assert len(own_host.exchanges) == 2 * (2 + 1 + 4)
    assert receipt.root.started_calls == len(own_host.exchanges)
    assert not any("thinkingConfig" in each.text for each in own_host.exchanges)
    assert "metered" not in caplog.text


async def test_a_judge_gets_none_of_the_settings_that_shape_the_agents_answers(load, own_host):
    settings = {"max_tokens": 5, "stop": ["."], "response_format": {"type": "json_object"}}
    extra = {"reasoning": {"effort": "high"}, "route": "eu"}
    model = f"client_for('LiteLlm', {own_host.url!r}, extra_body={extra}, **{settings})"
    project = await load(ONE_ROW, model=model, metrics=[MATCH])
    await project.sampler.sample_and_score(project.agent)
    agent, judge, *_ = (each.body for each in own_host.exchanges)
    assert agent.keys() - judge.keys() == {*settings, "reasoning"}


@pytest.mark.parametrize(
    ("judge_model", "options", "expected"),
    [
        (None, {"numSamples": 1}, "gemini-a"),
        (None, {"judgeModel": "gemini-config"}, "gemini-config"),
        ("gemini-flag", {"judgeModel": "gemini-config"}, "gemini-flag"),
    ],
)
async def test_a_flag_or_a_config_names_another_judge(
    load, provider, judge_model, options, expected
):
    provider.answer = judge_or_answer
    config = {"criteria": {MATCH: {"threshold": 0.5, "judgeModelOptions": options}}}
    project = await load(ONE_ROW, files={"../test_config.json": config}, judge_model=judge_model)
    await project.sampler.sample_and_score(project.agent)
    assert provider.exchanges[-1].model == expected
    assert plan_of(project).judge_models == (expected,)


def test_the_first_model_in_the_tree_is_borrowed():
    inner = seed_agent(
        name="inner", model=client_for("AnthropicLlm", "http://127.0.0.1", max_tokens=5)
    )
    llm = borrowed_model(seed_agent(model="", sub_agents=[inner]))
    assert llm.client is inner.model.client
    assert llm.max_tokens > inner.model.max_tokens == 5
    assert isinstance(borrowed_model(seed_agent(model="gemini-a", sub_agents=[])), Gemini)
    with pytest.raises(ValueError, match="--judge-model"):
        borrowed_model(BaseNode(name="code"))


async def test_digests_change_with_the_borrowed_model_and_not_with_the_load(load):
    async def digests(temperature):
        model = f"client_for('LiteLlm', 'http://127.0.0.1', temperature={temperature})"
        sampler = (await load(json.dumps(DATASET), "a.json", model, rubrics=["Kind."])).sampler
        return criteria_digest(sampler), cases_digest(sampler, "validation")

    first = await digests(0)
    assert await digests(0) == first
    assert (await digests(0.25))[0] != first[0]


async def test_a_new_load_resumes_without_a_call(load, own_host):
    model = f"client_for('Gemini', {own_host.url!r})"
    await compared(await load(DATASET, "a.json", model), folder="run")
    own_host.exchanges.clear()
    done = await compared(await load(DATASET, "a.json", model), folder="run")
    assert done.receipt.baseline_score == 1
    assert own_host.exchanges == []

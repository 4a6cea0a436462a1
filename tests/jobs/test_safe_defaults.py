"""A job in Python sends cases only to named models, runs all its rounds, and resumes truthfully."""

import importlib.util
import json

import anyio
import pytest
from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.eval_metrics import JudgeModelOptions, LlmAsAJudgeCriterion
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig

from adk_runctx import Comparison, Job, bounded_call, load_project, metered_sampler
from adk_runctx._adk.evaluation.borrowing import borrowed_model
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import saved_commands
from support.clients import client_for
from support.jobs import on_a_jumping_clock, simple_and_gepa
from support.optimizers import config_for, optimizer_for, seed_agent
from support.provider import Answer

pytestmark = pytest.mark.anyio

MATCH = "final_response_match_v2"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def desk(provider, tmp_path):
    saved_commands.write_project(tmp_path)
    provider.answer = saved_commands.answer
    return tmp_path


async def test_with_a_sampler_config_cases_go_only_to_the_agents_model(desk, provider):
    project = await load_project(desk / "desk", desk / "sampler.json")
    job = Job(optimizer_for("gepa-prompt"), project.agent, project.sampler, rounds=1)
    receipt = (await job.run()).receipt
    assert {row.stage for row in receipt.spend} == {"agent", "judge", "reflection"}
    assert {each.model for each in provider.exchanges} == {"desk"}


def own_sampler(case, **eval_config):
    sets = InMemoryEvalSetsManager()
    sets.create_eval_set("app", "cases")
    sets.add_eval_case("app", "cases", EvalCase(eval_id="one", **case))
    config = LocalEvalSamplerConfig(app_name="app", train_eval_set="cases", eval_config=eval_config)
    return LocalEvalSampler(config, sets)


@pytest.mark.parametrize("wrap", [lambda sampler: sampler, metered_sampler])
@pytest.mark.parametrize(
    "criterion",
    [0.5, LlmAsAJudgeCriterion(threshold=1, judge_model_options=JudgeModelOptions(num_samples=1))],
)
async def test_so_do_those_of_a_sampler_built_in_python(provider, criterion, wrap):
    provider.answer = lambda _: Answer(json.dumps({"is_the_agent_response_valid": "valid"}))
    said = {"parts": [{"text": "Hi"}]}
    turn = {"user_content": said, "final_response": said}
    sampler = wrap(own_sampler({"conversation": [turn]}, criteria={MATCH: criterion}))
    agent = seed_agent(model=client_for("LiteLlm", provider.url))
    receipt = (await Comparison(agent, agent, sampler).run()).receipt
    assert receipt.best_score == 1
    assert len({each.model for each in provider.exchanges}) == 1
    assert receipt.root.started_calls == len(provider.exchanges)


@pytest.mark.parametrize("user", [None, {"model": "openai/user"}])
async def test_a_simulated_user_is_no_gemini_and_gets_none_of_its_settings(provider, user):
    provider.answer = lambda exchange: Answer("</finished>" if exchange.number % 2 == 0 else "Hi")
    scenario = {"conversation_scenario": {"starting_prompt": "Hi", "conversation_plan": "Chat."}}
    rubric = {"rubric_id": "kind", "rubric_content": {"text_property": "Kind."}}
    criteria = {"rubric_based_final_response_quality_v1": {"threshold": 1, "rubrics": [rubric]}}
    sampler = own_sampler(scenario, criteria=criteria, user_simulator_config=user)
    agent = seed_agent(model=client_for("LiteLlm", provider.url))
    with pytest.raises(Exception, match="verdict") as stop:
        await Comparison(agent, agent, sampler, concurrency=1).run()
    models = {row.stage: row.model for row in stop.value.partial_result.receipt.spend}
    assert models["user_simulator"] == (user["model"] if user else agent.model.model)
    assert not any(
        "gemini" in each.model or "reasoning" in each.body for each in provider.exchanges
    )


@pytest.mark.parametrize(
    ("client", "settings", "sent", "dropped"),
    [
        ("LiteLlm", {"reasoning_effort": "none"}, {"reasoning_effort": "none"}, []),
        ("LiteLlm", {"extra_body": {"enable_thinking": False}}, {"enable_thinking": False}, []),
        ("LiteLlm", {"extra_body": {"enable_thinking": True}}, {}, ["enable_thinking"]),
        (
            "LiteLlm",
            {"extra_body": {"thinking": {"type": "disabled"}}},
            {"thinking": {"type": "disabled"}},
            [],
        ),
        ("LiteLlm", {"parallel_tool_calls": False}, {}, ["parallel_tool_calls"]),
        ("LiteLlm", {"max_tokens": 5}, {}, ["max_tokens"]),
    ],
)
async def test_a_borrowed_model_keeps_what_suits_a_judge(provider, client, settings, sent, dropped):
    allowed = {"allowed_openai_params": ["reasoning_effort"]}
    llm = borrowed_model(seed_agent(model=client_for(client, provider.url, **settings | allowed)))
    await bounded_call(llm, system="Judge.", prompt="This.", stage="judge")
    body = provider.exchanges[0].body
    assert body.items() >= sent.items()
    assert not any(body.get(name) in (True, False, 5) for name in dropped)


@pytest.mark.parametrize("client", ["OpenAILlm", "AnthropicLlm"])
async def test_borrowing_never_lowers_a_cap(client):
    llm = client_for(client, "http://127.0.0.1", max_tokens=32_000)
    assert borrowed_model(seed_agent(model=llm)).max_tokens == 32_000


@simple_and_gepa
async def test_no_default_of_the_config_cuts_the_rounds(kind):
    sampler = ScriptedSampler(lambda *_: 0.5, train=["a", "b", "c"], validation=list("defghijk"))
    config = {"batch_size": 2} if kind == "simple" else {"reflection_minibatch_size": 3}
    optimizer = optimizer_for(kind, ScriptedModel(), type(config_for(kind))(**config))
    receipt = (await Job(optimizer, seed_agent(), sampler, rounds=25).run()).receipt
    assert receipt.proposals == 25


@pytest.mark.parametrize("anyio_backend", [on_a_jumping_clock()])
@pytest.mark.parametrize(
    ("timeout", "runs_again"), [(10, False), (30, False), (90, True), (None, True)]
)
async def test_cases_that_timed_out_run_again_with_more_time(tmp_path, timeout, runs_again):
    ran = []

    async def score(agent, case):
        ran.append(case)
        await anyio.sleep(60 if case == "v2" else 1)
        return 1

    def comparison(seconds):
        agent, sampler = seed_agent(), ScriptedSampler(score)
        return Comparison(agent, agent, sampler, folder=tmp_path, case_timeout=seconds)

    assert (await comparison(30).run()).receipt.best_score == 0.5
    ran.clear()
    receipt = (await comparison(timeout).run()).receipt
    assert (receipt.best_score, ran) == ((1, ["v2", "v2"]) if runs_again else (0.5, []))


SCRIPT = """
from google.adk.agents import LlmAgent
from adk_runctx import Comparison
from adk_runctx.testing import ScriptedSampler

LIMIT = 10

def check(callback_context):
    return None

def comparison(folder, **more):
    agent = LlmAgent(name="a", before_agent_callback=check)
    sampler = ScriptedSampler(lambda agent, case: 1)
    return Comparison(agent, agent, sampler, folder=folder, max_total_calls=LIMIT, **more)
"""


async def test_a_script_may_raise_its_limit_but_not_change_its_callback(tmp_path):
    async def run(source, **more):
        (file := tmp_path / "script.py").write_text(source)
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("s", file))
        exec(compile(source, file, "exec"), vars(module))
        return (await module.comparison(tmp_path / "out", **more).run()).receipt

    await run(SCRIPT)
    await run(SCRIPT.replace("= 10", "= 99").replace("=LIMIT", "=LIMIT, concurrency=2"))
    changed = SCRIPT.replace("return None", "return print()")
    with pytest.raises(ValueError, match=r"script\.py changed"):
        await run(changed)
    notes = (await run(changed, allow_changed_code=True)).notes
    assert any("code changed" in note for note in notes)

"""Cases that lack what their metrics need are refused or warned of as they are loaded."""

import pytest

from support.local_eval import JUDGE, local_sampler, said
from support.tickets import ticket_job

pytestmark = pytest.mark.anyio

RUBRICS = "rubric_based_final_response_quality_v1"
SCENARIO = {"conversation_scenario": {"starting_prompt": "Hi", "conversation_plan": "Chat."}}
QUESTION = {"user_content": said("Hi")}
ANSWERED = {"conversation": [QUESTION | {"final_response": said("Hello")}]}
MATCH = {"response_match_score": 1}


def rubric(**fields):
    return {"rubric_id": "r", "rubric_content": {"text_property": "Is polite."}} | fields


TYPED = ANSWERED | {"rubrics": [rubric(type="FINAL_RESPONSE_QUALITY")]}
UNTYPED = ANSWERED | {"rubrics": [rubric()]}


@pytest.fixture
def load(folder, monkeypatch, caplog):
    monkeypatch.setenv("GOOGLE_API_KEY", "none")

    async def load(criteria, *cases, custom_metrics=None, **config):
        made = folder({"agent.py": "AGENT('seed')", "metrics.py": "def own(*_): pass"})
        made.config |= config
        made.config["eval_config"] = {"criteria": criteria, "custom_metrics": custom_metrics}
        for name in ("train", "validation"):
            state = {"session_input": {"app_name": "shop", "user_id": "u", "state": {"set": name}}}
            listed = [{"eval_id": f"{name}{n}"} | case | state for n, case in enumerate(cases)]
            made.write(f"{name}.evalset.json", {"eval_set_id": name, "eval_cases": listed})
        await made.load()
        return [record.message for record in caplog.records if record.name.startswith("adk_runctx")]

    return load


@pytest.mark.parametrize(
    ("criteria", "cases", "words"),
    [
        (MATCH, [SCENARIO] * 4, "response_match_score needs"),
        ({"tool_trajectory_avg_score": 1}, [SCENARIO], "tool_trajectory_avg_score needs"),
        ({"tool_parameter_match": 1}, [ANSWERED], "expected tool call"),
        ({RUBRICS: JUDGE}, [ANSWERED], "FINAL_RESPONSE_QUALITY"),
        (MATCH, [{"conversation": []}], "needs a turn"),
    ],
)
async def test_what_no_metric_can_score_is_bad_input(load, criteria, cases, words):
    with pytest.raises(ValueError, match=words):
        await load(criteria, *cases)


async def test_a_rubric_of_an_unknown_type_is_one_warning_that_names_its_cases(load):
    odd = {"conversation": [TYPED["conversation"][0] | {"rubrics": [rubric(type="x")]}]}
    (warning,) = await load(MATCH | {RUBRICS: JUDGE}, TYPED, odd, UNTYPED)
    assert "never judged" in warning
    assert warning.endswith("train1, validation1")


async def test_a_scenario_may_be_scored_by_the_configs_own_rubrics(load):
    assert await load(MATCH | {RUBRICS: JUDGE | {"rubrics": [rubric()]}}, SCENARIO) == []


async def test_a_custom_metric_may_score_any_case(load):
    custom = {"own": {"code_config": {"name": "shop.metrics.own"}}}
    assert await load({"own": 1}, SCENARIO, UNTYPED, custom_metrics=custom) == []


async def test_cases_that_are_not_selected_are_not_checked(load):
    ids = {"train_eval_case_ids": ["train0"], "validation_eval_case_ids": ["validation0"]}
    assert await load(MATCH, ANSWERED, {"conversation": []}, **ids) == []


@pytest.mark.parametrize("case", [SCENARIO, {"conversation": []}])
async def test_a_job_refuses_such_a_set_with_nothing_spent(case, provider):
    with pytest.raises(ValueError, match="no metric can score"):
        await ticket_job(sampler=local_sampler(case=case)).run()
    assert provider.exchanges == []

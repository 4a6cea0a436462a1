"""Training cases that are quoted after the target's instruction."""

import csv
import random
import re
from collections import Counter

import pytest
from google.adk.optimization.gepa_root_agent_prompt_optimizer import (
    GEPARootAgentPromptOptimizerConfig,
)

import adk_runctx
from adk_runctx import Job, RewriteRules, load_project
from adk_runctx._adk.optimizers.table import built_in_named
from adk_runctx._core.rewrite_rules import prohibitions_to_keep
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support.optimizers import seed_agent

pytestmark = pytest.mark.anyio

AGENT = '''
import random
import re

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm

from adk_runctx.testing import reply


class Simulated(BaseLlm):
    """Knows a topic's label from a line "TOPIC ... -> LABEL", and slips on a tenth of the cases."""

    model: str = "simulated"
    asked: list = []
    rewrites: list = []

    async def generate_content_async(self, llm_request, stream=False):
        prompt, text = llm_request.config.system_instruction, llm_request.contents[-1].parts[0].text
        if not prompt:
            self.rewrites.append(text)
            yield reply(f"Sort it. Rule {len(self.rewrites)}: {RULE}")
            return
        self.asked.append((prompt, text))
        known = dict(re.findall(r"(topic[a-z])\\b.* -> (\\w+)", prompt))
        slips = random.Random(text).random() < 0.1
        yield reply("none" if slips else known.get(text.split()[0], "none"))


RULE = "topicz -> last"
worker = LlmAgent(name="worker", model=Simulated(), instruction="Sort it.")
root_agent = worker
'''
WORDS = [a + b + c for a in "bcdfg" for b in "aeiou" for c in "klmnprst"]
LABELS = {"topica": "first", "topicb": "second", "topicc": "third"}


def rows_of(size, labels=LABELS):
    topics = list(labels)
    return [
        (f"{topics[n % len(topics)]} {WORDS[n]}", labels[topics[n % len(topics)]])
        for n in range(size)
    ]


async def project_of(tmp_path, rows, code="", **options):
    (tmp_path / "sorter").mkdir(exist_ok=True)
    (tmp_path / "sorter/agent.py").write_text(AGENT + code)
    with (tmp_path / "cases.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("input", "expected", "split")[: len(rows[0])], *rows])
    cases = tmp_path / "cases.csv"
    return await load_project(tmp_path / "sorter", cases=cases, metrics=["exact_match"], **options)


def model_of(project):
    return (project.agent.sub_agents or [project.agent])[0].model


def job_of(project, examples=6, rounds=0, optimizer="gepa-prompt", max_chars=None, **options):
    built_in = built_in_named(optimizer)
    return Job(
        built_in.optimizer_class(built_in.config_class(), model=model_of(project)),
        project.agent,
        project.sampler,
        test=project.test_sampler,
        rewrite=RewriteRules(examples=examples, max_chars=max_chars),
        rounds=rounds,
        **options,
    )


def quoted_in(prompt):
    return re.findall(r"^(topic\w \w+) -> (\w+)$", prompt, re.MULTILINE)


def inputs_of(ids, rows):
    return {rows[int(each.removeprefix("row_")) - 2][0] for each in ids}


@pytest.mark.parametrize("optimizer", ["gepa-prompt", "gepa-root", "simple"])
async def test_examples_alone_give_a_tested_prompt_and_ask_for_no_proposal(tmp_path, optimizer):
    project = await project_of(tmp_path, rows := rows_of(150))
    done = await job_of(project, optimizer=optimizer).run()
    prompt, receipt = done.best_agent.instruction, done.receipt
    assert prompt.startswith("Sort it.\n\n")
    assert Counter(label for _, label in quoted_in(prompt)) == dict.fromkeys(LABELS.values(), 2)
    quoted = {text for text, _ in quoted_in(prompt)}
    assert quoted <= inputs_of(project.sampler.get_train_example_ids(), rows)
    assert quoted.isdisjoint(text for _, text in model_of(project).asked)
    assert receipt.test.gain.verdict == "better"
    assert model_of(project).rewrites == []
    assert done.result.optimized_agents[0].optimized_agent.instruction == prompt
    if optimizer != "simple":  # Each prompt ran once on each case.
        assert receipt.root.started_calls == 2 * (len(receipt.cases) + len(receipt.test.cases))


async def test_the_choice_does_not_depend_on_the_order_of_the_rows(tmp_path):
    rows, prompts = rows_of(150), set()
    for seed in range(2):
        random.Random(seed).shuffle(rows)
        prompts.add((await job_of(await project_of(tmp_path, rows)).run()).best_agent.instruction)
    assert len(prompts) == 1


async def test_the_search_goes_on_from_the_examples_and_never_sees_them(tmp_path):
    rows = rows_of(160, LABELS | {"topicz": "last"})
    rows = [
        (*row, part)
        for row, part in zip(rows, ["train"] * 24 + ["val"] * 40 + ["test"] * 96, strict=True)
    ]
    # An address keeps these from being quoted, so only a rule can teach their label.
    rows = [(text + " a@b.org" * (label == "last"), label, part) for text, label, part in rows]
    project = await project_of(tmp_path, rows)
    block = (await job_of(project).run()).best_agent.instruction.removeprefix("Sort it.")
    done = await job_of(project, rounds=3, max_chars=len(block) + 100).run()
    assert re.fullmatch(
        r"Sort it\. Rule \d: topicz -> last" + re.escape(block), done.best_agent.instruction
    )
    assert [each.parent for each in done.receipt.candidates[:3]] == [None, 0, 1]
    assert done.receipt.test.best_score > 0.8
    requests = model_of(project).rewrites
    assert requests
    assert all("at most 100 characters" in each for each in requests)
    assert not any(text in each for text, _ in quoted_in(block) for each in requests)


async def test_a_proposal_must_leave_room_for_the_block(tmp_path):
    rows = rows_of(150, LABELS | {"topicd": "fourth"})
    project = await project_of(tmp_path, rows, "RULE *= 10")
    prompt = (await job_of(project, examples=2).run()).best_agent.instruction
    done = await job_of(project, examples=2, rounds=2, max_chars=len(prompt) + 100).run()
    assert done.receipt.unfit_proposals.too_long == 4
    assert done.best_agent.instruction == prompt


async def test_examples_that_gain_nothing_are_left_out_of_the_search(tmp_path):
    rows = [(f"other {text}", label) for text, label in rows_of(150)]
    project = await project_of(tmp_path, rows)
    done = await job_of(project, rounds=1).run()
    assert done.best_agent.instruction == "Sort it."
    with_a_rule = [prompt for prompt, _ in model_of(project).asked if "Rule" in prompt]
    assert with_a_rule
    assert not any("first" in each for each in with_a_rule)


async def test_the_block_leaves_a_quarter_of_the_room_to_the_search(tmp_path):
    project = await project_of(tmp_path, rows_of(150))
    prompt = (await job_of(project, examples=20, max_chars=300).run()).best_agent.instruction
    assert 205 < len(prompt) <= 300 - (300 - len("Sort it.")) / 4
    assert 3 < len(quoted_in(prompt)) < 20


async def test_only_plain_cases_with_no_personal_details_are_quoted(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "sesame-open")
    unfit = [
        ("topica mail ann@example.org", "first"),
        ("topica card 4111 1111 1111 1111", "first"),
        ("topica call", "555-010-9999"),
        ("topica say sesame-open", "first"),
        ("topica call 555.010.9999", "first"),
        ("topica greet", "Hello {name}"),
        ("topica why does {artifact.one fail", "first"),
        (
            '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"},'
            ' {"role": "user", "content": "topica more"}]',
            "first",
        ),
    ]
    fit = [
        ("topica fill {name} and {{x}}\nin on 2027-01-02", "first"),
        ("topicb", '{"a": {"b": 1}}'),
    ]
    rows = [(*row, "train") for row in unfit + fit]
    rows += [(*row, part) for row, part in zip(rows_of(40), ["val", "test"] * 20, strict=True)]
    project = await project_of(tmp_path, rows)
    done = await job_of(project, examples=20).run()
    (sent,) = {prompt for prompt, _ in model_of(project).asked if "->" in prompt}
    assert {line for line in sent.splitlines() if " -> " in line} == {
        r"topica fill \{name} and \{{x}} in on 2027-01-02 -> first",
        'topicb -> {"a": {"b": 1}}',
    }
    assert done.receipt.errored_cases.best == 0


async def test_in_a_small_file_the_quoted_cases_leave_the_validation_too(tmp_path):
    project = await project_of(tmp_path, rows := rows_of(30))
    shared = project.sampler.get_validation_example_ids()
    assert shared == project.sampler.get_train_example_ids()
    done = await job_of(project, examples=15).run()
    quoted = {text for text, _ in quoted_in(done.best_agent.instruction)}
    assert len(quoted) == len(shared) // 2
    assert (
        inputs_of((each.id for each in done.receipt.cases), rows)
        == inputs_of(shared, rows) - quoted
    )


async def test_a_near_copy_of_a_validation_case_is_not_quoted(tmp_path):
    rows = [
        (*row, part)
        for row, part in zip(rows_of(60), ["train", "val", "val", "test"] * 15, strict=True)
    ]
    rows += [(f"{text}!", label, "val") for text, label, part in rows[4:] if part == "train"]
    done = await job_of(await project_of(tmp_path, rows)).run()
    assert quoted_in(done.best_agent.instruction) == [rows[0][:2]]


async def test_the_block_goes_to_the_one_target(tmp_path):
    code = "from google.adk.agents import SequentialAgent\n"
    code += "other = LlmAgent(name='other', model=Simulated(), instruction='Idle.')\n"
    code += "other.before_agent_callback = lambda callback_context: None\n"
    code += "root_agent = SequentialAgent(name='flow', sub_agents=[worker])\n"
    project = await project_of(tmp_path, rows_of(90), code)
    done = await job_of(project, folder=tmp_path / "out").run()
    assert len(quoted_in(done.best_agent.sub_agents[0].instruction)) == 6
    assert len(quoted_in((tmp_path / "out/best_prompts/worker.txt").read_text())) == 6
    project = await project_of(tmp_path, rows_of(90), code + "root_agent.sub_agents += [other]")
    with pytest.raises(ValueError, match=r"name the target .* worker, other"):
        await job_of(project).run()


async def test_a_job_that_a_limit_stops_among_the_examples_resumes_and_pays_once(tmp_path):
    project = await project_of(tmp_path, rows_of(150))
    whole = await job_of(project, rounds=2).run()
    folder, size = tmp_path / "out", len(whole.receipt.cases)
    stopped = await job_of(project, rounds=2, folder=folder, max_total_calls=2 * size + 5).run()
    assert stopped.receipt.run.run_status == "budget_exceeded"
    assert stopped.best_agent.instruction == "Sort it."
    done = await job_of(project, rounds=2, folder=folder).run()
    assert done.best_agent.instruction == whole.best_agent.instruction
    assert done.receipt.root.started_calls == whole.receipt.root.started_calls
    with pytest.raises(ValueError, match="the rewrite rules changed"):
        await job_of(project, examples=5, folder=folder).run()


async def test_cases_that_cannot_be_quoted_are_refused_before_any_call(tmp_path):
    project = await project_of(
        tmp_path, [(f"{text} a@b.org", label) for text, label in rows_of(90)]
    )
    with pytest.raises(ValueError, match="no training case can be quoted"):
        await job_of(project, folder=tmp_path / "out").run()
    assert not (tmp_path / "out").exists()
    config, sampler = GEPARootAgentPromptOptimizerConfig(), ScriptedSampler(lambda *_: 0)
    optimizer = adk_runctx.GEPARootAgentPromptOptimizer(config, model=model_of(project))
    with pytest.raises(ValueError, match="no training case can be quoted"):
        await Job(optimizer, project.agent, sampler, rewrite=RewriteRules(examples=1)).run()
    assert model_of(project).asked == []


@pytest.mark.parametrize("value", [-1, 1.5, "3", True, None])
def test_the_number_of_examples_is_checked(value):
    with pytest.raises(ValueError, match="examples must be a whole number"):
        RewriteRules(examples=value)


async def test_examples_are_tested_even_if_every_proposal_is_rejected(tmp_path):
    project = await project_of(tmp_path, rows_of(150), "RULE *= 10")
    done = await job_of(project, examples=20, rounds=10, max_chars=300).run()
    assert done.receipt.proposals == 0
    assert done.receipt.test.gain.verdict == "better"


async def test_an_earlier_jobs_block_holds_no_prohibition_and_is_not_doubled(tmp_path):
    project = await project_of(tmp_path, rows_of(150))
    prompt = (await job_of(project).run()).best_agent.instruction
    project.agent.instruction = "Never guess. " + prompt.replace("topic", "Never topic")
    assert prohibitions_to_keep(project.agent.instruction, RewriteRules()) == ["Never guess."]
    with pytest.raises(ValueError, match="already quotes examples"):
        await job_of(project).run()


async def test_the_estimate_counts_the_block(tmp_path):
    project = await project_of(tmp_path, rows_of(150))
    few, many = [await job_of(project, examples=count).estimate() for count in (1, 20)]
    assert (few.seed, few.whole.calls) == (many.seed, many.whole.calls)
    assert many.whole.tokens - few.whole.tokens > 19 * 4 * few.whole.calls / 2


async def test_cells_are_quoted_as_the_json_that_they_spell():
    rows = [{"input": word, "size": "8", "code": "007", "note": "", "ok": "TRUE"} for word in WORDS]
    agent = seed_agent(model=(model := ScriptedModel()))
    columns = {"expected": ["size", "code", "note", "ok"]}
    given = {"cases": rows[:20], "columns": columns, "metric": "field_match"}
    await adk_runctx.optimize(agent, examples=1, rounds=0, **given)
    sent = "".join(each.config.system_instruction for each in model.requests)
    assert ' -> {"size": 8, "code": "007", "note": null, "ok": true}\n' in sent


@pytest.mark.parametrize("size", [30, 150])
async def test_examples_that_lose_go_back_to_the_training_cases(tmp_path, size):
    rows = [(f"other {text}", label) for text, label in rows_of(size)]
    project = await project_of(tmp_path, rows)
    await job_of(project, examples=20, rounds=10).run()
    shown = "".join(model_of(project).rewrites)
    training = inputs_of(project.sampler.get_train_example_ids(), rows)
    assert {text for text in training if text in shown} == training


def rows_with_a_state(*parts):
    """Each message comes once in each of these parts, from another user."""
    pairs = [(row, part) for row in rows_of(12) for part in parts]
    return [
        {"input": text, "expected": label, "split": part, "state": {"user": WORDS[n]}}
        for n, ((text, label), part) in enumerate(pairs)
    ]


@pytest.mark.parametrize("parts", [("train", "train"), ("train", "val")])
async def test_a_message_that_recurs_with_another_state_is_not_quoted(tmp_path, parts):
    agent = (await project_of(tmp_path, rows_of(30))).agent
    rows = [*rows_with_a_state(*parts), {"input": "topica", "expected": "first", "split": "val"}]
    with pytest.raises(ValueError, match="no training case can be quoted"):
        await adk_runctx.optimize(agent, cases=rows, metric="exact_match", examples=6, rounds=0)


async def test_a_test_case_whose_message_is_quoted_is_no_evidence(tmp_path):
    agent = (await project_of(tmp_path, rows_of(30))).agent
    rows = [{"input": text, "expected": label, "split": "val"} for text, label in rows_of(30)[12:]]
    rows += rows_with_a_state("train", "test")
    done = await adk_runctx.optimize(
        agent, cases=rows, metric="exact_match", examples=9, rounds=0, require="better"
    )
    assert done.receipt.test.best_score > 0.7
    assert (done.receipt.test.gain.cases, done.passed) == (3, False)


async def test_a_plain_prompts_examples_do_not_count_towards_its_gain(tmp_path):
    project = await project_of(tmp_path, rows_of(150))
    prompts = {"worker": (await job_of(project, examples=15).run()).best_agent.instruction}
    given = {"cases": tmp_path / "cases.csv", "metric": "exact_match", "prompts": prompts}
    assert (await adk_runctx.compare(project.agent, **given)).receipt.gain.cases == 135

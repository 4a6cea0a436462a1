"""`with_prompts` takes texts by name, from files as people save them, and from a job's folder."""

from pathlib import Path

import pytest
from google.adk.agents import LlmAgent

from adk_runctx import with_prompts
from adk_runctx._adk.prompts import prompts_of
from support import saved_jobs
from support.trees import TREES, Desk, desk_job, two_specialists

SAMPLES = Path(__file__).parents[1] / "samples"


def texts(tree):
    prompts = prompts_of(tree)
    everything = {tree.name: prompts.prompt} | prompts.agents
    return {name: text for name, text in everything.items() if text != f"ROLE_{name}."}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_for_the_root_and_a_folder_names_its_agents(tmp_path, encoding):
    (tmp_path / "billing.txt").write_bytes("\r\nCafé\r\n\r\nTwo\r\n\r\n".encode(encoding))
    (tmp_path / "._billing.txt").write_bytes(b"\0\5")
    root = two_specialists("")
    assert texts(with_prompts(root, tmp_path)) == {"billing": "Café\n\nTwo"}
    file = (tmp_path / "billing.txt").rename(tmp_path / "prompt.txt")
    assert texts(with_prompts(root, str(file))) == {"front": "Café\n\nTwo"}
    assert texts(root) == {}


def test_the_copy_can_be_changed_and_its_callbacks_are_its_own():
    class Counting(LlmAgent):
        def count(self, **_):
            return self

    root = Counting(name="front", tools=[print])
    root.before_agent_callback = [root.count]
    copy = with_prompts(root, {})
    copy.tools.clear()
    assert copy.before_agent_callback[0]() is copy
    assert root.tools == [print]


@pytest.mark.anyio
async def test_a_jobs_folder_means_its_whole_best_candidate_with_any_edit(tmp_path, caplog):
    root = two_specialists(llm := Desk())
    await desk_job(llm, root, targets=["billing"], folder=tmp_path / "1").run()
    seed = with_prompts(root, tmp_path / "1")
    job = desk_job(llm, seed, queues="abc", targets=["shipping"], folder=tmp_path / "2")
    done = await job.run()
    assert done.receipt.baseline_score == 2 / 3
    assert done.receipt.best_score == 1
    assert texts(with_prompts(root, tmp_path / "2")) == texts(done.best_agent)
    assert "too: billing" in caplog.text
    (tmp_path / "2/best_prompts/shipping.txt").write_text("Edited.\n")
    assert texts(with_prompts(root, tmp_path / "2")) == texts(seed) | {"shipping": "Edited."}


@pytest.mark.parametrize("sample", ["run-v1", "job-v1", "63ddc1d/simple-stopped"])
def test_an_older_folder_gives_its_best_prompt(sample):
    best = with_prompts(saved_jobs.agent(), SAMPLES / sample).instruction
    assert best == (SAMPLES / sample / "best_prompt.txt").read_text()


@pytest.mark.parametrize(
    ("tree", "files", "path", "words"),
    [
        (
            "transfer",
            {"biling.txt": "a"},
            "",
            "'biling'.*front, billing",
        ),
        ("transfer", {"*.txt": "a"}, "", "no agent's name"),
        ("transfer", {"a.md": "a"}, "", "holds no prompt"),
        ("transfer", {"a.txt": " \n"}, "a.txt", "holds no prompt"),
        ("transfer", {"front.txt": "a", "billing.txt": ""}, "", "no prompt for billing"),
        ("transfer", {"billing.txt": "a"}, "billing.txt", "another agent"),
        ("transfer", {}, "nowhere.txt", "cannot read"),
        ("transfer", {"calls.jsonl": ""}, "", "best prompt"),
        ("a workflow", {"a.txt": "a"}, "a.txt", "'flow'.*LlmAgent"),
        (
            "transfer",
            {"calls.jsonl": "", "best_prompt.txt": "a", "best_skills.json": '{"gone": "a"}'},
            "",
            "skills.*gone",
        ),
    ],
)
def test_prompts_that_have_no_place_are_refused(tmp_path, tree, files, path, words):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=words):
        with_prompts(TREES[tree](""), tmp_path / path)


@pytest.mark.anyio
async def test_a_functions_name_never_becomes_an_instruction(tmp_path):
    def computed(_):
        return "ROLE_front."

    root = two_specialists(llm := Desk())
    root.instruction = root.sub_agents[2].instruction = computed
    await desk_job(llm, root, targets=["billing"], folder=tmp_path).run()
    assert list(texts(with_prompts(two_specialists(llm), tmp_path))) == ["billing"]

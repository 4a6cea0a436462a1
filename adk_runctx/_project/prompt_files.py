"""`with_prompts`: a tree with other instructions, as a user names them or has saved them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.workflow import BaseNode

from .._adk.prompts import prompts_of
from .._adk.targets import EVERY_AGENT, rewritable_agents, tree_with_texts
from .._adk.tree import N, checked_root
from .._core.candidates import Prompts, join_names
from .._core.errors import BadInput
from .._jobs.record import TargetSpec
from .._jobs.storage import formats
from .._jobs.storage.scores_file import read_record
from .._jobs.text_files import read_json, read_text
from . import input_log


def with_prompts(agent: N, prompts: Mapping[str, str] | str | os.PathLike[str]) -> N:
    """Return a copy of an agent's whole tree that has other instructions.

    Args:
        agent: An agent or a workflow. It is not changed.
        prompts: Texts by agents' names, or a path: to a text file for the root, to a folder of
            `NAME.txt` files, or to a job's folder, which means its best candidate.
    """
    checked_root("agent", agent)
    if isinstance(prompts, Mapping):
        if not all(isinstance(each, str) for pair in prompts.items() for each in pair):
            raise TypeError("prompts must map agents' names to texts")
        return tree_with_texts(agent, _for_known_agents(agent, dict(prompts)), {})
    if not os.fspath(prompts):
        raise BadInput("the path of the prompts is empty")
    path = Path(prompts)
    if any((path / name).is_file() for name in (formats.SCORES, formats.JOURNAL)):
        return _with_a_jobs_best(agent, path)
    texts = _texts_in(path) if path.is_dir() else _for_the_root(agent, path)
    if not texts:
        raise BadInput(f"{path} holds no prompt: give a text file, or a folder of NAME.txt files")
    return tree_with_texts(agent, _of_files(agent, texts, path), {})


def _with_a_jobs_best(root: N, folder: Path) -> N:
    """The record has every agent's text. The files have those that the user may have edited."""
    files = _texts_in(folder / formats.BEST_PROMPTS)
    if (folder / formats.BEST_PROMPT).exists():
        files |= _for_the_root(root, folder / formats.BEST_PROMPT)
    record, now = read_record(folder), prompts_of(root)
    if not files:
        raise BadInput(f"the job in {folder} has not written a best prompt yet")
    best = record.best_prompts if record else Prompts("")
    aim = record.aim if record else TargetSpec()
    texts = {name: text for name, text in best.agents.items() if name in now.agents}
    if aim.root not in (None, root.name):
        input_log.warning(f"the job in {folder} was on {aim.root!r}, and not on {root.name!r}")
    # For an instruction that is a function, the record has only the function's name.
    elif best.prompt and (root.name in files or not best.prompt.isidentifier()):
        texts[root.name] = best.prompt
    own = now.agents | {root.name: now.prompt}
    if reverted := [name for name in texts if name not in files and texts[name] != own[name]]:
        input_log.warning(
            f"the job in {folder} also ran with other prompts for agents that it did not "
            f"rewrite, and those are used too: {join_names(reverted)}"
        )
    exact = {name: Prompts(text).candidate for name, text in texts.items()}
    edited = {n: text for n, text in files.items() if Prompts(text).candidate != exact.get(n)}
    skills = best.skills | _skills_in(folder / formats.BEST_SKILLS, now)
    return tree_with_texts(root, texts | _of_files(root, edited, folder), skills)


def _for_known_agents(root: BaseNode, texts: dict[str, str]) -> dict[str, str]:
    if EVERY_AGENT in texts:
        raise BadInput(f"{EVERY_AGENT!r} is no agent's name: give each agent a text of its own")
    rewritable_agents(root, texts)
    return texts


def _of_files(root: BaseNode, texts: dict[str, str], path: Path) -> dict[str, str]:
    """A file that was emptied is a mistake more often than a wish for no instruction."""
    agents = rewritable_agents(root, _for_known_agents(root, texts))
    if emptied := [name for name, agent in agents.items() if agent.instruction and not texts[name]]:
        raise BadInput(f"{path} holds no prompt for {join_names(emptied)}: the file is empty")
    return texts


def _for_the_root(root: BaseNode, file: Path) -> dict[str, str]:
    text = read_text(file).strip()
    if not isinstance(root, LlmAgent):
        raise BadInput(
            f"{file} is a prompt for the root, but {root.name!r} is no LlmAgent: "
            "give a folder with a NAME.txt for each agent"
        )
    if file.stem != root.name and file.stem in prompts_of(root).agents:
        raise BadInput(
            f"a single file is a prompt for the root, but {file.name} is named for another agent: "
            "give its folder"
        )
    return {root.name: text}


def _texts_in(folder: Path) -> dict[str, str]:
    """Editors and macOS leave hidden copies beside a file."""
    return {file.stem: read_text(file).strip() for file in sorted(folder.glob("[!.]*.txt"))}


def _skills_in(file: Path, now: Prompts) -> dict[str, str]:
    skills = read_json(file) if file.exists() else {}
    if not isinstance(skills, dict) or not all(isinstance(each, str) for each in skills.values()):
        raise BadInput(f"{file} must map skills' names to texts")
    if unknown := [name for name in skills if name not in now.skills]:
        raise BadInput(f"{file} has skills that the agent lacks: {join_names(unknown)}")
    return skills

"""`with_prompts`: copies an agent tree with instructions from a mapping, files or a job."""

import os
from collections.abc import Mapping
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.workflow import BaseNode

from .._adk.prompts import prompts_of
from .._adk.targets import EVERY_AGENT, rewritable_agents, tree_with_texts
from .._adk.tree import N, checked_root
from .._cases import input_log
from .._cases.seen_cases import add_search
from .._core.candidates import Prompts, join_names
from .._core.errors import BadInput
from .._folder import formats
from .._folder.scores_file import read_record
from .._record.verdict import prompts_to_use
from .._runtime.text_files import read_json, read_text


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
        _agents_named(agent, prompts)
        return tree_with_texts(agent, dict(prompts), {})
    if not os.fspath(prompts):
        raise BadInput("the path of the prompts is empty")
    path = Path(prompts)
    if any((path / name).is_file() for name in (formats.SCORES, formats.JOURNAL)):
        changed = _with_best_of_job(agent, path)
    elif texts := _read_prompt_folder(path) if path.is_dir() else _read_root_prompt(agent, path):
        changed = tree_with_texts(agent, _check_file_texts(agent, texts, path), {})
    else:
        raise BadInput(f"{path} holds no prompt: give a text file, or a folder of NAME.txt files")
    _note_the_search_around(path.resolve(), changed)
    return changed


def _note_the_search_around(path: Path, agent: BaseNode) -> None:
    """If `path` is a search's folder or lies in one, mark the agent with the cases that it saw."""
    for folder in (path, *path.parents[:2]):
        try:
            record = read_record(folder)
        except BadInput as problem:
            if (folder / formats.JOURNAL).exists():
                input_log.warning(f"{problem}, so the cases that this search saw are unknown")
        else:
            if record is not None and not record.is_a_comparison:
                add_search(agent, folder.name, record)


def _with_best_of_job(root: N, folder: Path) -> N:
    """Return the tree with a job's best candidate, and any edits to its best-prompt files.

    The job's record has every agent's exact text. The files have only the rewritten agents' texts,
    and are used where the user has edited them.
    """
    files = _read_prompt_folder(folder / formats.BEST_PROMPTS)
    if (folder / formats.BEST_PROMPT).exists():
        files |= _read_root_prompt(root, folder / formats.BEST_PROMPT)
    record, current = read_record(folder), prompts_of(root)
    if not files:
        raise BadInput(f"the job in {folder} has not written a best prompt yet")
    best = prompts_to_use(record) if record else Prompts("")
    # Files that hold a prompt which lost its test are the job's own, and no edits.
    written = record.best_prompts if record and record.has_loser_in_files else best
    texts = {name: text for name, text in best.agents.items() if name in current.agents}
    # If the root's instruction was a function, the record has only the function's name.
    has_root_text = best.prompt and (root.name in files or not best.prompt.isidentifier())
    if record and record.target_spec.root not in (None, root.name):
        input_log.warning(
            f"the job in {folder} was on {record.target_spec.root!r}, and not on {root.name!r}"
        )
    elif has_root_text:
        texts[root.name] = best.prompt
    in_tree = current.agents | {root.name: current.prompt}
    if reverted := [name for name in texts if name not in files and texts[name] != in_tree[name]]:
        input_log.warning(
            f"the job in {folder} also ran with other prompts for agents that it did not "
            f"rewrite, and those are used too: {join_names(reverted)}"
        )
    in_file = _read_skills(folder / formats.BEST_SKILLS, current)
    skills = best.skills | {n: text for n, text in in_file.items() if text != written.skills.get(n)}
    recorded = texts if written is best else written.agents | {root.name: written.prompt}
    edits = _check_file_texts(root, _edited_files(files, recorded), folder)
    return tree_with_texts(root, texts | edits, skills)


def _edited_files(files: dict[str, str], recorded: dict[str, str]) -> dict[str, str]:
    """Return the files' texts that differ from the recorded ones, compared as candidates are."""
    digests = {name: Prompts(text).candidate for name, text in recorded.items()}
    return {n: text for n, text in files.items() if Prompts(text).candidate != digests.get(n)}


def _agents_named(root: BaseNode, texts: Mapping[str, str]) -> dict[str, LlmAgent]:
    """Return the agents that `texts` is for. Raise `BadInput` unless each key names just one."""
    if EVERY_AGENT in texts:
        raise BadInput(f"{EVERY_AGENT!r} is no agent's name: give each agent a text of its own")
    return rewritable_agents(root, texts)


def _check_file_texts(root: BaseNode, texts: dict[str, str], path: Path) -> dict[str, str]:
    """Check the names of texts read from files, and that none would erase an instruction.

    An emptied file is more often a mistake than a wish for no instruction.
    """
    agents = _agents_named(root, texts)
    if emptied := [name for name, agent in agents.items() if agent.instruction and not texts[name]]:
        raise BadInput(f"{path} holds no prompt for {join_names(emptied)}: the file is empty")
    return texts


def _read_root_prompt(root: BaseNode, file: Path) -> dict[str, str]:
    """Read a single file as the root agent's instruction, keyed by the root's name."""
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


def _read_prompt_folder(folder: Path) -> dict[str, str]:
    """Read each `NAME.txt`. Hidden files, which editors and macOS leave behind, are skipped."""
    return {file.stem: read_text(file).strip() for file in sorted(folder.glob("[!.]*.txt"))}


def _read_skills(file: Path, current: Prompts) -> dict[str, str]:
    """Read a job's file of best skills, if it exists. Each must be a skill that the tree has."""
    skills = read_json(file) if file.exists() else {}
    if not isinstance(skills, dict) or not all(isinstance(each, str) for each in skills.values()):
        raise BadInput(f"{file} must map skills' names to texts")
    if unknown := [name for name in skills if name not in current.skills]:
        raise BadInput(f"{file} has skills that the agent lacks: {join_names(unknown)}")
    return skills

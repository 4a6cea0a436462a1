"""Builds the `Job`, `Comparison` or `Evaluation` that the options describe, with its plan."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from google.adk.models.registry import LLMRegistry
from google.adk.workflow import BaseNode

from .._adk.optimizers.table import built_in_named
from .._adk.seams.evaluation import local_eval_config
from .._adk.seams.optimizers import config_of
from .._adk.targets import Targets
from .._adk.tree import llm_agents_in
from .._cases import input_log
from .._cases.api_keys import check_key
from .._cases.loading import Project
from .._cases.origin import samplers_for
from .._cases.validation import as_bad_input
from .._core.errors import BadInput
from .._core.observer_events import Observer
from .._core.rewrite_rules import NO_RULES, RewriteRules, prohibitions_to_keep
from .._folder.read_only import job_in
from .._folder.scores_file import read_record
from .._folder.setup import Setup
from .._job import comparison, job
from .._job.prompt_files import with_prompts
from .._job.search_work import shortening_for
from .._job.work import setup_of
from .._runtime.terminal import counted
from .._runtime.text_files import read_text
from .limits import limits_for
from .optimizer_config import optimizer_for
from .options import Options
from .plan import RunPlan, SearchPlan

_ROUNDS_WITH_CASES = 10
_CONCURRENCY = 4


class _Common(NamedTuple):
    """What both kinds of job get from the options and the folder."""

    setup: Setup
    project: Project
    """With the split and models of the folder, for the plan. A job fits its own, under the lock."""
    settings: dict[str, Any]
    note_on_limits: str


def job_for(
    options: Options, loaded: Project, optimizer_config: object, observers: list[Observer]
) -> tuple[Any, RunPlan]:
    """`observers` are added to those of the options."""
    common = _common(options, loaded)
    common.settings["observers"] = [*observers, *common.settings.get("observers", ())]
    if options.command == "optimize":
        return _search_for(options, loaded, common, optimizer_config)
    return _comparison_for(options, loaded, common)


def _common(options: Options, project: Project) -> _Common:
    folder, setup = options.folder, Setup()
    with suppress(BadInput):  # The run says what is wrong with the folder, once it has the lock.
        setup = setup_of(folder, *job_in(folder), project.sampler) if folder else setup
    sampler, test, _ = samplers_for(setup, project.sampler, project.test_sampler, project.agent)
    limits, note = limits_for(options, setup, folder)
    parallelism = local_eval_config(project.sampler).parallelism
    settings = options.job_settings | limits
    settings.setdefault("concurrency", parallelism or _CONCURRENCY)
    settings |= {"folder": folder, "app": project.app, "gates": options.gates}
    fitted: dict[str, Any] = {"sampler": sampler, "test_sampler": test}
    return _Common(setup, dataclasses.replace(project, **fitted), settings, note)


def _with_prompts(agent: BaseNode, given: Path | Mapping[str, str] | None, here: Path) -> BaseNode:
    return with_prompts(agent, here / given if isinstance(given, Path) else given or {})


def _search_for(
    options: Options, loaded: Project, common: _Common, optimizer_config: object
) -> tuple[job.Job, RunPlan]:
    setup, project, settings, note = common
    has_cases = options.cases is not None
    seed = project.agent
    if options.prompts is not None:
        seed = _with_prompts(seed, options.prompts, options.started_in)
    if options.gates and project.test_sampler is None:
        raise BadInput(
            "the gates need a test, and this search has no test cases: "
            "give more cases, a --split with a test share, or --test-set NAME"
        )
    built_in = built_in_named(options.optimizer)
    several = built_in.rewrites_several_agents
    targets = Targets(seed, options.target or None, rewrites_several_agents=several)
    targets.require_text_instruction()
    rounds, rules = options.rounds, _rewrite_rules(options)
    if rounds is None and has_cases and not options.optimizer_config_file_path:
        rounds = _ROUNDS_WITH_CASES
    borrows = has_cases or setup.borrows_models
    optimizer = optimizer_for(options, optimizer_config, project.sampler, targets, borrows=borrows)
    search = job.Job(
        optimizer,
        seed,
        loaded.sampler,
        targets=options.target or None,
        test=loaded.test_sampler,
        rounds=rounds,
        rewrite=rules,
        **settings,
    )
    if options.dry_run:  # A real run is about to make these checks itself.
        job.check_input_of(search)
    rows = {"Search": f"{options.optimizer} with {config_of(optimizer).optimizer_model}"}
    rows["Search"] += "" if rounds is None else f", up to {counted(rounds, 'round')}"
    if kept := sum(len(prohibitions_to_keep(text, rules or NO_RULES)) for text in targets.texts):
        rows["Kept"] = f"{counted(kept, 'prohibition')} of the seed (--keep none lets them go)"
    if task := shortening_for(targets, rules or NO_RULES, built_in):
        with suppress(BadInput):  # A folder keeps the task that it began with.
            earlier = read_record(options.folder) if options.folder else None
            if earlier is None or earlier.shortening:
                rows["Task"] = f"shorten the seed to at most {task.max_chars:,} characters"
    of_the_search = SearchPlan(targets, rules or NO_RULES, setup.test_ids)
    return search, RunPlan(project, seed, targets.names, rows, note, options, of_the_search)


def _rewrite_rules(options: Options) -> RewriteRules | None:
    """Return `None` if ADK's requests are to stay as they are."""
    files = [each for each in options.keep if each is not None]
    has_a_rule = (
        options.guidance or files or options.examples or options.max_prompt_chars is not None
    )
    is_stated = options.cases is not None or bool(has_a_rule)
    feedback = is_stated if options.feedback is None else options.feedback
    if not (is_stated or feedback or options.keep):
        return None
    passages = tuple(read_text(options.started_in / path) for path in files)
    with as_bad_input("--max-prompt-chars or --keep"):
        return RewriteRules(
            guidance=options.guidance,
            max_chars=options.max_prompt_chars,
            keep=passages,
            feedback=feedback,
            examples=options.examples,
            keep_prohibitions=None not in options.keep,
        )


def _comparison_for(
    options: Options, loaded: Project, common: _Common
) -> tuple[comparison.Comparison | comparison.Evaluation, RunPlan]:
    _, project, settings, note = common
    given = {"Baseline": options.baseline_prompts, "Candidate": options.prompts}
    given = {"Scored": options.prompts} if options.command == "eval" else given
    sides = [_with_prompts(project.agent, each, options.started_in) for each in given.values()]
    targets = [] if options.model is None else _set_model(options.model, sides[-1], options.target)
    if options.target and options.model is None:
        input_log.warning("--target only says who gets --model, so without that it does nothing")
    kind: Any = comparison.Evaluation if options.command == "eval" else comparison.Comparison
    run = kind(*sides, loaded.sampler, repeats=options.repeats, **settings)
    if options.dry_run:
        comparison.check_input_of(run)
    own = options.agent if isinstance(options.agent, str) else "the agent"
    rows = {
        label: "the prompts given" if isinstance(each, Mapping) else f"the prompts in {each or own}"
        for label, each in given.items()
    }
    rows |= {"Its model": options.model or "", "Repeats": f"{options.repeats:,}"}
    return run, RunPlan(project, sides[-1], targets, rows, note, options)


def _set_model(model: str, candidate: BaseNode, targets: tuple[str, ...]) -> list[str]:
    """Give each target this model, and return their names. `candidate` is our own copy."""
    with as_bad_input(f"--model {model!r}"):
        check_key(LLMRegistry.new_llm(model))
    names = Targets(candidate, targets or None, rewrites_several_agents=True).names
    for agent in llm_agents_in(candidate):
        if agent.name in names:
            agent.model = model
    return names

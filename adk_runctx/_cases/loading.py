"""Loads what `adk optimize` loads, and checks all of it before anything is spent."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._core.errors import BadInput
from .columns import ROLES
from .files import load_dotenv, read_sampler_config
from .set_files import (
    LIST_OF_ROWS,
    read_rows,
    read_sets,
    refuse_configs_in_subfolders,
    refuse_unreadable_cells,
)
from .split import NO_SPLIT, parse_shares

if TYPE_CHECKING:
    from google.adk.apps import App
    from google.adk.optimization.local_eval_sampler import LocalEvalSampler
    from google.adk.workflow import BaseNode

    from .plan import Plan

_MANY_OBJECTS = 200_000


@dataclass(frozen=True)
class Project:
    """A root agent or workflow, its `App` if it has one, and samplers of its cases.

    The validation cases of `test_sampler` are the test set. Without a test set it is `None`.
    """

    agent: BaseNode
    app: App | None
    sampler: LocalEvalSampler
    test_sampler: LocalEvalSampler | None = None
    _source: Any = field(default=None, kw_only=True, repr=False, compare=False)


def plan_of(project: Project, test_ids: list[str] | None = None) -> Plan:
    """Return the description of a project that `load_project` has loaded."""
    from .plan import describe

    return describe(project._source, project.sampler, project.test_sampler, test_ids)


def metrics_file_of(project: Project) -> Path | None:
    file: Path | None = project._source.metrics_file
    return file


async def load_project(
    agent_dir: str | os.PathLike[str] | BaseNode | App,
    sampler_config: str | os.PathLike[str] | None = None,
    *,
    validation_eval_set: str | os.PathLike[str] | None = None,
    test_eval_set: str | os.PathLike[str] | None = None,
    cases: str | os.PathLike[str] | Iterable[Mapping[str, Any]] | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    metrics: Iterable[str | Callable[..., Any]] | Mapping[Any, float | None] | None = None,
    rubrics: Iterable[str] | None = None,
    judge_model: str | None = None,
    split: str | tuple[float, float, float] | None = None,
) -> Project:
    """Load an agent's folder, with its `.env`, and a file of cases or a sampler config's sets.

    Each call runs the agent's code anew. Bad input is a `ValueError`, and warnings are logged.
    `metrics`, `rubrics`, `judge_model` and `split` go with `cases` only.

    Args:
        agent_dir: A folder that `adk run` or `adk optimize` takes, or else an agent or an `App`.
        sampler_config: A JSON file that holds ADK's `LocalEvalSamplerConfig`.
        validation_eval_set: A set to validate on, with all its cases, in place of any other.
        test_eval_set: A set to test on, with all its cases, in place of any other.
        cases: A file of cases, an eval set or a list of rows, in place of `sampler_config`.
        columns: The column for a role, such as `{"input": "utterance"}`. "" means no column.
            `input` and `expected` may have a list of columns.
        metrics: Names of metrics, functions or "FILE.py:FUNCTION". A mapping gives each a
            threshold, where `None` means its default.
        rubrics: Texts that say what a good answer does. They are added to every case.
        judge_model: The name of the judges' model. By default they borrow the agent's.
        split: The shares of training, validation and test. The default is "20/20/60".
    """
    given_folder = agent_dir if isinstance(agent_dir, str | os.PathLike) else None
    folder = Path(given_folder or "").resolve()  # noqa: ASYNC240
    file, rows = (cases, None) if isinstance(cases, str | os.PathLike) else (None, cases)
    if not folder.is_dir():
        raise BadInput(f"{agent_dir} is not a folder")
    given = {"validation": validation_eval_set, "test": test_eval_set}
    named_sets = {part: os.fspath(name) for part, name in given.items() if name is not None}
    if file is not None and not os.fspath(file):
        raise BadInput("cases is empty: name a file")
    if empty := next((part for part, name in named_sets.items() if not name), None):
        raise BadInput(f"{empty}_eval_set is empty: name a set, or leave it out")
    if (sampler_config is None) == (cases is None):
        raise BadInput("give a file of cases or a sampler config, and not both")
    metrics = metrics if isinstance(metrics, Mapping) else _listed(metrics)
    rubrics, columns = _listed(rubrics), columns or {}
    options = {"metrics": metrics, "rubrics": rubrics, "judge_model": judge_model, "split": split}
    if cases is None and (option := next(filter(options.get, options), None)):
        raise BadInput(f"{option} can be given with a file of cases, but not with a sampler config")
    if unknown := [role for role in columns if role not in ROLES]:
        raise BadInput(f"a column cannot be {unknown[0]!r}; the roles are {', '.join(ROLES)}")
    shares: Any = split if split is None or split is NO_SPLIT else parse_shares(split)
    if given_folder is not None:
        load_dotenv(folder)  # Some libraries read the environment as they are imported.
    path = Path(file or sampler_config or LIST_OF_ROWS)
    with _collector_paused(), _naming_the_extra():
        if cases is None:
            data, names = read_sampler_config(path, folder)
            files = read_sets(names | named_sets, folder, path.parent, columns)
        elif file is None:
            files = {"train": read_rows(rows, columns)} | read_sets(
                named_sets, folder, None, columns
            )
        else:
            files = read_sets({"train": os.fspath(file)} | named_sets, folder, None, columns)
            if not metrics:
                refuse_configs_in_subfolders(files["train"])

        # Importing ADK takes seconds, so all that can be checked without it comes first.
        from .._adk.seams.libraries import defer_metric_libraries

        defer_metric_libraries()
        from .agents import check_models, fresh_imports, load_agent, loaded_code, root_and_app
        from .case_metrics import with_default_thresholds
        from .eval_sets import load_sets
        from .functions import InAFile, evaluators_for
        from .row_cases import name_the_agent_in
        from .sampler_config import checked_config
        from .samplers import build_samplers
        from .source import source_of_config, source_of_file
        from .source_code import code_in

        sets = load_sets(files, folder, in_a_config=cases is None)
        if cases is None:
            for key in {"eval_config", "evalConfig"}.intersection(
                data if isinstance(data, dict) else ()
            ):
                data[key] = with_default_thresholds(data[key])
            config = checked_config(data, path, folder)
            if "validation" in named_sets:
                config.validation_eval_case_ids = None
            source = source_of_config(sets, path, config)
        else:
            source = source_of_file(sets, path, metrics, rubrics, shares)
    with nullcontext("") if given_folder is None else fresh_imports(folder) as package_name:
        agent, app = root_and_app(
            await load_agent(folder, package_name) if package_name else agent_dir
        )
        app_name = folder.name if package_name else (app or agent).name
        check_models(agent, app)
        name_the_agent_in(source.cases, agent)
        functions = source.config.functions
        evaluators = evaluators_for(functions, folder, package_name)
        named_files = (each.file for each in functions.values() if isinstance(each, InAFile))
        code = code_in(named_files, loaded_code(package_name))
        with _naming_the_extra():
            samplers = build_samplers(source, app_name, agent, judge_model, code, evaluators)
        if source.config.reads_rows:
            refuse_unreadable_cells(files.values())
        return Project(agent, app, *samplers, _source=source)


@contextmanager
def _naming_the_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        problem = "load_project needs the 'cli' extra of adk-runctx"
        raise ImportError(f"{problem}; missing: {error.name or error}", name=error.name) from error


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Much of the time would go to searching new modules and cases for garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            # This makes them old at once. Otherwise each generation would search them again.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def _listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, str) or callable(items) else list(items or ())

"""`compare`: a `Comparison` of a loaded project's agent with a changed copy of it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from google.adk.models.registry import LLMRegistry
from google.adk.workflow import BaseNode

from .._adk.case_contents import short_digests
from .._adk.metering.samplers import AnySampler
from .._adk.targets import Targets
from .._adk.tree import llm_agents_in
from .._jobs.comparison import Comparison, add_notes
from .._jobs.results import ComparisonResult
from .._jobs.storage.scores_file import read_record
from .._jobs.terminal import one_line
from .._project import input_log
from .._project.configs import as_bad_input
from .._project.keys import check_key
from .._project.loading import Project
from .._project.prompt_files import with_prompts
from . import result_text
from .options import Options
from .running import Command


class Comparing(Command[ComparisonResult]):
    def __init__(self, options: Options, project: Project) -> None:
        given = options.baseline_prompts, options.prompts
        paths = [None if path is None else options.started_in / path for path in given]
        self._baseline, self._candidate = (with_prompts(project.agent, p or {}) for p in paths)
        if options.model is not None:
            _give_the_model(options.model, self._candidate, options.target)
        elif options.target:
            input_log.warning(
                "--target only says who gets --model, so without that it does nothing"
            )
        notes = [note for path in filter(None, paths) for note in _if_seen(path, project.sampler)]
        super().__init__(options, project)
        self._comparison = Comparison(
            self._baseline,
            self._candidate,
            project.sampler,
            repeats=options.repeats,
            **self.settings,
        )
        add_notes(self._comparison, notes)

    async def run(self) -> ComparisonResult:
        return await self._comparison.run(self.context)

    def lines_above_the_report(self, done: ComparisonResult) -> list[str]:
        lines = [result_text.render(self._baseline, self._candidate, done.receipt)]
        if self.options.model is not None:
            lines.append(f"The candidate's model is {one_line(self.options.model)}.")
        return [*lines, ""]


def _give_the_model(model: str, candidate: BaseNode, targets: tuple[str, ...]) -> None:
    with as_bad_input(f"--model {model!r}"):
        check_key(LLMRegistry.new_llm(model))
    names = Targets(candidate, targets or None, is_gepa=True).names
    for agent in llm_agents_in(candidate):
        if agent.name in names:
            agent.model = model


def _if_seen(path: Path, sampler: AnySampler) -> Iterator[str]:
    """Say so if `path` is the folder of a search that ran some of these very cases."""
    if (record := read_record(path)) is None:
        return
    cases, seen = [*short_digests(sampler, "validation").values()], set(record.case_digests)
    if not seen:  # An older folder has only the ids.
        cases = sampler.get_validation_example_ids()
        seen = {*record.validation_ids, *sampler.get_train_example_ids()}
    if shared := sum(case in seen for case in cases):
        yield (
            f"the search in {path.name!r} has seen {shared:,} of these {len(cases):,} cases and "
            "adapted to them, so they flatter its prompts: only cases that it never saw give an "
            "unbiased figure"
        )

"""`compare`: a `Comparison` of a loaded project's agent with a changed copy of it."""

from pathlib import Path

from google.adk.models.registry import LLMRegistry
from google.adk.workflow import BaseNode

from .._adk.evaluation.fingerprint import case_digests_by_id
from .._adk.metering.samplers import AnySampler
from .._adk.targets import Targets
from .._adk.tree import llm_agents_in
from .._jobs.comparison import Comparison, note_seen_cases
from .._jobs.results import ComparisonResult
from .._jobs.storage.scores_file import read_record
from .._jobs.terminal import one_line
from .._project import input_log
from .._project.api_keys import check_key
from .._project.loading import Project
from .._project.prompt_files import with_prompts
from .._project.validation import as_bad_input
from .options import Options
from .running import Command


class CompareCommand(Command[ComparisonResult]):
    """Builds the two sides from the flags, and runs the comparison."""

    def __init__(self, options: Options, project: Project) -> None:
        given = options.baseline_prompts, options.prompts
        paths = [None if path is None else options.started_in / path for path in given]
        baseline, candidate = (with_prompts(project.agent, path or {}) for path in paths)
        if options.model is not None:
            _set_model(options.model, candidate, options.target)
        elif options.target:
            input_log.warning(
                "--target only says who gets --model, so without that it does nothing"
            )
        seen = {path.name: _cases_seen(path, project.sampler) for path in filter(None, paths)}
        super().__init__(options, project)
        self._comparison = Comparison(
            baseline, candidate, project.sampler, repeats=options.repeats, **self.settings
        )
        note_seen_cases(self._comparison, {name: count for name, count in seen.items() if count})

    async def run(self) -> ComparisonResult:
        return await self._comparison.run(self.context)

    def extra_lines(self, done: ComparisonResult) -> list[str]:
        model = self.options.model
        return [] if model is None else [f"The candidate's model is {one_line(model)}."]


def _set_model(model: str, candidate: BaseNode, targets: tuple[str, ...]) -> None:
    """Give each target this model. `candidate` is our own copy, so it is changed in place."""
    with as_bad_input(f"--model {model!r}"):
        check_key(LLMRegistry.new_llm(model))
    names = Targets(candidate, targets or None, rewrites_several_agents=True).names
    for agent in llm_agents_in(candidate):
        if agent.name in names:
            agent.model = model


def _cases_seen(path: Path, sampler: AnySampler) -> int:
    """If `path` is a search's folder, return how many of the cases to compare on it has run."""
    if (record := read_record(path)) is None:
        return 0
    cases, seen = [*case_digests_by_id(sampler, "validation").values()], set(record.case_digests)
    if not seen:  # The record has only ids to go by.
        cases = sampler.get_validation_example_ids()
        seen = {*record.validation_ids, *sampler.get_train_example_ids()}
    return sum(case in seen for case in cases)

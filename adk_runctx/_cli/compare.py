"""`compare`: a `Comparison` of a loaded project's agent with a changed copy of it."""

from google.adk.models.registry import LLMRegistry
from google.adk.workflow import BaseNode

from .._adk.targets import Targets
from .._adk.tree import llm_agents_in
from .._cases import input_log
from .._cases.api_keys import check_key
from .._cases.loading import Project
from .._cases.validation import as_bad_input
from .._job.comparison import Comparison, check_input_of, settings_of
from .._job.prompt_files import with_prompts
from .._job.results import ComparisonResult
from .options import Options
from .plan import plan_lines
from .running import Command


class CompareCommand(Command[ComparisonResult]):
    """Builds the two sides from the flags, and runs the comparison."""

    def __init__(self, options: Options, project: Project, folder: str) -> None:
        super().__init__(options, project, folder)
        given = options.baseline_prompts, options.prompts
        paths = [None if path is None else options.started_in / path for path in given]
        baseline, candidate = (with_prompts(project.agent, path or {}) for path in paths)
        if options.model is not None:
            _set_model(options.model, candidate, options.target)
        elif options.target:
            input_log.warning(
                "--target only says who gets --model, so without that it does nothing"
            )
        self._comparison = Comparison(
            baseline, candidate, project.sampler, repeats=options.repeats, **self.settings
        )
        settings_of(self._comparison).rechecks_a_loss = options.require == "not-worse"

    def plan(self) -> list[str]:
        options, root = self.options, self.project.agent
        if options.dry_run:  # A real run is about to make these checks itself.
            check_input_of(self._comparison, self.setup)
        rows = {
            "Baseline": f"the prompts in {options.baseline_prompts or options.agent_dir_as_given}",
            "Candidate": f"the prompts in {options.prompts or options.agent_dir_as_given}",
            "Its model": options.model or "",
            "Repeats": f"{options.repeats:,}",
        }
        targets = _targets(root, options.target) if options.model else []
        return plan_lines(self.planned, root, targets=targets, is_a_search=False, other_rows=rows)

    async def run(self) -> ComparisonResult:
        return await self._comparison.run(self.context)


def _targets(root: BaseNode, names: tuple[str, ...]) -> list[str]:
    return Targets(root, names or None, rewrites_several_agents=True).names


def _set_model(model: str, candidate: BaseNode, targets: tuple[str, ...]) -> None:
    """Give each target this model. `candidate` is our own copy, so it is changed in place."""
    with as_bad_input(f"--model {model!r}"):
        check_key(LLMRegistry.new_llm(model))
    names = _targets(candidate, targets)
    for agent in llm_agents_in(candidate):
        if agent.name in names:
            agent.model = model

"""`optimize`: a `Job` on a loaded project."""

import asyncio
import json

from google.adk.workflow import BaseNode

from .._adk.optimizers.table import built_in_named
from .._adk.targets import Targets
from .._core.errors import OptimizationStopped
from .._jobs.job import Job
from .._jobs.reporting.summary import cost_text
from .._jobs.results import JobResult
from .._jobs.terminal import one_line
from .._project.loading import Project
from .._project.optimizer_config import build_optimizer
from .._project.prompt_files import with_prompts
from .options import Options
from .running import Command, Output, exit_status_after


class OptimizeCommand(Command[JobResult]):
    """Runs the job, or only its estimate."""

    def __init__(self, options: Options, project: Project, optimizer_config: object) -> None:
        seed = project.agent
        if options.prompts is not None:
            seed = with_prompts(seed, options.started_in / options.prompts)
        kind, path = options.optimizer, options.optimizer_config_file_path
        checked = _checked_targets(seed, options)
        optimizer = build_optimizer(
            kind, optimizer_config, path, checked, project.sampler, options.started_in
        )
        super().__init__(options, project)
        targets = options.target or None
        self._job = Job(optimizer, seed, project.sampler, targets=targets, **self.settings)

    async def run(self) -> JobResult:
        return await self._job.run(self.context)

    def extra_lines(self, done: JobResult) -> list[str]:
        if not self.options.print_detailed_results:
            return []
        return ["", json.dumps(getattr(done.result, "gepa_result", None), indent=2, default=repr)]

    async def output(self) -> Output:
        if not self.options.estimate:
            return await super().output()
        try:
            async with asyncio.timeout(self.options.timeout):
                estimate = await self._job.estimate()
        except OptimizationStopped as stop:
            return Output([f"No estimate: {stop}"], exit_status_after(stop))
        except TimeoutError:
            return Output(["No estimate: the deadline came first"], 4)
        lines = [
            "Estimated cost, if no verdict is reused:",
            f"  to score the seed:      {cost_text(estimate.seed)}",
            f"  for one more candidate: {cost_text(estimate.candidate)}",
            f"  for the whole search:   {cost_text(estimate.whole)}",
        ]
        return Output([*lines, f"Files: {one_line(self.folder)}"], 0)


def _checked_targets(seed: BaseNode, options: Options) -> Targets:
    """Refuse bad targets before a folder is made."""
    several = built_in_named(options.optimizer).rewrites_several_agents
    targets = Targets(seed, options.target or None, rewrites_several_agents=several)
    targets.require_text_instruction()
    return targets

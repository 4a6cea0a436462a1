"""`optimize`: a `Job` on a loaded project."""

from __future__ import annotations

import asyncio
import json

from google.adk.workflow import BaseNode

from .._adk.optimizers.table import built_in_named
from .._adk.targets import Targets
from .._core.errors import BadInput, OptimizationStopped
from .._jobs.job import Job
from .._jobs.results import JobResult
from .._project.loading import Project
from .._project.optimizer_config import build_optimizer
from .._project.prompt_files import with_prompts
from . import result_text
from .options import Options
from .running import Command, Output, exit_status_after


class Optimizing(Command[JobResult]):
    def __init__(self, options: Options, project: Project, optimizer_config: object) -> None:
        self._seed = seed = project.agent
        if options.prompts is not None:
            self._seed = seed = with_prompts(seed, options.started_in / options.prompts)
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

    def lines_above_the_report(self, done: JobResult) -> list[str]:
        lines = [result_text.render(self._seed, done.best_agent, done.receipt), ""]
        if self.options.print_detailed_results:
            details = getattr(done.result, "gepa_result", None)
            lines += [json.dumps(details, indent=2, default=repr), ""]
        return lines

    async def output(self) -> Output:
        if not self.options.estimate:
            return await super().output()
        try:
            async with asyncio.timeout(self.options.timeout):
                return Output([result_text.render_estimate(await self._job.estimate())], 0)
        except OptimizationStopped as stop:
            return Output([f"No estimate: {stop}"], exit_status_after(stop))
        except TimeoutError:
            return Output(["No estimate: the deadline came first"], 4)


def _checked_targets(seed: BaseNode, options: Options) -> Targets:
    """Refuse bad targets before a folder is made."""
    is_gepa = built_in_named(options.optimizer).gepa_parts is not None
    targets = Targets(seed, options.target or None, is_gepa=is_gepa)
    if not isinstance(targets.agent_for_optimizer().instruction, str):
        raise BadInput(
            f"the root agent in {options.agent_dir} has no text instruction to rewrite: "
            "name another agent with --target"
        )
    return targets

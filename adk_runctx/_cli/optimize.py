"""`optimize`: a `Job` on a loaded project."""

import asyncio
import json

from google.adk.workflow import BaseNode

from .._adk.optimizers.table import built_in_named
from .._adk.targets import Targets
from .._cases.loading import Project, plan_of
from .._cases.validation import as_bad_input
from .._core.errors import BadInput, OptimizationStopped
from .._core.rewrite_rules import NO_RULES, RewriteRules, prohibitions_to_keep
from .._job.job import Job, check_input_of, settings_of
from .._job.optimizer_config import build_optimizer, check_run_dir, checked_config
from .._job.optimizer_defaults import borrow_for
from .._job.prompt_files import with_prompts
from .._job.results import JobResult
from .._job.search import Optimizer
from .._report.summary import cost_text
from .._runtime.terminal import counted, one_line
from .._runtime.text_files import read_text
from .options import Options
from .plan import plan_lines
from .running import Command, Output, exit_status_after

_ROUNDS_WITH_CASES = 10


class OptimizeCommand(Command[JobResult]):
    """Runs the job, or only its estimate."""

    def __init__(
        self, options: Options, project: Project, folder: str, optimizer_config: object
    ) -> None:
        super().__init__(options, project, folder)
        seed = project.agent
        if options.prompts is not None:
            seed = with_prompts(seed, options.started_in / options.prompts)
        if options.has_a_gate and self.planned.test_sampler is None:
            raise BadInput(
                "--require and --max-worse-cases need a test, and this search has no test cases: "
                "give more cases, a --split with a test share, or --test-set NAME"
            )
        self._targets = _checked_targets(seed, options)
        rounds = options.rounds
        if rounds is None and options.cases and not options.optimizer_config_file_path:
            rounds = _ROUNDS_WITH_CASES
        borrows = bool(options.cases) or self.setup.borrows_models
        optimizer, model = _optimizer(
            options, optimizer_config, self.planned, self._targets, borrows
        )
        self._search = f"{options.optimizer} with {model}"
        self._search += "" if rounds is None else f", up to {rounds:,} round{'s' * (rounds != 1)}"
        self._rules = _rewrite_rules(options)
        self._job = Job(
            optimizer,
            seed,
            project.sampler,
            targets=options.target or None,
            test=project.test_sampler,
            rounds=rounds,
            rewrite=self._rules,
            **self.settings,
        )
        settings_of(self._job).rechecks_a_loss = options.require == "not-worse"

    def plan(self) -> list[str]:
        if self.options.dry_run:  # A real run is about to make these checks itself.
            check_input_of(self._job, self.setup)
        root, targets, rows = self._targets.root, self._targets.names, {"Search": self._search}
        kept = (prohibitions_to_keep(text, self._rules or NO_RULES) for text in self._targets.texts)
        if count := sum(map(len, kept)):
            rows["Kept"] = f"{counted(count, 'prohibition')} of the seed (--keep none lets them go)"
        return plan_lines(
            self.planned,
            root,
            targets=targets,
            is_a_search=True,
            other_rows=rows,
            test_ids=self.setup.test_ids,
        )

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
        with_the_test = ", with its test" if self.project.test_sampler else ""
        has_a_judge = bool(plan_of(self.project).judge_models)
        lines = [
            "Estimated cost" + (", if no verdict is reused:" if has_a_judge else ":"),
            f"  to score the seed:      {cost_text(estimate.seed)}",
            f"  for one more candidate: {cost_text(estimate.candidate)}",
            f"  for the whole search:   {cost_text(estimate.whole)}{with_the_test}",
        ]
        return Output([*lines, f"Files: {one_line(self.folder)}"], 0)


def _rewrite_rules(options: Options) -> RewriteRules | None:
    """Return `None` if ADK's requests are to stay as they are."""
    files = [each for each in options.keep if each is not None]
    has_a_rule = options.guidance or files or options.max_prompt_chars is not None
    feedback = bool(options.cases or has_a_rule) if options.feedback is None else options.feedback
    if not (options.cases or has_a_rule or feedback or options.keep):
        return None
    passages = tuple(read_text(options.started_in / path) for path in files)
    with as_bad_input("--max-prompt-chars or --keep"):
        return RewriteRules(
            guidance=options.guidance,
            max_chars=options.max_prompt_chars,
            keep=passages,
            feedback=feedback,
            keep_prohibitions=None not in options.keep,
        )


def _optimizer(
    options: Options, written: object, project: Project, targets: Targets, borrows: bool
) -> tuple[Optimizer, str]:
    """Return the optimizer, and the name of its model."""
    built_in, path = built_in_named(options.optimizer), options.optimizer_config_file_path
    config = checked_config(built_in, written, path, options.started_in)
    model = None
    if options.optimizer_model is not None:
        config.optimizer_model = options.optimizer_model
    elif borrows and "optimizer_model" not in config.model_fields_set:
        with as_bad_input(
            "the optimizer cannot borrow the agent's model, so give --optimizer-model"
        ):
            model = borrow_for(config, targets.root)
    optimizer = build_optimizer(built_in, config, model)
    if not options.dry_run:  # The check may write to the `run_dir`.
        check_run_dir(built_in, optimizer, targets, project.sampler)
    return optimizer, config.optimizer_model


def _checked_targets(seed: BaseNode, options: Options) -> Targets:
    """Refuse targets that this optimizer cannot rewrite."""
    several = built_in_named(options.optimizer).rewrites_several_agents
    targets = Targets(seed, options.target or None, rewrites_several_agents=several)
    targets.require_text_instruction()
    return targets

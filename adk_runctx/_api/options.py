"""The options of `optimize` and `compare`. Each is the flag of the same name."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from .._adk.optimizers import OptimizerName
from .._cases.files import sampler_config_advice
from .._core.errors import BadInput
from .._core.values import OptimizationBudgets
from .._report.gates import Gates
from .._runtime.context import OptimizationRunContext

HARD_NEEDS_A_LIMIT = "--hard needs --max-total-tokens, which it makes a ceiling"
_ONLY_WITH_CASES = ("metric", "rubric", "judge_model", "split")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Building one checks what can be checked without reading a file."""

    agent_dir: Path
    agent_dir_as_given: str
    sampler_config_file_path: Path | None
    cases: str | None
    column: tuple[tuple[str, str], ...]
    metric: tuple[tuple[str, float | None], ...]
    rubric: tuple[str, ...]
    judge_model: str | None
    dry_run: bool
    require: str | None
    max_worse_cases: int | None
    max_loss: float | None
    target: tuple[str, ...]
    prompts: Path | None
    budget: tuple[str, ...]
    timeout: float | None
    cancel_grace: float
    output_dir: Path | None
    resume: bool
    log_level: str
    job_settings: dict[str, Any]
    """Every flag that is not a field here. Each is the `Job` keyword of the same name."""
    started_in: Path = field(default_factory=Path.cwd)  # The agent's code may change it.

    # Only for `optimize`
    optimizer: OptimizerName = "gepa-prompt"
    optimizer_config_file_path: Path | None = None
    optimizer_model: str | None = None
    split: str | None = None
    test_set: str | None = None
    rounds: int | None = None
    examples: int = 0
    guidance: str = ""
    max_prompt_chars: int | None = None
    keep: tuple[Path | None, ...] = ()
    """`None` stands for `--keep none`."""
    feedback: bool | None = None
    max_model_calls: int | None = None
    max_provider_reported_tokens: int | None = None
    require_verified_usage: bool = False
    estimate: bool = False
    print_detailed_results: bool = False

    # Only for `compare`
    baseline_prompts: Path | None = None
    model: str | None = None
    eval_set: str | None = None
    repeats: int = 1

    @property
    def gates(self) -> Gates:
        return Gates(self.require, self.max_worse_cases, self.max_loss)

    @property
    def has_a_gate(self) -> bool:
        return self.gates != Gates()

    @classmethod
    def from_flags(cls, **flags: Any) -> Self:
        own = {each.name: flags.pop(each.name) for each in fields(cls) if each.name in flags}
        return cls(**own, job_settings=flags)

    def __post_init__(self) -> None:
        self._check_the_source_of_cases()
        settings = self.job_settings
        if self.resume and self.output_dir is None:
            raise BadInput("--resume needs --output-dir, which names the job's folder")
        if settings["hard"] and settings["max_total_tokens"] is None:
            raise BadInput(HARD_NEEDS_A_LIMIT)
        if self.max_loss is not None and not 0 <= self.max_loss <= 100:
            raise BadInput(f"--max-loss takes points from 0 to 100; got {self.max_loss:g}")
        if 0 in (settings["output_cap"], settings["case_timeout"]):
            raise BadInput("--output-cap and --case-timeout must be above 0")

    def new_context(self) -> OptimizationRunContext:
        budgets = OptimizationBudgets(
            max_model_calls=self.max_model_calls,
            max_provider_reported_tokens=self.max_provider_reported_tokens,
            require_verified_usage=self.require_verified_usage,
        )
        return OptimizationRunContext(budgets, timeout=self.timeout, cancel_grace=self.cancel_grace)

    def _check_the_source_of_cases(self) -> None:
        if self.sampler_config_file_path is None:
            if self.cases is None:
                advice = sampler_config_advice(self.agent_dir)
                raise BadInput(f"give --cases FILE, or else --sampler-config-file-path. {advice}")
        elif self.cases is not None:
            raise BadInput("give --cases or --sampler-config-file-path, and not both")
        elif name := next((n for n in _ONLY_WITH_CASES if getattr(self, n)), None):
            flag = f"--{name.replace('_', '-')}"
            raise BadInput(f"{flag} needs --cases: a sampler config has its own sets and criteria")

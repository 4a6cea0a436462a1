"""The arguments of `optimize` and `compare`, and the two kinds of number among them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

from .._adk.optimizers import OptimizerName
from .._core import arguments
from .._core.values import OptimizationBudgets

_COUNT = re.compile(r"([0-9](?:_?[0-9]){0,18})(?:(\.[0-9]{1,6})?([km]))?", re.IGNORECASE)
_SCALE = {"": 1, "k": 1000, "m": 1_000_000}


def count(text: str) -> int:
    """Read a limit. A point needs a suffix: "2.000" is two thousand to many, and two to us."""
    if match := _COUNT.fullmatch(text.strip()):
        whole, decimals, suffix = match.groups("")
        value = Fraction(whole.replace("_", "") + decimals) * _SCALE[suffix.lower()]
        if value.denominator == 1:
            return int(value)
    raise ValueError(f"{text!r} is not a whole number such as 2_000_000, 500k or 2M")


def seconds(text: str) -> float | None:
    try:
        return arguments.seconds("it", float(text))
    except ValueError:
        raise ValueError(f"{text!r} is not a number of seconds from 0 up") from None


@dataclass(frozen=True, kw_only=True)
class Options:
    agent_dir: Path
    agent_dir_as_given: str
    sampler_config_file_path: Path
    target: tuple[str, ...]
    prompts: Path | None
    max_total_calls: int | None
    max_total_tokens: int | None
    hard: bool
    budget: tuple[str, ...]
    output_cap: int | None
    timeout: float | None
    case_timeout: float | None
    cancel_grace: float
    output_dir: Path | None
    resume: bool
    concurrency: int | None
    retries: int
    no_reuse_verdicts: bool
    log_level: str
    started_in: Path = field(default_factory=Path.cwd)  # the agent's code may change directory

    # Of `optimize` alone
    optimizer: OptimizerName = "gepa-prompt"
    optimizer_config_file_path: Path | None = None
    max_model_calls: int | None = None
    max_provider_reported_tokens: int | None = None
    require_verified_usage: bool = False
    estimate: bool = False
    print_detailed_results: bool = False

    # Of `compare` alone
    baseline_prompts: Path | None = None
    model: str | None = None
    eval_set: str | None = None
    repeats: int = 1

    @property
    def budgets(self) -> OptimizationBudgets:
        return OptimizationBudgets(
            max_model_calls=self.max_model_calls,
            max_provider_reported_tokens=self.max_provider_reported_tokens,
            require_verified_usage=self.require_verified_usage,
        )

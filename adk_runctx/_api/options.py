"""The options of a job, with their defaults. Each is the flag and the keyword of the same name."""

import os
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self, get_args

from .._adk.optimizers import OptimizerName
from .._cases.files import sampler_config_advice
from .._core import arguments
from .._core.errors import BadInput
from .._core.values import OptimizationBudgets
from .._record.record import Gates
from .._runtime.context import OptimizationRunContext
from .._runtime.observers import checked_observers

Command = Literal["optimize", "compare", "eval"]
REQUIREMENTS = ("better", "not-worse")
HARD_NEEDS_A_LIMIT = "--hard needs --max-total-tokens, which it makes a ceiling"
_ONLY_WITH_CASES = ("metric", "rubric", "judge_model", "split")
_OF_A_CONTEXT = (
    *("timeout", "cancel_grace"),
    *("max_model_calls", "max_provider_reported_tokens", "require_verified_usage"),
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Building one checks what can be checked without reading a file."""

    command: Command
    agent: Any = None
    """A folder's path as it was given, or else an agent or an `App`."""
    sampler_config_file_path: Path | None = None
    cases: Any = None
    column: tuple[tuple[str, str], ...] = ()
    metric: tuple[tuple[Any, float | None], ...] = ()
    rubric: tuple[str, ...] = ()
    judge_model: str | None = None
    dry_run: bool = False
    require: str | None = None
    max_worse_cases: int | None = None
    max_loss: float | None = None
    min_score: float | None = None
    target: tuple[str, ...] = ()
    prompts: Path | Mapping[str, str] | None = None
    budget: tuple[str, ...] = ()
    timeout: float | None = None
    cancel_grace: float = 30
    output_dir: Path | None = None
    resume: bool = False
    log_level: str = "WARNING"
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

    # Only for `compare` and `eval`
    baseline_prompts: Path | Mapping[str, str] | None = None
    model: str | None = None
    eval_set: str | None = None
    repeats: int = 1

    @property
    def gates(self) -> Gates | None:
        gates = Gates(self.require, self.max_worse_cases, self.max_loss, self.min_score)
        return None if gates == Gates() else gates

    @property
    def agent_dir(self) -> Path:
        """Where files are looked for. For an agent that is an object, it is the current folder."""
        return (self.started_in / (self.agent if isinstance(self.agent, str) else "")).resolve()

    @property
    def folder(self) -> Path | None:
        return self.output_dir and self.started_in / self.output_dir

    @classmethod
    def from_flags(cls, **flags: Any) -> Self:
        """Take the values as the command's parser gives them. `None` stands for the default."""
        flags = {name: value for name, value in flags.items() if value is not None}
        own = {each.name: flags.pop(each.name) for each in fields(cls) if each.name in flags}
        return cls(**own, job_settings=flags)

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        """Take the values as a program gives them."""
        flags = {name: value for name, value in keywords.items() if value is not None}
        has_a_context = flags.pop("run_context", None) is not None
        if has_a_context and (name := next(filter(flags.__contains__, _OF_A_CONTEXT), None)):
            raise BadInput(f"give {name} to the run_context, or leave that out")
        for name, parse in _REPEATABLE.items():
            given = [*_items(flags.pop(name, ())), *_items(flags.pop(f"{name}s", ()))]
            flags[name] = tuple(parse(each) for each in given)
        for name, value in flags.items():
            if isinstance(value, str | os.PathLike):
                if not (text := os.fspath(value)) and name in _PATHS:
                    raise BadInput(f"{name} is empty: name a path, or leave it out")
                if name.endswith("prompts") and not os.path.exists(text):
                    advice = "For a text, give a mapping from the agent's name to it"
                    raise BadInput(f"{name} {reprlib.repr(text)} is no file or folder. {advice}")
                flags[name] = Path(text) if name in _PATHS else text
            elif name in _PATHS and not (name.endswith("prompts") and isinstance(value, Mapping)):
                raise TypeError(f"{name} must be a path; got {type(value).__name__}")
        flags["observers"] = checked_observers(flags.get("observers", ()))
        return cls.from_flags(**flags)

    def __post_init__(self) -> None:
        self._check_the_source_of_cases()
        settings = self.job_settings
        if self.resume and self.output_dir is None:
            raise BadInput("--resume needs --output-dir, which names the job's folder")
        if settings.get("hard") and settings.get("max_total_tokens") is None:
            raise BadInput(HARD_NEEDS_A_LIMIT)
        if 0 in (settings.get("output_cap"), settings.get("case_timeout")):
            raise BadInput("--output-cap and --case-timeout must be above 0")
        for flag, value in (("--max-loss", self.max_loss), ("--min-score", self.min_score)):
            if not (value is None or (isinstance(value, int | float) and 0 <= value <= 100)):
                raise BadInput(f"{flag} takes a number from 0 to 100; got {reprlib.repr(value)}")
        # A share, such as 0.8 for 80%, would pass nearly any agent.
        if self.min_score is not None and 0 < self.min_score <= 1:
            raise BadInput(f"--min-score is a percentage: write {100 * self.min_score:g}")
        for name in ("model", "judge_model", "optimizer_model"):
            if not isinstance(model := getattr(self, name), str | None):
                raise TypeError(f"{name} must be a model's name; got {type(model).__name__}")
        arguments.limit("max_worse_cases", self.max_worse_cases)
        for name, choices in (("require", REQUIREMENTS), ("optimizer", get_args(OptimizerName))):
            if (choice := getattr(self, name)) not in (None, *choices):
                raise BadInput(f"{name} must be one of {', '.join(choices)}; got {choice!r}")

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


def column(given: Any) -> tuple[str, str]:
    if isinstance(given, tuple):
        return given
    role, has_a_name, name = str(given).partition("=")
    if not has_a_name:
        raise BadInput(f"{given!r} is not of the form ROLE=NAME, such as input=utterance")
    return role.strip().lower(), name


def metric(given: Any) -> tuple[Any, float | None]:
    if not isinstance(given, str):
        return given if isinstance(given, tuple) else (given, None)
    name, has_a_threshold, threshold = given.partition("=")
    try:
        return name.strip(), float(threshold) if has_a_threshold else None
    except ValueError:
        raise BadInput(f"the threshold in {given!r} is not a number such as 0.8") from None


def passage(given: str | os.PathLike[str]) -> Path | None:
    if isinstance(given, str) and given.lower() == "none":
        return None
    if not os.path.exists(given) or os.path.isdir(given):
        raise BadInput(f"{os.fspath(given)!r} does not exist as a file, and is not 'none'")
    return Path(given)


def budget_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError("budget takes the name of one in Redis. To charge a RootBudget, bind it")
    if not name:
        raise BadInput("a budget's name cannot be empty")
    return name


def _items(value: Any) -> Iterable[Any]:
    """Return a list's items, a mapping's pairs, or else the one value."""
    if isinstance(value, Mapping):
        return value.items()
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


_REPEATABLE: dict[str, Callable[[Any], Any]] = {
    "column": column,
    "metric": metric,
    "keep": passage,
    "budget": budget_name,
    "rubric": lambda text: text,
    "target": lambda name: name,
}
_PATHS = (
    *("sampler_config_file_path", "optimizer_config_file_path"),
    *("output_dir", "prompts", "baseline_prompts"),
)

"""The parsed flags of `optimize` and `compare`, and the argument types that commands share."""

import json
import re
from dataclasses import dataclass, field, fields
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import click
import msgspec

from .._adk.optimizers import OptimizerName
from .._core import arguments

HARD_NEEDS_A_LIMIT = "--hard needs --max-total-tokens, which it makes a ceiling"
_COUNT = re.compile(r"([0-9](?:_?[0-9]){0,18})(?:(\.[0-9]{1,6})?([km]))?", re.IGNORECASE)
_SCALE = {"": 1, "k": 1000, "m": 1_000_000}

JOB_FOLDER = click.argument(
    "folder",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
)
JSON_FLAG = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def echo_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def count(text: str) -> int:
    """Parse a limit. A decimal point needs a suffix, since "2.000" may mean two thousand."""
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


def column(text: str) -> tuple[str, str]:
    role, has_a_name, name = text.partition("=")
    if not has_a_name:
        raise ValueError(f"{text!r} is not of the form ROLE=NAME, such as input=utterance")
    return role.strip().lower(), name


def passage(text: str) -> Path | None:
    if text.lower() == "none":
        return None
    if not Path(text).exists() or Path(text).is_dir():
        raise ValueError(f"{text!r} does not exist as a file, and is not 'none'")
    return Path(text)


def metric(text: str) -> tuple[str, float | None]:
    name, has_a_threshold, threshold = text.partition("=")
    try:
        return name.strip(), float(threshold) if has_a_threshold else None
    except ValueError:
        raise ValueError(f"the threshold in {text!r} is not a number such as 0.8") from None


@dataclass(frozen=True, kw_only=True)
class Options:
    """One field for each flag that the command itself acts on."""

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
    def has_a_gate(self) -> bool:
        return self.require is not None or self.max_worse_cases is not None

    @classmethod
    def from_flags(cls, **flags: Any) -> Self:
        own = {each.name: flags.pop(each.name) for each in fields(cls) if each.name in flags}
        return cls(**own, job_settings=flags)

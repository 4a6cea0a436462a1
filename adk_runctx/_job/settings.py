"""The keywords that `Job` and `Comparison` share, checked once."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from google.adk.apps import App

from .._adk.metering.samplers import AnySampler, local_evals_in
from .._core import arguments
from .._core.observer_events import Observer
from .._core.rewrite_rules import RewriteRules
from .._folder.storage import Folder, JobStorage
from .._record.receipt import RootLimits
from .._runtime.observers import checked_observers


@dataclasses.dataclass(kw_only=True)
class Settings:
    """Each field is the keyword of the same name, which `Job` documents."""

    sampler: AnySampler
    folder: Path | None
    max_total_calls: int | None
    max_total_tokens: int | None
    hard: bool
    output_cap: int | None
    concurrency: int
    retries: int
    case_timeout: float | None
    reuse_verdicts: bool
    app: App | None
    progress: bool
    observers: tuple[Observer, ...]
    allow_changed_code: bool
    rewrite: RewriteRules | None = None
    rechecks_a_loss: bool = False
    """It is no keyword: the command sets it for `--require not-worse`."""

    @classmethod
    def from_arguments(cls, given: Mapping[str, Any]) -> Self:
        """Pick the settings out of a constructor's `locals()`."""
        names = (each.name for each in dataclasses.fields(cls))
        return cls(**{name: given[name] for name in names if name in given})

    def __post_init__(self) -> None:
        if self.app is not None and not isinstance(self.app, App):
            raise TypeError(f"app must be an App or None; got {type(self.app).__name__}")
        check_sampler("sampler", self.sampler, self.app)
        if self.output_cap is not None:
            self.output_cap = arguments.count("output_cap", self.output_cap, at_least=1)
        if self.case_timeout is not None:
            self.case_timeout = arguments.positive_seconds("case_timeout", self.case_timeout)
        if self.folder is not None:  # The agent's code may change the working directory.
            self.folder = Path(self.folder).absolute()
        self.limits = RootLimits(
            max_total_calls=arguments.limit("max_total_calls", self.max_total_calls),
            max_total_tokens=arguments.limit("max_total_tokens", self.max_total_tokens),
            hard=arguments.hard_flag(self.hard, self.max_total_tokens),
        )
        self.concurrency = arguments.count("concurrency", self.concurrency, at_least=1)
        self.retries = arguments.count("retries", self.retries, at_least=0)
        self.observers = checked_observers(self.observers)
        self._storage_in_memory = JobStorage()

    def storage(self) -> JobStorage:
        """Return where the next run keeps its work."""
        return self._storage_in_memory if self.folder is None else Folder(self.folder)


def check_sampler(name: str, sampler: AnySampler, app: App | None) -> None:
    if not callable(getattr(sampler, "sample_and_score", None)):
        raise TypeError(f"{name} must be a Sampler; got {type(sampler).__name__}")
    if app is not None and not local_evals_in(sampler):
        raise ValueError("app needs a LocalEvalSampler; another sampler runs the agent itself")

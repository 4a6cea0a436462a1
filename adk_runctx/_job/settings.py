"""The keywords that `Job` and `Comparison` share. A new one goes in `Keywords` and `Settings`."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from google.adk.apps import App

from .._adk.metering.samplers import AnySampler, local_evals_in
from .._core import arguments
from .._core.observer_events import Observer
from .._folder.storage import Folder, JobStorage
from .._record.receipt import RootLimits
from .._record.record import Gates
from .._runtime.observers import checked_observers


class Keywords(TypedDict, total=False):
    """What a caller may pass."""

    folder: str | os.PathLike[str] | None
    """Where the saved work and the results go. With `None` the work stays in the object."""
    max_total_calls: int | None
    """A limit on all model calls, over all runs."""
    max_total_tokens: int | None
    """The same for tokens. It is passed by at most one call."""
    hard: bool
    """Whether each request reserves the most that it can cost, so that no call passes the limit."""
    output_cap: int | None
    """Under a hard limit, the most tokens for an answer that has no cap of its own."""
    concurrency: int
    """How many cases may be in flight."""
    retries: int
    """How often a call is tried again after a 408, 429, 5xx or a lost connection."""
    case_timeout: float | None
    """How many seconds a case may run, the job's own waits aside, before it errors."""
    reuse_verdicts: bool
    """Whether a judge's vote is reused when the same request comes up again."""
    allow_changed_code: bool
    """Whether to resume after a change to your source files, for a fix that changes no answer."""
    app: App | None
    """An `App` whose plugins a `LocalEvalSampler` is to run the agent with."""
    progress: bool
    """Whether to show progress on stderr."""
    observers: Iterable[Observer]
    """Callables that hear of every call, and of the run's start, batches, progress and end."""


@dataclasses.dataclass
class Settings:
    """The user's sampler and `Keywords`, checked and with their defaults."""

    sampler: AnySampler
    _: dataclasses.KW_ONLY
    folder: str | os.PathLike[str] | None = None
    max_total_calls: int | None = None
    max_total_tokens: int | None = None
    hard: bool = False
    output_cap: int | None = None
    concurrency: int = 4
    retries: int = 8
    case_timeout: float | None = None
    reuse_verdicts: bool = True
    allow_changed_code: bool = False
    app: App | None = None
    progress: bool = False
    observers: Iterable[Observer] = ()
    gates: Gates | None = None
    """Only `optimize`, `compare` and `evaluate` set this."""

    def __post_init__(self) -> None:
        if self.app is not None and not isinstance(self.app, App):
            raise TypeError(f"app must be an App or None; got {type(self.app).__name__}")
        check_sampler("sampler", self.sampler, self.app)
        if self.output_cap is not None:
            self.output_cap = arguments.count("output_cap", self.output_cap, at_least=1)
        if self.case_timeout is not None:
            self.case_timeout = arguments.positive_seconds("case_timeout", self.case_timeout)
        # It is absolute, since the agent's code may change the working directory.
        self.path = None if self.folder is None else Path(self.folder).absolute()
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
        return self._storage_in_memory if self.path is None else Folder(self.path)


def check_sampler(name: str, sampler: AnySampler, app: App | None) -> None:
    if not callable(getattr(sampler, "sample_and_score", None)):
        raise TypeError(f"{name} must be a Sampler; got {type(sampler).__name__}")
    if app is not None and not local_evals_in(sampler):
        raise ValueError("app needs a LocalEvalSampler; another sampler runs the agent itself")

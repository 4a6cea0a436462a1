"""The arguments that every kind of run has."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from google.adk.apps import App

from .._adk.metering.samplers import AnySampler, local_evals_in
from .._core import arguments
from .._core.observer_events import Observer
from .._runtime.observers import checked_observers
from .receipt import RootLimits
from .storage.folder import Folder, JobStorage


@dataclass(frozen=True, kw_only=True)
class Settings:
    sampler: AnySampler
    folder: Path | None
    limits: RootLimits
    output_cap: int | None
    concurrency: int
    retries: int
    case_timeout: float | None
    reuse_verdicts: bool
    app: App | None
    progress: bool
    observers: tuple[Observer, ...]
    _in_memory: JobStorage = field(default_factory=JobStorage)

    @classmethod
    def checked(
        cls,
        sampler: AnySampler,
        *,
        folder: str | os.PathLike[str] | None,
        max_total_calls: int | None,
        max_total_tokens: int | None,
        hard: bool,
        output_cap: int | None,
        concurrency: int,
        retries: int,
        case_timeout: float | None,
        reuse_verdicts: bool,
        app: App | None,
        progress: bool,
        observers: Iterable[Observer],
    ) -> Settings:
        if not callable(getattr(sampler, "sample_and_score", None)):
            raise TypeError(f"sampler must be a Sampler; got {type(sampler).__name__}")
        if app is not None and not isinstance(app, App):
            raise TypeError(f"app must be an App or None; got {type(app).__name__}")
        if app is not None and not local_evals_in(sampler):
            raise ValueError("app needs a LocalEvalSampler; another sampler runs the agent itself")
        if output_cap is not None:
            output_cap = arguments.count("output_cap", output_cap, at_least=1)
        if case_timeout is not None:
            case_timeout = arguments.positive_seconds("case_timeout", case_timeout)
        return cls(
            sampler=sampler,
            # Absolute, because the agent's code may change directory.
            folder=None if folder is None else Path(folder).absolute(),
            limits=RootLimits(
                max_total_calls=arguments.limit("max_total_calls", max_total_calls),
                max_total_tokens=arguments.limit("max_total_tokens", max_total_tokens),
                hard=arguments.hardness(hard, max_total_tokens),
            ),
            output_cap=output_cap,
            concurrency=arguments.count("concurrency", concurrency, at_least=1),
            retries=arguments.count("retries", retries, at_least=0),
            case_timeout=case_timeout,
            reuse_verdicts=reuse_verdicts,
            app=app,
            progress=progress,
            observers=checked_observers(observers),
        )

    def storage(self) -> JobStorage:
        """Return where one run is to keep its work."""
        return self._in_memory if self.folder is None else Folder(self.folder)

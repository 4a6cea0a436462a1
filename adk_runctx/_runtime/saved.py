"""Where a job keeps work that it has paid for. The version on disk is in the layer of jobs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from .._core.answers import Answers


class SavedWork:
    """Values by key, in memory. A key starts with the kind of its value, such as `case:`."""

    def __init__(self, values: dict[str, Any] | None = None) -> None:
        self._values = values or {}
        self.answers: dict[str, Answers] = {}

    @property
    def is_empty(self) -> bool:
        return not self._values

    def get(self, key: str) -> Any:
        """Return the value, or `None`. One that has been on disk comes back as plain JSON data."""
        return self._values.get(key)

    async def put(self, key: str, value: object) -> None:
        """When this returns, the value is saved."""
        self._values[key] = value

    async def cases(self, keys: list[str]) -> dict[str, Any]:
        """Return those that are saved. They are large, so a folder keeps them on disk alone."""
        return {key: self._values[key] for key in keys if key in self._values}

    async def put_case(self, key: str, value: object, answers: Answers | None) -> None:
        await self.put(key, value)
        if answers is not None:
            self.answers[key] = answers

    async def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._values.pop(key, None)


class Occurrences:
    """Numbers the repeats of a key. Doing a thing again is new work, and is saved on its own."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def next(self, key: str) -> str:
        self._counts[key] += 1
        return f"{key}:{self._counts[key]}"

"""The store of results that a job has paid for, so that a resumed job can replay them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from .._core.answers import Answers


class SavedWork:
    """Saved results by key, in memory. `_folder/` has a subclass that writes to disk.

    A key starts with the kind of its value, such as `case:` or `proposal:`.
    """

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
        """Save a value. Once this returns, a resumed job will find it."""
        self._values[key] = value

    async def cases(self, keys: list[str]) -> dict[str, Any]:
        """Return the saved case results among `keys`.

        This is async because case results are large, so a job with a folder reads them from disk.
        """
        return {key: self._values[key] for key in keys if key in self._values}

    async def put_case(self, key: str, value: object, answers: Answers | None) -> None:
        """Save a case's result, and the agent's answers if they were captured."""
        await self.put(key, value)
        if answers is not None:
            self.answers[key] = answers

    async def answers_of(self, key: str) -> Answers | None:
        """Return the answers that were saved with a case, if any."""
        return self.answers.get(key)

    async def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._values.pop(key, None)


class Occurrences:
    """Numbers the repeats of a key, so that each repeat of the same work is saved separately."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def next(self, key: str) -> str:
        """Return `key:1` the first time, `key:2` the second time, and so on."""
        self._counts[key] += 1
        return f"{key}:{self._counts[key]}"

"""Finds what is behind the scores of a record, in a job's folder or in its memory."""

from __future__ import annotations

import json
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from ..._core.answers import MAX_ITEMS, Answers, Metric, ToolCall, Turn, truncate
from ..._core.errors import BadInput
from . import formats

Find = Callable[[str], Answers | None]
"""Takes the key of a saved case."""


@contextmanager
def in_folder(folder: Path, *, may_run_here: bool = False) -> Iterator[Find]:
    """Read the saved work, and neither lock it nor change it.

    If the job is running or was killed, its latest work is in a log that only SQLite's lock makes
    readable. So a copy is read. But a process that copies a file drops its own lock on that file,
    and so nothing is found if the job is running and `may_run_here`, in this process.
    """
    path = folder / formats.SAVED_WORK
    log = path.with_name(f"{path.name}-wal")
    if not path.exists() or (may_run_here and log.exists()):
        yield lambda key: None
        return
    try:
        with ExitStack() as opened:
            address = f"{path.absolute().as_uri()}?immutable=1"
            if log.exists():
                scratch = opened.enter_context(tempfile.TemporaryDirectory())
                shutil.copy(log, scratch)
                address = Path(shutil.copy(path, scratch)).as_uri()
            database = opened.enter_context(closing(sqlite3.connect(address, uri=True)))
            yield lambda key: _find(database, key)
    except (OSError, sqlite3.Error, msgspec.ValidationError, json.JSONDecodeError) as error:
        raise BadInput(f"cannot read the answers in {path}: {error}") from error


def _find(database: sqlite3.Connection, key: str) -> Answers | None:
    def value_in(table: str) -> str | None:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchone():
            return None
        row = database.execute(f"SELECT value FROM {table} WHERE key = ?", [key]).fetchone()
        return row[0] if row else None

    if text := value_in("answers"):
        return msgspec.convert(json.loads(text), Answers)
    return _in_adks_data(json.loads(value_in("work") or "{}").get("data"))


def _in_adks_data(data: Any) -> Answers | None:
    """An older folder has only the data that GEPA asked for, which leaves out the seed."""
    try:
        (of_the_case,) = data.values()
        turns = of_the_case["invocations"][:MAX_ITEMS]
        results = [each for turn in turns for each in turn["eval_metric_results"]]
        metrics = [
            Metric(name=each["metric_name"], status=_STATUSES[status], score=each["score"])
            for each in results
            if (status := each["eval_status"]) in _STATUSES
        ]
        return Answers(turns=list(map(_turn_in, turns)), metrics=metrics)
    except (AttributeError, KeyError, TypeError, ValueError):  # It is another sampler's.
        return None


_STATUSES: dict[str, Any] = {"PASSED": "passed", "FAILED": "failed"}


def _turn_in(data: dict[str, Any]) -> Turn:
    actual, expected = data["actual_invocation"], data.get("expected_invocation", {})
    expected_calls, calls = (
        [
            ToolCall(name=c["name"], arguments=truncate(str(c["args"])))
            for c in each.get("tool_calls", ())
        ]
        for each in (expected, actual)
    )
    return Turn(
        input=truncate(actual["user_prompt"]),
        expected_answer=truncate(expected.get("agent_response", "")) or None,
        expected_tool_calls=expected_calls[:MAX_ITEMS],
        answer=truncate(actual["agent_response"]),
        tool_calls=calls[:MAX_ITEMS],
    )

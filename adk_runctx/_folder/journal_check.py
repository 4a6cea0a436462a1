"""Finds calls that a job's journal has lost, by comparing it with the folder's other files.

A job's limits are enforced from its journal, so lost lines would let it spend again. A power cut
can lose the last few. The job then adds the missing calls back, as far as they are known, and
resumes. A journal that has lost more was emptied or cut, and is refused.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .._core.errors import BadInput
from .._record.receipt import Cost
from .._record.record import JobRecord
from .._record.spend import cost_of
from . import formats
from .history import History
from .journal import CallsLostLine

_MAX_LOST_SHARE = 0.25


def lost_calls(
    folder: Path, history: History, record: JobRecord | None, at_last_case: Cost
) -> CallsLostLine | None:
    """Return the line that makes up for lost calls, if there are any. Raise if there are many."""
    shown = [at_last_case, *_spend_shown(folder, record)]
    calls, tokens = max(each.calls for each in shown), max(each.tokens for each in shown)
    counted = cost_of(history.spend.rows())
    lost = Cost(max(calls - counted.calls, 0), max(tokens - counted.tokens, 0))
    if lost.calls > calls * _MAX_LOST_SHARE:
        raise BadInput(
            f"{folder / formats.JOURNAL} has {counted.calls:,} calls, but the folder shows "
            f"at least {calls:,}, so the spend is unknown: restore the file, or use a new folder"
        )
    return None if lost == Cost() else CallsLostLine(calls=lost.calls, tokens=lost.tokens)


def _spend_shown(folder: Path, record: JobRecord | None) -> Iterator[Cost]:
    """Yield each total that the record or the receipt says the job had reached."""
    yield from (each.spent for each in (record.evaluations if record else ()) if each.spent)
    with suppress(BadInput):  # A killed run leaves no receipt, and a resume replaces a damaged one.
        yield cost_of(formats.read_receipt(folder).spend)

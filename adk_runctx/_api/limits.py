"""The limits of a run whose flags set none."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import structs

from .._budgets.root import bound_chain
from .._core.errors import BadInput
from .._folder import formats
from .._folder.history import History
from .._folder.journal import read_journal
from .._folder.setup import Setup
from .._record.receipt import RootLimits
from .._record.spend import cost_of
from .options import Options

_DEFAULT_TOKENS = 10_000_000
_NO_LIMITS = RootLimits(max_total_calls=None, max_total_tokens=None)


def limits_for(options: Options, setup: Setup, folder: Path | None) -> tuple[dict[str, Any], str]:
    """Return the `Job` keywords to add to the flags' own, and a sentence that tells of them."""
    if any(
        options.job_settings.get(f"max_total_{unit}") is not None for unit in ("calls", "tokens")
    ):
        return {}, ""
    if (last := setup.limits or _NO_LIMITS) != _NO_LIMITS:
        figures = {"calls": last.max_total_calls, "tokens": last.max_total_tokens}
        kept = " and ".join(f"{n:,} {unit}" for unit, n in figures.items() if n is not None)
        return structs.asdict(last), f"The job keeps its {'hard ' * last.hard}limit of {kept}."
    if bound_chain():
        return {}, ""
    spent = 0
    with suppress(BadInput):  # A job that had no limit so far may have spent more than the default.
        lines = read_journal(folder / formats.JOURNAL) if folder else ()
        spent = cost_of(History(lines).spend.rows()).tokens
    limit = (spent // _DEFAULT_TOKENS + 1) * _DEFAULT_TOKENS
    note = f"The limit is {limit:,} tokens by default: --max-total-tokens sets another."
    return {"max_total_tokens": limit}, note

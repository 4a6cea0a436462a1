"""Formats text for a terminal, so that no user's or model's text can act as a control code."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress

from .._core.masking import mask

# Control codes other than tab and newline, line separators, reordering marks and surrogates.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Replace each character that a terminal would act on with its escape sequence."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str, limit: int = 1000) -> str:
    line = escape_controls(" ".join(text.split()))
    return line if len(line) <= limit else f"{line[:limit]}..."


def print_note(text: str) -> None:
    """Print one line to stderr. It is masked, since it may quote an error."""
    with suppress(OSError):  # Ctrl-C may have closed the pipe, and the run must go on.
        print(one_line(mask(text)), file=sys.stderr, flush=True)


def score_text(score: float | None) -> str:
    """Give three decimals, unless those would show a tiny score as 0 or make a huge one long."""
    if score is None:
        return "none"
    if 1e5 <= abs(score) < 1e9:
        return f"{score:,.0f}"
    is_ordinary = abs(score) < 1e-12 or 0.0005 <= abs(score) < 1e9
    return f"{score:z.3f}" if is_ordinary else f"{score:.3g}"


def counted(number: int, noun: str) -> str:
    """Return, for example, "1 call" or "1,204 calls"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def table(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """Lay out rows in columns. `sides` has a `<` or a `>` for each column's alignment."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(row, sides, widths, strict=True) for row in rows)
    lines = ("  ".join(f"{cell:{side}{width}}" for cell, side, width in row) for row in cells)
    return [line.rstrip() for line in lines]

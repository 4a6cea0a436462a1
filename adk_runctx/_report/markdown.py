"""Lays a job's `Summary` out as Markdown, for a pull request's comment or a CI summary.

No escape keeps GitHub from turning text into a mention or a link. So whatever may hold a user's or
a model's words goes in a code block, and only sentences that are wholly ours stand outside one.
"""

import re
from collections.abc import Iterable, Iterator

from msgspec import structs

from .._runtime.terminal import escape_controls
from . import diffs
from .summary import Summary
from .text import case_lines, facts_and_notes, mistake_lines

# Four blocks and the diff, with their fences, fit in the 65,536 characters of a comment.
_BYTES_OF_A_BLOCK, _BYTES_OF_THE_DIFF = 6_000, 26_000
_LONGEST_LINE = 1000


def report_markdown(summary: Summary) -> str:
    first, *rest = summary.result.headline
    facts, notes = facts_and_notes(summary)
    diff = diffs.as_text(summary.diff or {}, *summary.side_names)
    paragraphs = [
        f"### {first}",
        " ".join(rest),
        *(f"**{each}**" for each in summary.gate_lines),
        _gates_of(summary),
        _block("", (line.removeprefix("  ") for line in facts)),
        _block("Notes", notes),
        _block(summary.heading_of_mistakes, mistake_lines(summary)),
        _block("Cases", (line.removeprefix("  ") for line in case_lines(summary))),
        _block("Change to the prompt", diff, "diff", _BYTES_OF_THE_DIFF),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _gates_of(summary: Summary) -> str:
    gates = structs.asdict(summary.record.gates) if summary.record and summary.record.gates else {}
    flags = [f"`--{name.replace('_', '-')} {v}`" for name, v in gates.items() if v is not None]
    return f"The gate: {' '.join(flags).replace('.0`', '`')}" if flags else ""


def _block(
    heading: str, texts: Iterable[str], language: str = "text", room: int = _BYTES_OF_A_BLOCK
) -> str:
    """Return as many of the lines as fit, in a fence that none of them can close."""
    lines = [line for text in texts for line in escape_controls(text).split("\n")]
    lines = [part for line in lines for part in _wrapped(line)]
    kept = list[str]()
    for line in lines:
        if (room := room - len(line.encode()) - 1) < 0:
            kept.append(f"({len(lines) - len(kept):,} more lines)")
            break
        kept.append(line)
    text = "\n".join(kept)
    fence = "`" + max(["``", *re.findall("`+", text)], key=len)
    title = f"#### {heading}\n\n" if heading else ""
    return text and f"{title}{fence}{language}\n{text}\n{fence}"


def _wrapped(line: str) -> Iterator[str]:
    """Break a long line. Each part starts as the line does, so that a diff keeps its colours."""
    for start in range(1, max(len(line), 2), _LONGEST_LINE):
        yield line[:1] + line[start : start + _LONGEST_LINE]

"""Reads the manual's pages, and the code blocks in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {p.name: p for p in [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]}


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```$", text_of(page), re.DOTALL | re.MULTILINE)


def commands(page):
    """Return the arguments of each `adk-runctx` command, and the output that the page shows."""
    text = "\0".join(blocks(page, "sh|console")).replace("\\\n", "")
    found = re.findall(r"(?:^|\0)(?:\$ adk-runctx (.*)\n([^\0]*)|adk-runctx (.*))", text, re.M)
    return [(shlex.split(session or script), shown) for session, shown, script in found]


def comparable(output):
    """Mask what may vary: token counts, which follow ADK's wording, and a dated folder's name."""
    return re.sub(r"[\d,]+ of [\d,]+ tokens|\d+ -> \d+ tokens.*|adk-runctx-\d+-\d+", "...", output)

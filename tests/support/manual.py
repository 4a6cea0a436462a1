"""Reads the manual's pages, and the code blocks in them."""

import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

from .provider import Answer

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "support_agent"
PAGES = {p.name: p for p in [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]}


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```$", text_of(page), re.DOTALL | re.MULTILINE)


def commands(page):
    """Return the arguments of each `adk-runctx` command that the page shows no output for."""
    text = "".join(blocks(page, "sh")).replace("\\\n", "")
    return [shlex.split(line) for line in re.findall(r"^adk-runctx (.*)", text, re.MULTILINE)]


def copy_the_example(folder):
    shutil.copytree(EXAMPLE, folder / "support_agent")
    shutil.copy(EXAMPLE / "cases.csv", folder)


def simulated_gemini():
    """Answer as the example's simulated agent does, but with more slips."""
    route = runpy.run_path(str(EXAMPLE / "simulated.py"))["route"]

    def answer(exchange):
        instruction = exchange.body["systemInstruction"]["parts"][0]["text"]
        ticket = exchange.body["contents"][-1]["parts"][0]["text"]
        return Answer(route("" if len(ticket) % 7 == 0 else instruction, ticket))

    return answer


def play(page, folder, warm):
    """Run the page's console blocks. Yield each output that it shows, with the real one."""
    for name, source in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```$", text_of(page), re.S | re.M):
        (folder / name).write_text(source)
    for step in "".join(blocks(page, "console")).replace("\\\n", "").split("$ ")[1:]:
        line, _, shown = step.partition("\n")
        program, *arguments = shlex.split(line)
        if program not in ("adk-runctx", "python"):
            subprocess.run(line, shell=True, check=True, cwd=folder)
            continue
        module = ["-m", "adk_runctx"] if program == "adk-runctx" else []
        done = warm.run(*module, *arguments, cwd=folder)
        assert done.returncode == (5 if "Gate failed" in done.stdout else 0), done.stderr
        if shown:
            yield shown, _cut_like(shown, done.stdout)


def _cut_like(shown, output):
    """A page may show only the first paragraphs and the last line, with `...` between them."""
    start, is_cut, end = shown.partition("\n...\n")
    if not is_cut:
        return output
    kept = "\n\n".join(output.split("\n\n")[: start.count("\n\n") + 1])
    return kept + is_cut + (output.splitlines(keepends=True)[-1] if end else "")


def comparable(output):
    """Mask what may vary: token counts, which follow ADK's wording, and a dated folder's name."""
    counts = r"[\d,]+ of [\d,]+ tokens|\d+ tokens.*|\d+ -> \d+ tokens.*|\d+% of a case's tokens"
    return re.sub(rf"{counts}|adk-runctx-\d+-\d+", "...", output)

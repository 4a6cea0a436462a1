"""The page in a real browser, at the widths of a phone and of a desktop."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from adk_runctx import Comparison, Job
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import asyncio_only
from support.command import report
from support.optimizers import SEED, optimizer_for, seed_agent

CHROMIUM = shutil.which("chromium")
pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs chromium"),
]

IDS = ["x" * 150, *(f"case_{number}" for number in range(5))]
NEW = "See https://example.com/" + "a" * 200 + "\nشكر لك"
OFFLINE = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
# A report can run no script, so this page holds it in frames and measures it from outside.
MEASURE = """<script>
onload = () => {
  const faults = [];
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, width = page.documentElement.clientWidth;
    page.querySelectorAll("details").forEach(each => each.open = true);
    if (!page.querySelector("h1")) faults.push(`${frame.title}: not loaded`);
    for (const each of page.querySelectorAll(".runctx *")) {
      const box = each.getBoundingClientRect();
      const isCut = box.width && (box.left < 0 || box.right > width);
      const spills = each.clientWidth && !each.closest("svg")
        && each.scrollWidth > each.clientWidth + 1;
      if (isCut || spills) faults.push(`${frame.title}: ${each.tagName} ${each.textContent}`);
    }
  }
  document.body.textContent = JSON.stringify(faults);
};
</script>"""


def faults_in(pages, scratch):
    """Return the elements that are cut off by the screen, or that spill out of their box."""
    frames = (
        f'<iframe title="{name} at {width}" width="{width}" srcdoc="{html.escape(page)}"></iframe>'
        for name, page in pages.items()
        for width in (360, 1280)
    )
    (scratch / "frames.html").write_text(f"<meta charset=utf-8>{MEASURE}{''.join(frames)}", "utf-8")
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *OFFLINE, *as_root, f"--user-data-dir={scratch / 'profile'}", "--dump-dom"]
    address = (scratch / "frames.html").as_uri()
    dom = subprocess.run([*command, address], capture_output=True, encoding="utf-8", check=True)
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom.stdout, re.S)[1]))


def html_of(folder):
    page = Path(f"{folder}.html")
    report(folder, "--html", page, "--answers")
    return page.read_text("utf-8")


@asyncio_only
async def test_long_ids_and_large_scores_fit_the_screen(tmp_path):
    def sampler(ids, top=1):
        return ScriptedSampler(
            lambda agent, case: top * float((agent.instruction != SEED) != (case == ids[1])),
            validation=ids,
        )

    for kind, top in ("gepa-prompt", 1), ("simple", 987_654.3):
        optimizer = optimizer_for(kind, ScriptedModel(script=[NEW] * 9))
        test = sampler([f"test_{each}" for each in IDS], top)
        await Job(
            optimizer, seed_agent(), sampler(IDS, top), test=test, folder=tmp_path / kind
        ).run()
    sides = seed_agent(), seed_agent(instruction=NEW)
    await Comparison(*sides, sampler(IDS, 987_654.3), folder=tmp_path / "comparison").run()
    pages = {name: html_of(tmp_path / name) for name in ("gepa-prompt", "simple", "comparison")}
    assert faults_in(pages, tmp_path) == []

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
    // A phone's first screen is about 640 px high, and a laptop's 720.
    const bottom = width < 500 ? 640 : 720;
    for (const text of JSON.parse(frame.dataset.first)) {
      const holders = [...page.querySelectorAll(".runctx :is(h1, h2, p, dt, td)")];
      const holder = holders.find(each => each.textContent.includes(text));
      if (!holder || holder.getBoundingClientRect().bottom > bottom)
        faults.push(`${frame.title}: "${text}" is not on the first screen`);
    }
    page.querySelectorAll("details").forEach(each => each.open = true);
    if (!page.querySelector("h1")) faults.push(`${frame.title}: not loaded`);
    for (const header of page.querySelectorAll(".head .number + .number")) {
      const [left, right] = [header.previousElementSibling, header].map(each => {
        const range = page.createRange();
        range.selectNodeContents(each);
        return range.getBoundingClientRect();
      });
      if (right.left - left.right < 4) faults.push(`${frame.title}: the headers run together`);
    }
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


def faults_in(pages, scratch, first=None):
    """Return the elements that are cut off by the screen, or that spill out of their box.

    `first` has for each page the texts that must be in sight before any scrolling.
    """
    frames = (
        f'<iframe title="{name} at {width}" width="{width}" srcdoc="{html.escape(page)}" '
        f'data-first="{html.escape(json.dumps((first or {}).get(name, [])))}"></iframe>'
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


def test_the_first_screen_says_what_was_run_whether_to_trust_it_and_what_it_costs(cli, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "support_agent"
    common = example, "--cases", example / "cases.csv", "--output-dir"
    cli("optimize", *common, "search", "--rounds", 4, "--require", "better")
    cli("compare", *common, "comparison", "--prompts", "search")
    cli("eval", *common, "eval", "--min-score", 80)
    always = ["support_agent", "95% interval", "Scored by", "Cost per case"]
    first = {
        "search": [*always, "never saw", "Gate passed", "Model", "Prompt length"],
        "comparison": [*always, "Baseline", "Candidate"],
        "eval": [*always, "Gate failed", "What fails most", "expected 'repairs'"],
    }
    assert faults_in({name: html_of(name) for name in first}, tmp_path, first) == []

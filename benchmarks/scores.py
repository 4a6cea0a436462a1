"""Scores of simulated agents: whether they are right, and what they cost beside stock ADK.

The variable BOOKINGS may name a CSV of `input` and `expected`, a JSON object of three fields.
"""

import asyncio
import csv
import json
import logging
import os
import random
import tempfile
from pathlib import Path
from statistics import fmean

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm

from adk_runctx import Comparison, GEPARootAgentPromptOptimizer, Job, load_project
from adk_runctx.testing import reply

from . import judged_task
from .harness import Figure, figure
from .jobs import spend

SEEDS = 40
AGENT = """
from google.adk.agents import LlmAgent
root_agent = LlmAgent(name="router", model="judged-agent", instruction="Route the ticket.")
"""


def write_rows(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def agent_in(folder):
    (folder / "router").mkdir(exist_ok=True)
    (folder / "router" / "agent.py").write_text(AGENT)
    return folder / "router"


def bookings_in(folder):
    if "BOOKINGS" in os.environ:
        return Path(os.environ["BOOKINGS"])
    days, times = ("Monday", "tonight", None), ("7 pm", "18:30", "noon", None)
    bookings = [{"date": d, "time": t, "people": n} for d in days for t in times for n in range(9)]
    rows = [(f"Book {list(each.values())}", json.dumps(each)) for each in bookings]
    return write_rows(folder / "bookings.csv", ("input", "expected"), rows)


class Extractor(BaseLlm):
    """Knows each answer, and writes it in a key order, spacing and fence of its own."""

    model: str = "extractor"
    answers: dict[str, str]
    gets_one_wrong: bool = False

    async def generate_content_async(self, llm_request, stream=False):
        luck = random.Random(message := llm_request.contents[-1].parts[0].text)
        fields = list(json.loads(self.answers[message]).items())
        luck.shuffle(fields)
        if self.gets_one_wrong:
            fields[0] = fields[0][0], "something else"
        spacing = luck.choice([{}, {"indent": 2}, {"separators": (",", ":")}])
        fence = luck.choice(["{}", "```json\n{}\n```", "```\n{}\n```\n"])
        yield reply(fence.format(json.dumps(dict(fields), **spacing)))


async def extraction_score(folder, metric, **model):
    with (path := bookings_in(folder)).open(newline="", encoding="utf-8") as file:
        answers = {row["input"]: row["expected"] for row in csv.DictReader(file)}
    project = await load_project(agent_in(folder), cases=path, metrics=[metric], split="1/99/0")
    agent = LlmAgent(name="extractor", model=Extractor(answers=answers, **model))
    done = await Comparison(agent, agent, project.sampler).run()
    return 100 * done.receipt.best_score, len(done.receipt.cases)


def extraction(folder):
    for name, metric, wrong, low, high in (
        ("right answers, exact_match", "exact_match", False, 100, 100),
        ("right answers, field_match", "field_match", False, 100, 100),
        ("one field wrong, field_match", "field_match", True, 66.6, 66.7),
    ):
        score, cases = asyncio.run(extraction_score(folder, metric, gets_one_wrong=wrong))
        yield figure(f"{name}, {cases} cases", "%", [score], at_least=low, at_most=high)


async def job_on_a_file(folder):
    """The judged task from a file, with no metric named. The agent's fallback is a label too."""
    queues = judged_task.QUEUES
    rows = [
        (f"{part} ticket {number} is on {queues[number % 10]}", queues[number % 10], part)
        for part in ("train", "validation")
        for number in range(30)
    ]
    rows += [(f"The {mood} ticket on {queues[0]}", "general", "test") for mood in ("vague", "odd")]
    cases = write_rows(folder / "labels.csv", ("input", "expected", "split"), rows)
    project = await load_project(agent_in(folder), cases=cases, judge_model="judged-judge")
    optimizer = GEPARootAgentPromptOptimizer(judged_task.config())
    return await Job(optimizer, project.agent, project.sampler, test=project.test_sampler).run()


def true_score_of(result):
    best, _ = max(judged_task.candidates(result), key=lambda each: each[1])
    return judged_task.true_score(best)


def labels(folder):
    stock = spend(judged_task.on_stock_adk(), latency=0)
    ours = spend(job_on_a_file(folder), latency=0)
    calls = sum(row.calls for row in ours.outcome.receipt.spend if row.stage == "judge")
    gain = true_score_of(ours.outcome.result) - true_score_of(stock.outcome)
    yield figure("labels: judge calls", "", [calls], at_most=0)
    yield figure("labels: tokens / stock's", "x", [ours.tokens / stock.tokens], at_most=0.05)
    yield figure("labels: our winner's true score less stock's", "", [gain], at_least=0)


def mean_of(name, unit, samples, **threshold):
    return Figure(name, unit, fmean(samples), min(samples), max(samples), **threshold)


def free_text(folder):
    """The same cases and `max_metric_calls`. Our tokens include a test of two cases."""
    rows = []
    for trial in range(SEEDS):
        world = {"free_text": True, "latency": 0, "trial": trial}
        stock = spend(judged_task.on_stock_adk(), **world)
        ours = spend(job_on_a_file(folder), **world)
        winners = map(true_score_of, (stock.outcome, ours.outcome.result))
        rows.append((ours.tokens / stock.tokens, *winners))
    tokens, stocks_scores, our_scores = zip(*rows, strict=True)
    yield mean_of("free text: the search's tokens / stock's", "x", tokens, at_most=0.4)
    yield mean_of("free text: true score of stock's winner", "", stocks_scores)
    yield mean_of("free text: true score of our winner", "", our_scores)
    lead = fmean(our_scores) - fmean(stocks_scores)
    yield figure("free text: ours less stock's", "", [lead], at_least=-0.02)  # two standard errors


def measure():
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        for part in (extraction, labels, free_text):
            yield from part(Path(folder))
    logging.disable(logging.NOTSET)

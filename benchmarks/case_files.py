"""How long a large file of cases takes to be ready to run, and how much memory it holds."""

import asyncio
import csv
import gc
import json
import logging
import time
import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory

import xlsxwriter
from google.adk.optimization.gepa_root_agent_prompt_optimizer import (
    GEPARootAgentPromptOptimizerConfig,
)

from adk_runctx import GEPARootAgentPromptOptimizer, Job, load_project

from .harness import figure

AGENT = """
from google.adk.agents import LlmAgent
from adk_runctx.testing import ScriptedModel
root_agent = LlmAgent(name="root", model=ScriptedModel(), instruction="Help.")
"""
QUESTION = "Order {} came late and the box was damaged, so what can you do for me now?"
HEADER = ("input", "expected")


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(
            [HEADER, *rows]
        )


def write_objects(path, rows):
    objects = [dict(zip(HEADER, row, strict=True)) for row in rows]
    is_a_list = path.suffix == ".json"
    path.write_text(json.dumps(objects) if is_a_list else "\n".join(map(json.dumps, objects)))


def write_messages(path, rows):
    with path.open("w") as file:
        for row in rows:
            texts = zip(("system", "user", "assistant"), ("Be brief.", *row), strict=True)
            messages = [{"role": role, "content": text} for role, text in texts]
            print(json.dumps({"messages": messages}), file=file)


def write_eval_set(path, rows):
    cases = []
    for number, row in enumerate(rows):
        asked, answer = ({"parts": [{"text": text}]} for text in row)
        turn = {"user_content": asked, "final_response": answer}
        cases.append({"eval_id": f"case_{number}", "conversation": [turn]})
    path.write_text(json.dumps({"eval_set_id": "cases", "eval_cases": cases}))


def write_workbook(path, rows):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([HEADER, *rows]):
            sheet.write_row(number, 0, row)


# Each form's suffix, its writer, and the most seconds that it may take.
FORMS = {
    "CSV": (".csv", write_table, 10),
    "TSV": (".tsv", write_table, 10),
    "JSON": (".json", write_objects, 10),
    "JSONL": (".jsonl", write_objects, 10),
    "JSONL of messages": (".jsonl", write_messages, 10),
    "eval set": (".evalset.json", write_eval_set, 10),
    "workbook": (".xlsx", write_workbook, 20),
}
TRACED_FORMS = ("CSV", "JSONL of messages", "workbook")  # one for each reader: tracing is slow


def saved(folder, form, size):
    suffix, write, _ = FORMS[form]
    write(
        path := folder / f"cases{suffix}", [(QUESTION.format(n), f"queue {n}") for n in range(size)]
    )
    return path


async def start_a_job(path):
    """Load the file, and run a job that stops after its first model call."""
    project = await load_project(path.parent / "bench_agent", cases=path)
    optimizer = GEPARootAgentPromptOptimizer(GEPARootAgentPromptOptimizerConfig())
    await Job(optimizer, project.agent, project.sampler, max_total_calls=1).run()
    assert len(project.agent.model.requests) == 1


def seconds(path):
    gc.collect()
    start = time.process_time()
    asyncio.run(start_a_job(path))
    return time.process_time() - start


def peak_bytes(path):
    gc.collect()
    tracemalloc.start()
    asyncio.run(start_a_job(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def measure():
    logging.getLogger("adk_runctx").setLevel(logging.ERROR)
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "bench_agent").mkdir()
        (folder / "bench_agent" / "agent.py").write_text(AGENT)
        seconds(saved(folder, "workbook", 100))  # pays for the imports
        for form, (*_, most) in FORMS.items():
            extra = seconds(saved(folder, form, 50_000)) - seconds(saved(folder, form, 100))
            label = f"{form}: CPU time to start on 50,000 rows, beyond 100"
            yield figure(label, "s", [extra], at_most=most)
        for form in TRACED_FORMS:
            small, large = (peak_bytes(saved(folder, form, n)) / n for n in (25_000, 50_000))
            yield figure(f"{form}: peak memory for each of 50,000 rows", "kB", [large / 1000])
            label = f"{form}: the same / for each of 25,000 rows"
            yield figure(label, "x", [large / small], at_most=1.1)

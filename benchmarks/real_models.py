"""Runs stock ADK's GEPA and this library's settings on a real model, all on one split.

Each setting searches on the training and validation cases. Its prompt then runs once on the test
cases, and is compared with the seed's run. Tokens are counted in the client, the same way for all.
The key, if the endpoint needs one, comes from OPENAI_API_KEY. This spends real tokens.
"""

import argparse
import asyncio
import contextlib
import json
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

from google.adk.models.lite_llm import LiteLlm
from google.adk.models.registry import LLMRegistry
from google.adk.optimization import gepa_root_agent_prompt_optimizer as stock

from adk_runctx import GEPARootAgentPromptOptimizer, Job, RewriteRules, load_project
from adk_runctx._record.gain import gain_of

SETTINGS = ("seed", "stock", "default", "examples", "examples+search")
ROUNDS = 10  # as at a shell
AGENT = """
from google.adk.agents import LlmAgent

root_agent = LlmAgent(
    name="agent",
    model="openai/{model}",
    instruction={prompt!r},
    generate_content_config={{"temperature": 0, "max_output_tokens": {max_answer_tokens}}},
)
"""
meter = SimpleNamespace(tokens=0, slots=None)


class Counted(LiteLlm):
    """Counts tokens, and holds stock ADK to the same number of requests at once."""

    @classmethod
    def supported_models(cls):
        return [r"openai/.*"]

    async def generate_content_async(self, llm_request, stream=False):
        async with meter.slots:
            responses = [each async for each in super().generate_content_async(llm_request)]
        for response in responses:
            meter.tokens += response.usage_metadata.total_token_count
            yield response


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases")
    parser.add_argument("prompt", help="the seed's text")
    parser.add_argument("endpoint", help="such as http://127.0.0.1:8080/v1")
    parser.add_argument("model", help="the agent, and the model that rewrites")
    parser.add_argument("--expected", help="the column of expected answers, if it is not found")
    parser.add_argument("--metric", default="exact_match")
    parser.add_argument("--examples", type=int, default=15)
    parser.add_argument("--max-answer-tokens", type=int, default=1024)
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--json", type=Path, help="keep results here, and skip those that it has")
    return parser.parse_args()


async def search(setting, project, arguments):
    """Return the agent with the prompt that this setting finds."""
    if setting == "seed":
        return project.agent
    config = stock.GEPARootAgentPromptOptimizerConfig(
        optimizer_model=f"openai/{arguments.model}", model_configuration={}
    )
    if setting == "stock":
        optimizer = stock.GEPARootAgentPromptOptimizer(config)
        result = await optimizer.optimize(project.agent, project.sampler)
        return max(result.optimized_agents, key=lambda each: each.overall_score).optimized_agent
    examples = {"examples": arguments.examples} if "examples" in setting else {}
    job = Job(
        GEPARootAgentPromptOptimizer(config),
        project.agent,
        project.sampler,
        rewrite=RewriteRules(**examples),
        rounds=0 if setting == "examples" else ROUNDS,
        concurrency=arguments.concurrency,
    )
    return (await job.run()).best_agent


async def measure(setting, project, arguments, earlier):
    meter.tokens, start = 0, time.monotonic()
    with contextlib.redirect_stdout(sys.stderr):  # Stock GEPA prints.
        agent = await search(setting, project, arguments)
    result = {"prompt": agent.instruction, "tokens": meter.tokens}
    result["seconds"], meter.tokens = time.monotonic() - start, 0
    if same := next((each for each in earlier if each["prompt"] == agent.instruction), None):
        return same | result
    scores = (await project.test_sampler.sample_and_score(agent)).scores
    return result | {"scores": scores, "test_tokens": meter.tokens}


def row(setting, result, seed):
    scores = result["scores"]
    gain = gain_of([(seed["scores"][case], scores[case]) for case in scores])
    points = "{:+.0f} ({:+.0f} to {:+.0f})".format(
        *(100 * each for each in (gain.difference, gain.low, gain.high))
    )
    with_the_test = result["tokens"] + result["test_tokens"] + seed["test_tokens"]
    cells = [f"{fmean(scores.values()):.0%}", points, f"{result['tokens']:,}", f"{with_the_test:,}"]
    cells += [f"{result['seconds']:,.0f}", f"{len(result['prompt']):,}"]
    if setting == "seed":
        cells[1:5] = [""] * 4
    return f"| {' | '.join([setting, *cells])} | {result['test_tokens'] / len(scores):,.0f} |"


async def main(arguments, folder):
    meter.slots = asyncio.Semaphore(arguments.concurrency)
    (folder / "agent.py").write_text(AGENT.format(**vars(arguments)))
    columns = {"expected": arguments.expected} if arguments.expected else {}
    project = await load_project(
        folder, cases=arguments.cases, columns=columns, metrics=[arguments.metric]
    )
    kept = arguments.json or folder / "results.json"
    results = json.loads(kept.read_bytes()) if kept.exists() else {}
    print("| Setting | Test score | Gain (95% interval) | Search tokens | With a test ", end="")
    print("| Search seconds | Characters | Tokens for each request |\n" + "|---" * 8 + "|")
    for setting in dict.fromkeys(["seed", *arguments.only]):
        if setting not in results:
            results[setting] = await measure(setting, project, arguments, results.values())
            kept.write_text(json.dumps(results, indent=2))
        print(row(setting, results[setting], results["seed"]), flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", message=r".*\[EXPERIMENTAL\]")
    given = parse_arguments()
    os.environ["OPENAI_API_BASE"] = given.endpoint
    os.environ.setdefault("OPENAI_API_KEY", "none")
    LLMRegistry.register(Counted)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(given, Path(scratch)))

"""Runs the whole path on real models, with and without feedback and a cap on the prompt's length.

Give it a file of cases and OpenAI-compatible endpoints. The key, if they need one, comes from
OPENAI_API_KEY. This spends real tokens.
"""

import argparse
import asyncio
import itertools
import os
import tempfile
import warnings
from pathlib import Path

from google.adk.models.lite_llm import LiteLlm
from google.adk.optimization.gepa_root_agent_prompt_optimizer import (
    GEPARootAgentPromptOptimizerConfig,
)
from google.genai import types

from adk_runctx import GEPARootAgentPromptOptimizer, Job, RewriteRules, load_project

AGENT = """
from google.adk.agents import LlmAgent
from google.adk.models.lite_llm import LiteLlm

root_agent = LlmAgent(
    name="agent",
    model=LiteLlm({model!r}, api_base={endpoint!r}),
    instruction={prompt!r},
    generate_content_config={{"temperature": 0, "max_output_tokens": {max_answer_tokens}}},
)
"""


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases")
    parser.add_argument("prompt", help="the seed's text")
    parser.add_argument("--agent", nargs=2, metavar=("ENDPOINT", "MODEL"), required=True)
    parser.add_argument("--optimizer", nargs=2, metavar=("ENDPOINT", "MODEL"), required=True)
    parser.add_argument("--metric", default="exact_match")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--max-prompt-chars", type=int, default=1500)
    parser.add_argument("--max-answer-tokens", type=int, default=1024)
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--folder", type=Path, help="keep the jobs here, so that they can resume")
    return parser.parse_args()


async def load(arguments, folder):
    endpoint, model = arguments.agent
    (folder / "agent").mkdir(parents=True, exist_ok=True)
    (folder / "agent/agent.py").write_text(
        AGENT.format(**vars(arguments), model=f"openai/{model}", endpoint=endpoint)
    )
    return await load_project(folder / "agent", cases=arguments.cases, metrics=[arguments.metric])


def job_for(arguments, project, rules, folder):
    endpoint, model = arguments.optimizer
    cases = len(project.sampler.get_validation_example_ids())
    config = GEPARootAgentPromptOptimizerConfig(
        max_metric_calls=cases + arguments.rounds * (6 + cases),
        model_configuration=types.GenerateContentConfig(),
    )
    llm = LiteLlm(f"openai/{model}", api_base=endpoint)
    return Job(
        GEPARootAgentPromptOptimizer(config, model=llm),
        project.agent,
        project.sampler,
        test=project.test_sampler,
        rounds=arguments.rounds,
        rewrite=rules,
        folder=folder,
        concurrency=arguments.concurrency,
    )


def describe(done):
    receipt, test = done.receipt, done.receipt.test
    yield f"validation  {receipt.baseline_score:.2f} -> {receipt.best_score:.2f}"
    if test is None:
        yield "test        none, as no proposal beat the seed"
    else:
        scores = f"{test.baseline_score:.2f} -> {test.best_score:.2f}"
        yield f"test        {scores} on {test.gain.cases} cases: {test.gain.verdict}"
    yield f"proposals   {receipt.proposals} tried; rejected: {receipt.unfit_proposals}"
    yield "tokens      " + ", ".join(f"{s.stage} {s.charged_tokens:,}" for s in receipt.root.stages)
    yield f"prompt      {len(done.best_agent.instruction):,} characters"


async def main(arguments, folder):
    project = await load(arguments, folder)
    for cap, feedback in itertools.product((None, arguments.max_prompt_chars), (True, False)):
        name = f"{'feedback' if feedback else 'no-feedback'}-{cap or 'uncapped'}"
        rules = RewriteRules(max_chars=cap, feedback=feedback) if cap or feedback else None
        done = await job_for(arguments, project, rules, folder / name).run()
        print(name, *describe(done), sep="\n  ", flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", message=r".*\[EXPERIMENTAL\]")
    os.environ.setdefault("OPENAI_API_KEY", "none")
    given = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(given, given.folder or Path(scratch)))

"""A simulated tree of six agents, of which two specialists are weak, under one token budget."""

import asyncio
import logging
import random

from google.adk.agents import LlmAgent
from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.optimization import gepa_root_agent_prompt_optimizer as adk
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig

from adk_runctx import GEPARootAgentPromptOptimizer, Job
from examples.help_desk.simulated import SimulatedDesk

from .harness import figure, ratio

SPECIALISTS = ("accounts", "billing", "devices", "returns", "shipping")
WEAK = ["billing", "returns"]
TOPICS = {name: [f"{name}{number}" for number in range(3)] for name in SPECIALISTS}
BUDGET = 200_000
ROUNDS = 5


def tree():
    def specialist(name):
        rules = [] if name in WEAK else [f'On "{t}", say: See {t}.' for t in TOPICS[name]]
        return LlmAgent(name=name, instruction="\n".join([f"Answer on {name}.", *rules]))

    rules = "\n".join(f"Hand {', '.join(topics)} to {name}." for name, topics in TOPICS.items())
    specialists = list(map(specialist, SPECIALISTS))
    return LlmAgent(name="front", model=SimulatedDesk(), instruction=rules, sub_agents=specialists)


def sampler(seed):
    """Each set asks twice about each of the 15 topics. The seed decides their order."""
    sets, topics = InMemoryEvalSetsManager(), [t for each in TOPICS.values() for t in each] * 2
    random.Random(seed).shuffle(topics)
    for name in ("train", "validation"):
        sets.create_eval_set("desk", name)
        for number, topic in enumerate(topics):
            texts = {
                "user_content": f"A {name} question on {topic}",
                "final_response": f"See {topic}.",
            }
            turn = {side: {"role": "user", "parts": [{"text": t}]} for side, t in texts.items()}
            sets.add_eval_case(
                "desk", name, EvalCase(eval_id=f"{name}{number}", conversation=[turn])
            )
    config = LocalEvalSamplerConfig(
        app_name="desk",
        train_eval_set="train",
        validation_eval_set="validation",
        eval_config={"criteria": {"response_match_score": 1}},
    )
    return LocalEvalSampler(config, sets)


def search(targets, seed):
    config = adk.GEPARootAgentPromptOptimizerConfig(
        optimizer_model="simulated-desk", max_metric_calls=10_000
    )
    optimizer = GEPARootAgentPromptOptimizer(config)
    job = Job(optimizer, tree(), sampler(seed), targets=targets, max_total_tokens=BUDGET)
    return asyncio.run(job.run()).receipt


def measure():
    logging.disable(logging.WARNING)
    tokens = {}
    for label, targets in (("the root alone", None), ("the two named", WEAK), ('"*"', "*")):
        receipts = [search(targets, seed) for seed in range(ROUNDS)]
        tokens[label] = [receipt.root.charged_tokens for receipt in receipts]
        least = {"at_least": 1} if targets else {}
        yield figure(f"{label}: best score", "", [each.best_score for each in receipts], **least)
        yield figure(f"{label}: tokens spent", "tokens", tokens[label])
    yield ratio(
        'tokens of "*" / of the two named', tokens['"*"'], tokens["the two named"], at_most=2
    )
    logging.disable(logging.NOTSET)

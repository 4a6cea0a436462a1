"""A small routing task for jobs, whose agent, judge and optimizer are simulated at the provider.

A ticket names its queue. The agent gets it right only if its prompt has a rule for that queue,
and each reflection adds the rule for one queue that it sees was missed.
"""

import json
import re

from google.adk.agents import LlmAgent
from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig

from adk_runctx import Job
from support.local_eval import said
from support.optimizers import optimizer_for
from support.provider import Answer

PREFIXES = {"Gemini": "gemini-", "LiteLlm": "openai/"}


def role_of(exchange):
    return exchange.model.removeprefix("gemini-")


def ticket_of(exchange):
    return re.search(r"TICKET_(\w+?)_", exchange.text)[1]


def healthy(exchange):
    text, role = exchange.text, role_of(exchange)
    rules = list(dict.fromkeys(re.findall(r"RULE_(\w)", text)))
    if role == "agent":
        queue = re.search(r"TICKET_\w+?_(\w)", text)[1]
        return Answer(f"QUEUE_{queue if queue in rules else 'z'}")
    queues = re.findall(r"QUEUE_(\w)", text)
    if role == "judge":
        verdict = "valid" if len(set(queues)) == 1 else "invalid"
        return Answer(json.dumps({"is_the_agent_response_valid": verdict}))
    missed = sorted(set(queues) - {*rules, "z"})
    return Answer("Route. " + " ".join(f"RULE_{queue}" for queue in sorted(rules + missed[:1])))


def ticket_sampler(client="Gemini", queues="abcd", samples=3, **config):
    sets = InMemoryEvalSetsManager()
    for name in ("train", "validation"):
        sets.create_eval_set("app", name)
        for number, queue in enumerate(queues):
            case_id = f"{name[0]}{number}"
            turn = {
                "user_content": said(f"TICKET_{case_id}_{queue}"),
                "final_response": said(f"QUEUE_{queue}"),
            }
            sets.add_eval_case("app", name, EvalCase(eval_id=case_id, conversation=[turn]))
    options = {"judge_model": f"{PREFIXES[client]}judge", "num_samples": samples}
    judge = {"threshold": 0.5, "judge_model_options": options}
    fields = {
        "app_name": "app",
        "train_eval_set": "train",
        "validation_eval_set": "validation",
        "eval_config": {"criteria": {"final_response_match_v2": judge}},
    }
    return LocalEvalSampler(LocalEvalSamplerConfig(**fields | config), sets)


def router(client="Gemini", instruction="Route.", **fields):
    model = f"{PREFIXES[client]}agent"
    return LlmAgent(**{"name": "router", "model": model, "instruction": instruction} | fields)


def ticket_optimizer(client="Gemini", max_metric_calls=20):
    """By default it scores the seed, and two candidates that are each one queue better."""
    return optimizer_for(
        "gepa-prompt",
        optimizer_model=f"{PREFIXES[client]}reflect",
        max_metric_calls=max_metric_calls,
        reflection_minibatch_size=2,
    )


def ticket_job(client="Gemini", *, agent=None, sampler=None, max_metric_calls=20, **arguments):
    optimizer = ticket_optimizer(client, max_metric_calls)
    return Job(optimizer, agent or router(client), sampler or ticket_sampler(client), **arguments)

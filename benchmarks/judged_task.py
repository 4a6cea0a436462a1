"""The judged task: tickets for ten queues, scored by ADK's default judge, on simulated models.

The agent is right only about the queues that its prompt has a rule for, and each reflection adds
one rule. Every call takes `World.latency` seconds, and is billed a token for four characters.
"""

import asyncio
import json
import random
import re
from collections import Counter

from google.adk.agents import LlmAgent
from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.models.base_llm import BaseLlm
from google.adk.models.registry import LLMRegistry
from google.adk.optimization import gepa_root_agent_prompt_optimizer as adk
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig

import adk_runctx
from adk_runctx.testing import reply

QUEUES = "accounts billing devices fraud legal orders privacy refunds returns shipping".split()  # noqa: SIM905
QUEUE = "|".join(QUEUES)


class World:
    """The simulated provider, and its own tally.

    With `free_text`, no answer of the agent's repeats, and one judge's sample in ten is wrong.
    `padding` makes each of the agent's answers longer by that many characters.
    `slips` is the share of its answers that name a queue at random. Each `trial` has other
    mistakes of the judge's.
    """

    @classmethod
    def reset(cls, *, latency=0.2, free_text=False, padding=0, slips=0, trial=0):
        cls.slips, cls.trial = slips, trial
        cls.latency, cls.free_text, cls.padding = latency, free_text, padding
        cls.calls = cls.tokens = 0
        cls.asked = Counter()

    @classmethod
    def nth(cls, *what):
        """Count a request among those like it, so that timing changes no answer."""
        cls.asked[what] += 1
        return cls.asked[what]


def as_the_agent(instruction, ticket):
    queue = re.search(QUEUE, ticket)[0]
    answer = queue if f"Know {queue}." in instruction else "general"
    if World.slips and (luck := random.Random(instruction + ticket)).random() < World.slips:
        answer = luck.choice(QUEUES)
    if not World.free_text:
        return answer
    number = World.nth("agent", ticket)
    return f"Thank you for writing. I have passed this on to {answer}, as request {number}."


def as_the_judge(prompt):
    ticket, answer, right = re.findall(r'"(?:User prompt|\w+ response)": (.*),', prompt)[-3:]
    is_valid = right in answer
    if World.free_text:
        sample = World.nth(ticket, answer) + 1000 * World.trial
        is_valid ^= random.Random(f"{ticket}{answer}{sample}").random() < 0.1
    verdict = "valid" if is_valid else "invalid"
    return json.dumps({"reasoning": "I compared the two.", "is_the_agent_response_valid": verdict})


def as_the_optimizer(prompt):
    current = re.search(r"```\n(.*?)\n```", prompt, re.DOTALL)[1]
    missed = sorted(set(re.findall(QUEUE, prompt)) - set(re.findall(QUEUE, current)))
    return current + "".join(f" Know {queue}." for queue in missed[:1])


class JudgedTaskModel(BaseLlm):
    @classmethod
    def supported_models(cls):
        return ["judged-.*"]

    async def generate_content_async(self, llm_request, stream=False):
        instruction = llm_request.config.system_instruction or ""
        message = llm_request.contents[-1].parts[0].text
        if self.model == "judged-agent":
            text = as_the_agent(instruction, message) + " etc." * (World.padding // 5)
        else:
            text = (as_the_judge if self.model == "judged-judge" else as_the_optimizer)(message)
        tokens = len(instruction + message + text) // 4
        World.calls, World.tokens = World.calls + 1, World.tokens + tokens
        await asyncio.sleep(World.latency)
        yield reply(text, tokens=tokens, finish_reason="STOP")


LLMRegistry.register(JudgedTaskModel)


def sampler(size=30, with_a_free_metric=False, *, samples=None, scored_on="validation"):
    """The judge votes with ADK's default number of samples, unless `samples` is given."""
    sets = InMemoryEvalSetsManager()
    for name, count in (("train", 30), (scored_on, size)):
        sets.create_eval_set("router", name)
        for number in range(count):
            queue = QUEUES[number % len(QUEUES)]
            texts = {
                "user_content": f"{name} ticket {number} is on {queue}",
                "final_response": queue,
            }
            turn = {side: {"role": "user", "parts": [{"text": t}]} for side, t in texts.items()}
            sets.add_eval_case(
                "router", name, EvalCase(eval_id=f"{name}{number}", conversation=[turn])
            )
    judge = {"threshold": 0.5, "judge_model_options": {"judge_model": "judged-judge"}}
    if samples:
        judge["judge_model_options"]["num_samples"] = samples
    criteria = {"final_response_match_v2": judge}
    if with_a_free_metric:  # Any answer that names the right queue reaches this.
        criteria["response_match_score"] = 0.1
    config = LocalEvalSamplerConfig(
        app_name="router",
        train_eval_set="train",
        validation_eval_set=scored_on,
        eval_config={"criteria": criteria},
    )
    return LocalEvalSampler(config, sets)


def seed(knowing=()):
    instruction = "Route the ticket." + "".join(f" Know {queue}." for queue in knowing)
    return LlmAgent(name="router", model="judged-agent", instruction=instruction)


def config(max_metric_calls=150):
    return adk.GEPARootAgentPromptOptimizerConfig(
        optimizer_model="judged-optimizer", max_metric_calls=max_metric_calls
    )


def on_stock_adk(**task):
    return adk.GEPARootAgentPromptOptimizer(config()).optimize(seed(), sampler(**task))


def job(
    *,
    size=30,
    max_metric_calls=150,
    with_a_free_metric=False,
    samples=None,
    test_size=0,
    **arguments,
):
    optimizer = adk_runctx.GEPARootAgentPromptOptimizer(config(max_metric_calls))
    cases = sampler(size, with_a_free_metric, samples=samples)
    if test_size:
        arguments["test"] = sampler(test_size, samples=samples, scored_on="test")
    return adk_runctx.Job(optimizer, seed(), cases, **arguments)


def true_score(instruction):
    """Return the share of all tickets that the agent routes correctly with this instruction."""
    return sum(f"Know {queue}." in instruction for queue in QUEUES) / len(QUEUES)


def candidates(result):
    return [(a.optimized_agent.instruction, a.overall_score) for a in result.optimized_agents]

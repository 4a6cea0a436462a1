"""How close jobs end to their token limit, with simulated models on a simulated clock.

Each job draws its limit, its concurrency, the sizes of its cases, and how its provider counts and
reports tokens. The provider keeps a bill of its own.
"""

import asyncio
import logging
import random
from collections import defaultdict
from typing import Any, NamedTuple

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.optimization.gepa_root_agent_prompt_optimizer import (
    GEPARootAgentPromptOptimizerConfig,
)
from google.genai import types

from adk_runctx import Comparison, GEPARootAgentPromptOptimizer, Job
from adk_runctx.testing import ScriptedSampler, reply

from . import simulated_clock
from .harness import figure, worst
from .verdicts import share

JOBS = 200
JOBS_WITH_LONGER_ANSWERS = 90
TESTED, NO_WINNER = "search and test", "stopped with no winner to test"
KINDS = ("search", TESTED, "comparison")
TRAIN, VALIDATION, TEST = (
    [f"{name}{number}" for number in range(size)]
    for name, size in (("t", 20), ("v", 64), ("x", 40))
)


class SimulatedModel(BaseLlm):
    world: Any

    async def generate_content_async(self, llm_request, stream=False):
        yield await self.world.answer(self.model, llm_request)


class World:
    """One job's cases and provider. A rewritten prompt makes answers `verbosity` times as long."""

    def __init__(self, trial, verbosity=1):
        self.chance = chance = random.Random(f"limits {trial}")
        self.kind, self.verbosity = KINDS[trial % len(KINDS)], verbosity
        self.concurrency = chance.choice([1, 64, chance.randint(2, 16), chance.randint(17, 63)])
        self.share_reported = chance.choice([1, 1, 0.5, 0])
        self.characters_in_a_token = chance.uniform(3, 5)
        self.proposal = "Be exact. " * chance.choice([5, 50, 700])
        self.answer_size = chance.choice([20, 400, 2000])
        typical, spread = chance.choice([200, 2000, 20_000]), chance.uniform(0.2, 1.2)
        self.inputs, self.turns = {}, {}
        for cases in (TRAIN, VALIDATION, TEST):
            sizes = [round(typical * chance.lognormvariate(0, spread)) for _ in cases]
            if chance.random() < 0.5:
                sizes.sort()  # The short cases come first.
            self.inputs |= dict(zip(cases, sizes, strict=True))
            self.turns |= {case: chance.randint(1, 3) for case in cases}
        self.bills, self.drafts = [], 0

    async def answer(self, model, request):
        instruction = request.config.system_instruction or ""
        asked = instruction + "".join(each.parts[0].text for each in request.contents)
        if model == "proposer":
            self.drafts += 1
            text = f"Draft {self.drafts}. {self.proposal}"
        else:
            size = self.answer_size * (self.verbosity if self.proposal.strip() in asked else 1)
            text = "a" * round(size * self.chance.uniform(0.3, 1))
        prompt, output = (round(len(each) / self.characters_in_a_token) for each in (asked, text))
        self.bills.append(total := prompt + 10 + output)
        await asyncio.sleep(self.chance.uniform(0.2, 1) + total / 5000)
        if self.chance.random() >= self.share_reported:
            return reply(text, tokens=None)
        usage = types.GenerateContentResponseUsageMetadata(
            prompt_token_count=prompt + 10, candidates_token_count=output, total_token_count=total
        )
        return reply(text, usage_metadata=usage)

    async def score(self, agent, case):
        question = types.UserContent("q" * self.inputs[case])
        for _ in range(self.turns[case]):
            config = {"system_instruction": agent.instruction}
            request = LlmRequest(contents=[question], config=config)
            async for _ in agent.canonical_model.generate_content_async(request):
                pass
        draft = int(agent.instruction.split(".")[0].split()[1])
        return 0.8 * draft / (draft + 2) + self.chance.uniform(0, 0.2)

    def tokens_of_a_validation(self, instruction):
        fixed = len(instruction) + 0.65 * self.answer_size
        size = sum(self.turns[case] * (self.inputs[case] + fixed) for case in VALIDATION)
        return size / self.characters_in_a_token

    def job(self):
        """The limit is drawn, so that it stops the job anywhere from its first few cases on."""
        model = SimulatedModel(model="agent", world=self)
        seed = LlmAgent(name="agent", instruction="Draft 0.", model=model)
        sampler = ScriptedSampler(self.score, train=TRAIN, validation=VALIDATION)
        both = self.tokens_of_a_validation("") + self.tokens_of_a_validation(self.proposal)
        most = {"search": 1.5, TESTED: 3, "comparison": 0.9}[self.kind]
        limit = round(both * self.chance.uniform(0.02, most))
        settings = {"max_total_tokens": limit, "concurrency": self.concurrency}
        if self.kind == "comparison":
            other = seed.model_copy(update={"instruction": f"Draft 1. {self.proposal}"})
            return Comparison(seed, other, sampler, **settings)
        optimizer = GEPARootAgentPromptOptimizer(
            GEPARootAgentPromptOptimizerConfig(max_metric_calls=100_000),
            model=SimulatedModel(model="proposer", world=self),
        )
        test = ScriptedSampler(self.score, validation=TEST) if self.kind == TESTED else None
        return Job(optimizer, seed, sampler, test=test, **settings)


class Ending(NamedTuple):
    world: World
    receipt: Any

    @property
    def kind(self):
        has_won = (self.receipt.best_score or 0) > (self.receipt.baseline_score or 1)
        return NO_WINNER if self.world.kind == TESTED and not has_won else self.world.kind

    @property
    def limit(self):
        return self.receipt.root_limits.max_total_tokens

    @property
    def counted(self):
        """The charged tokens and the estimates. Where all usage is reported, that is the bill."""
        return self.receipt.root.charged_tokens + self.receipt.root.reserved_tokens

    @property
    def percent_billed(self):
        return 100 * sum(self.world.bills) / self.limit

    @property
    def is_too_far_over(self):
        """An estimate takes four characters for a token, so it can be above the call's bill."""
        world = self.world
        error = 1 if world.share_reported == 1 else max(world.characters_in_a_token / 4, 1)
        return self.counted - self.limit > max(0.05 * self.limit, max(world.bills) * error)


def ending_of(world):
    ending = Ending(world, simulated_clock.run(world.job().run())[0].receipt)
    assert ending.receipt.root.started_calls == len(world.bills)
    assert world.share_reported < 1 or ending.counted == sum(world.bills)
    return ending


def figures():
    endings = [ending_of(World(trial)) for trial in range(JOBS)]
    over = sum(each.is_too_far_over for each in endings)
    yield figure(f"jobs over by more than 5% and one call, of {JOBS}", "", [over], at_most=0)
    stopped = [each for each in endings if each.receipt.run.run_status == "budget_exceeded"]
    yield figure("jobs that their limit stopped", "", [len(stopped)], at_least=JOBS * 0.9)
    billed = [each.percent_billed for each in stopped]
    yield figure("any job: limit billed", "%", billed, at_least=80)
    by_kind = defaultdict(list)
    for each in stopped:
        by_kind[each.kind].append(each)
    for kind, of_kind in sorted(by_kind.items()):
        # With no winner there is no test, so what was held back for one stays unused.
        billed, least = [each.percent_billed for each in of_kind], 50 if kind == NO_WINNER else 80
        yield figure(f"{kind}: limit billed (of {len(billed)})", "%", billed, at_least=least)
    tests = [each.receipt.test for each in by_kind[TESTED]]
    complete = [test is not None and test.complete for test in tests]
    yield share("the winner's test completes", complete, at_least=90)
    for name, reported in (("all", 1), ("half", 0.5), ("no", 0)):
        billed = [each.percent_billed for each in stopped if each.world.share_reported == reported]
        yield figure(f"{name} usage reported: limit billed", "%", billed, at_least=80)
        # With three characters to a token, the bill is a third above the estimate.
        yield worst(f"{name} usage reported: most billed", "%", billed, at_most=150)

    endings = [ending_of(World(trial, verbosity=20)) for trial in range(JOBS_WITH_LONGER_ANSWERS)]
    over = sum(each.is_too_far_over for each in endings)
    yield figure(f"answers grow 20x: jobs too far over, of {len(endings)}", "", [over], at_most=0)


def measure():
    logging.disable(logging.WARNING)  # The jobs warn of low limits.
    try:
        yield from figures()
    finally:
        logging.disable(logging.NOTSET)

"""Any sequence of operations gives the same answers in memory and on Redis."""

import random

import pytest

from adk_runctx import CallStatus, RootBudget
from adk_runctx._budgets.root import root_of
from adk_runctx._budgets.store import Hold, Refused
from adk_runctx._core.outcome import Outcome
from adk_runctx._core.usage import Usage
from adk_runctx.redis import RedisStore
from support import asyncio_only

pytestmark = [pytest.mark.anyio, asyncio_only]


async def answers_of(store, seed):
    chance, budgets, tickets, answers = random.Random(seed), [None], [], []
    for name in ("company", "tenant"):
        limits = {"max_model_calls": chance.choice([None, 12]), "max_total_tokens": 100}
        hard = chance.random() < 0.7
        budgets.append(
            RootBudget(**limits, hard=hard, name=f"{name}{seed}", store=store, parent=budgets[-1])
        )
    for _ in range(60):
        budget, tokens = chance.choice(budgets[1:]), chance.randint(1, 40)
        action = chance.choice(["admit", "admit", "resize", "charge", "release", "limits"])
        answer = None
        if action == "limits":
            changes = [{"max_total_tokens": 10 * tokens}, {"max_model_calls": tokens}]
            await budget.set_limits(**chance.choice([*changes, {"max_model_calls": None}]))
        elif action == "admit" or not tickets:
            root = root_of(budget)
            counters = [each.counter for each in root.chain]
            overdraft = chance.random() < 0.2
            answer = await root.store.admit(counters, "s", reserve=tokens, overdraft=overdraft)
            if not isinstance(answer, Refused):
                tickets.append((answer, len(counters)))
                answer = "admitted"
        elif action == "resize":
            answer = await chance.choice(tickets)[0].resize(Hold(tokens, chance.randint(0, 5)))
        else:
            ticket, depth = tickets.pop(chance.randrange(len(tickets)))
            report = Usage(total_token_count=chance.choice([None, tokens]))
            estimate = chance.choice([0, chance.randint(1, 40)])
            outcomes = [Outcome(CallStatus.COMPLETED, report, estimated_tokens=estimate)] * depth
            kept = chance.randint(0, 3)
            await (ticket.charge(outcomes, kept) if action == "charge" else ticket.release())
        answers.append((answer, [await each.usage() for each in budgets[1:]]))
    return answers


async def test_both_stores_agree(redis_client):
    store, kinds = RedisStore(redis_client), set()
    for seed in range(25):
        answers = await answers_of(None, seed)
        assert await answers_of(store, seed) == answers, seed
        kinds |= {type(answer) for answer, _ in answers}
    assert kinds == {Refused, str, type(None)}

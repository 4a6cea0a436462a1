"""Works out from an optimizer's config how many cases its search takes, and so what it costs."""

from __future__ import annotations

import math
from collections.abc import Collection

from msgspec import Struct

from .._adk.evaluation.case import CaseResult
from .._adk.optimizers import built_in
from .._adk.seams.optimizers import config_of
from .receipt import Cost, Estimate

CASES_FOR_AN_ESTIMATE = 5
_KINDS = {
    "gepa-prompt": built_in.GEPARootAgentPromptOptimizer,
    "gepa-root": built_in.GEPARootAgentOptimizer,
    "simple": built_in.SimplePromptOptimizer,
}
# Rough sizes, for a proposal that has not been made yet. It is a small part of most jobs.
_TOKENS_OF_ADKS_REQUEST = 300
_TOKENS_OF_A_CASE_SHOWN = 100
_CHARACTERS_IN_A_TOKEN = 4


def kind_of(optimizer: object) -> str | None:
    """Return a built-in optimizer's name at the command line, or `None` for any other."""
    return next((kind for kind, cls in _KINDS.items() if isinstance(optimizer, cls)), None)


class Plan(Struct, frozen=True, kw_only=True):
    """In cases. It takes each proposal to be accepted, which makes for the longest search."""

    seed: int
    candidate: int
    whole: int
    proposals: int
    shown_in_a_proposal: int = 0

    def estimate(self, cases: Collection[CaseResult], prompt: str) -> Estimate:
        """Scale up what some cases cost, or would have cost with no verdict reused."""
        calls = sum(case.calls + case.reused_calls for case in cases) / len(cases)
        tokens = sum(case.tokens + case.reused_tokens for case in cases) / len(cases)
        shown = self.shown_in_a_proposal * _TOKENS_OF_A_CASE_SHOWN
        # The prompt goes in, and about as much comes out.
        proposal = _TOKENS_OF_ADKS_REQUEST + shown + 2 * len(prompt) / _CHARACTERS_IN_A_TOKEN

        def cost(count: int, proposals: int) -> Cost:
            in_all = count * tokens + proposals * proposal
            return Cost(round(count * calls) + proposals, round(in_all))

        return Estimate(
            seed=cost(self.seed, 0),
            candidate=cost(self.candidate, 1),
            whole=cost(self.whole, self.proposals),
        )


def plan_of(optimizer: object, train: int, validation: int) -> Plan | None:
    """`train` and `validation` are the sizes of those sets."""
    if (kind := kind_of(optimizer)) is None:
        return None
    config = config_of(optimizer)
    if kind == "simple":
        batch, rounds = min(config.batch_size, train), config.num_iterations
        whole = batch + rounds * batch + validation
        return Plan(seed=batch, candidate=batch + validation, whole=whole, proposals=rounds)
    # A round scores the parent and its child on a minibatch, and then validates the child.
    minibatch = config.reflection_minibatch_size
    one_round = max(2 * min(minibatch, train) + validation, 1)
    counted = max(2 * minibatch + validation, 1)  # A small set's minibatch repeats its cases.
    rounds = max(math.ceil((config.max_metric_calls - validation) / counted), 0)
    return Plan(
        seed=validation,
        candidate=one_round,
        whole=validation + rounds * one_round,
        proposals=rounds,
        shown_in_a_proposal=minibatch,
    )

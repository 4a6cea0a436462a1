"""Works out what a search will cost, from its plan and from what its first cases cost."""

import math
from collections import deque
from collections.abc import Collection

from .._adk.evaluation.case_scope import CaseResult
from .._adk.optimizers.table import Plan
from .._record.receipt import Cost, Estimate
from .._record.record import JobRecord, mean

CASES_FOR_AN_ESTIMATE = 5
# Rough sizes, for a proposal that has not been made yet. It is a small part of most jobs.
_TOKENS_OF_ADKS_REQUEST = 300
_TOKENS_OF_A_CASE_SHOWN = 100
_CHARACTERS_IN_A_TOKEN = 4
# Each rewrite tends to be longer than its parent, and so costs more to run.
_GROWTH = 1.5


def adjusted(plan: Plan, rounds: int | None, cases_in_a_round: int, other_cases: int) -> Plan:
    """Return an optimizer's plan, cut to a job's `rounds` and extended by its test and examples."""
    proposals = plan.proposals if rounds is None else min(plan.proposals, rounds)
    whole = plan.whole - (plan.proposals - proposals) * cases_in_a_round + other_cases
    return Plan(plan.seed, plan.candidate, whole, proposals, plan.cases_per_proposal)


class CostEstimator:
    """Scales the cost of the first cases up to a search. A custom optimizer has no `plan`."""

    def __init__(self, plan: Plan | None, record: JobRecord, block: str) -> None:
        self._plan = plan
        self._tokens_of_the_block = len(block) / _CHARACTERS_IN_A_TOKEN
        self._test_cases = len(record.test_ids)
        self._prompt = max(
            record.target_spec.instructions_in(record.seed_prompts).values(), key=len
        )
        self._cases: list[CaseResult] = []
        # These understate the cost, so they serve only until a case was judged on every metric.
        self._partly_judged: list[CaseResult] = []
        self._latest: deque[CaseResult] = deque(maxlen=CASES_FOR_AN_ESTIMATE)

    def add(self, case: CaseResult) -> bool:
        """Take in a finished case, and return whether it counts towards the estimate."""
        if case.error is None:
            self._latest.append(case)
        sample = self._partly_judged if case.skipped_metrics else self._cases
        if counts := case.error is None and len(sample) < CASES_FOR_AN_ESTIMATE:
            sample.append(case)
        return counts

    def estimate(self) -> Estimate | None:
        """Return the estimate, for which no verdict is reused, or `None` if there is none yet."""
        return self._scaled_from(self._cases or self._partly_judged, self._tokens_of_the_block)

    def _scaled_from(self, cases: Collection[CaseResult], added: float = 0) -> Estimate | None:
        """Any prompt but the seed may cost `added` more tokens on a case than these did."""
        plan = self._plan
        if plan is None or not cases:
            return None
        calls = mean([case.calls + case.reused_calls for case in cases])
        tokens = mean([case.tokens + case.reused_tokens for case in cases])
        shown = plan.cases_per_proposal * _TOKENS_OF_A_CASE_SHOWN
        # The prompt goes in, and about as much comes out.
        proposal = _TOKENS_OF_ADKS_REQUEST + shown + 2 * len(self._prompt) / _CHARACTERS_IN_A_TOKEN

        def cost(count: int, of_the_seed: int, proposals: int) -> Cost:
            in_all = count * tokens + (count - of_the_seed) * added + proposals * proposal
            return Cost(round(count * calls) + proposals, round(in_all))

        return Estimate(
            seed=cost(plan.seed, plan.seed, 0),
            candidate=cost(plan.candidate, 0, 1),
            whole=cost(plan.whole, plan.seed + self._test_cases, plan.proposals),
        )

    def next_candidate(self, record: JobRecord) -> Cost | None:
        """Return what it takes to validate one more candidate, going by the latest one."""
        first, latest = self.estimate(), self._scaled_from(self._latest)
        if first is None or latest is None:
            return None
        costs = [first.candidate, latest.candidate]
        if len(milestones := record.milestones) > 1:  # This includes the proposals that lost.
            (_, before), (_, after) = milestones[-2:]
            costs.append(Cost(after.calls - before.calls, after.tokens - before.tokens))
        tokens = math.ceil(_GROWTH * max(each.tokens for each in costs))
        needed = Cost(max(each.calls for each in costs), tokens)
        return needed + first.seed if record.seed.compared.score is None else needed

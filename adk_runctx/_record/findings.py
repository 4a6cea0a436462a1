"""Computes the scores, counts and gain of a receipt from a job's record."""

from collections import defaultdict

from msgspec import Struct

from .._core.candidates import Purpose
from .gain import Gain
from .notes import notes_on
from .receipt import CandidateRow, CaseCounts, CaseRow, HeldOutTest, ScoreBasis, TokensPerCase
from .record import JobRecord, PooledScores, mean
from .spend import SpendRow
from .verdict import judge, score_interval


class Findings(Struct, frozen=True, kw_only=True):
    """The fields of a `Receipt` that are about scores. `Receipt` documents them."""

    baseline_score: float | None
    best_score: float | None
    score_basis: ScoreBasis
    validation_score: float | None
    cases: tuple[CaseRow, ...]
    errored_cases: CaseCounts
    cases_lacking_a_verdict: CaseCounts
    gain: Gain | None
    targets: tuple[str, ...] | None
    proposals: int | None
    candidates: tuple[CandidateRow, ...]
    agent_tokens_per_case: TokensPerCase
    notes: tuple[str, ...]
    test: HeldOutTest | None
    score_interval: tuple[float, float] | None


def findings_of(record: JobRecord, spend: tuple[SpendRow, ...]) -> Findings:
    seed = PooledScores() if record.is_an_eval else record.seed.compared
    validated = record.best.validated
    best = validated if validated.cases else record.best.compared
    # Simple's seed has a score, but not on the validation cases.
    baseline = seed if record.compares_on_validation else PooledScores()
    gain = judge(record).gain
    return Findings(
        baseline_score=seed.score,
        best_score=record.best.compared.score,
        score_basis=record.score_basis,
        validation_score=validated.score,
        cases=_case_rows(record.validation_ids, baseline, validated),
        errored_cases=CaseCounts(len(seed.errors), len(best.errors)),
        cases_lacking_a_verdict=CaseCounts(seed.lacking_a_verdict, best.lacking_a_verdict),
        gain=gain,
        targets=tuple(record.target_spec.targets) or None,
        proposals=_proposals_tried(record),
        candidates=_candidate_rows(record),
        agent_tokens_per_case=_agent_tokens(baseline, validated),
        notes=tuple(note.text for note in notes_on(record, gain, spend)),
        test=held_out_test_in(record),
        score_interval=score_interval(record),
    )


def _case_rows(ids: list[str], baseline: PooledScores, best: PooledScores) -> tuple[CaseRow, ...]:
    errors = baseline.errors | best.errors
    return tuple(CaseRow(i, baseline.cases.get(i), best.cases.get(i), errors.get(i)) for i in ids)


def held_out_test_in(record: JobRecord) -> HeldOutTest | None:
    if (test := record.current_test) is None:
        return None
    return HeldOutTest(
        complete=test.has_run_every_case,
        baseline_score=test.seed.compared.score,
        best_score=test.best.compared.score,
        gain=judge(test).gain,
        cases=_case_rows(test.validation_ids, test.seed.compared, test.best.compared),
    )


def _agent_tokens(baseline: PooledScores, best: PooledScores) -> TokensPerCase:
    """Return each side's mean tokens, on the cases that both finished if each case's are known."""
    sides = _tokens_by_case(baseline), _tokens_by_case(best)
    if not all(sides):
        return TokensPerCase(baseline.agent_tokens, best.agent_tokens)
    shared = [case for case in sides[0] if case in sides[1]]
    return TokensPerCase(*(mean([side[case] for case in shared]) for side in sides if shared))


def _tokens_by_case(scores: PooledScores) -> dict[str, float]:
    runs: defaultdict[str, list[int]] = defaultdict(list)
    for evaluation in scores.evaluations:
        for case, tokens in evaluation.case_tokens.items():
            runs[case].append(tokens)
    return {case: mean(tokens) for case, tokens in runs.items()}


def _candidate_rows(record: JobRecord) -> tuple[CandidateRow, ...]:
    candidates = record.candidates
    numbers = {each.prompts.candidate: n for n, each in enumerate(candidates) if each.prompts}
    return tuple(
        CandidateRow(
            number, numbers.get(each.parent or ""), score, each.spent.tokens if each.spent else None
        )
        for number, each in enumerate(candidates)
        if (score := each.compared.score) is not None
    )


def _proposals_tried(record: JobRecord) -> int | None:
    """Return `None` if the record may lack some, as it does with a custom optimizer."""
    is_legacy = any(each.is_legacy for each in record.evaluations)
    if is_legacy or record.is_a_comparison or not record.is_built_in:
        return None
    return sum(each.purpose is Purpose.TRIAL for each in record.evaluations)

"""Computes the scores, counts and gain of a receipt from a job's record."""

from msgspec import Struct

from .._core.candidates import Purpose
from .gain import Gain, gain_of
from .notes import notes_on
from .receipt import CandidateRow, CaseCounts, CaseRow, ScoreBasis, TokensPerCase
from .record import JobRecord, PooledScores
from .spend import SpendRow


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


def findings_of(record: JobRecord, spend: tuple[SpendRow, ...]) -> Findings:
    seed, validated = record.seed.compared, record.best.validated
    best = validated if validated.cases else record.best.compared
    # Simple's seed has a score, but not on the validation cases.
    baseline = seed if record.compares_on_validation else PooledScores()
    errors, gain = baseline.errors | validated.errors, _gain_in(record)
    return Findings(
        baseline_score=seed.score,
        best_score=record.best.compared.score,
        score_basis=record.score_basis,
        validation_score=validated.score,
        cases=tuple(
            CaseRow(each, baseline.cases.get(each), validated.cases.get(each), errors.get(each))
            for each in record.validation_ids
        ),
        errored_cases=CaseCounts(len(seed.errors), len(best.errors)),
        cases_lacking_a_verdict=CaseCounts(seed.lacking_a_verdict, best.lacking_a_verdict),
        gain=gain,
        targets=tuple(record.target_spec.targets) or None,
        proposals=_proposals_tried(record),
        candidates=_candidate_rows(record),
        agent_tokens_per_case=TokensPerCase(baseline.agent_tokens, validated.agent_tokens),
        notes=tuple(note.text for note in notes_on(record, gain, spend)),
    )


def _gain_in(record: JobRecord) -> Gain | None:
    """Return the best candidate's gain over the seed, if validation cases measured it."""
    seed, best = record.seed.compared, record.best.compared
    pairs = {
        case: (seed.cases[case], best.cases[case]) for case in seed.cases if case in best.cases
    }
    if record.is_a_comparison:
        return gain_of([*pairs.values()])
    is_measured = record.score_basis == "validation" and None not in (seed.score, best.score)
    if record.best is record.seed or not is_measured:
        return None
    # A case that errored for the seed would count as a gain for every candidate.
    left_out = {*seed.errors, *record.trained_on}
    counted = [pair for case, pair in pairs.items() if case not in left_out]
    return gain_of(counted, picked_from=len(record.candidates) - 1)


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

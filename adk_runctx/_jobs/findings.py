"""What a job has found, and what a reader must know about it, as functions of its record."""

from collections.abc import Iterator

from msgspec import Struct

from .._core.candidates import Purpose, join_names
from .gain import Gain, gain_of
from .receipt import CandidateRow, CaseCounts, CaseRow, ScoreBasis, TokensPerCase
from .record import PooledScores, Record, score_of_an_error
from .storage.history import History

MAY_BE_CHANCE = (
    "the rise may be chance: to settle it, compare the two on cases that the search never saw"
)


class Findings(Struct, frozen=True, kw_only=True):
    """The fields of a `Receipt` that are about scores."""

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


def findings_of(record: Record, history: History) -> Findings:
    seed, validated = record.seed.compared, record.best.validated
    best = validated if validated.cases else record.best.compared
    # Simple's seed has a score, but not on the validation cases.
    baseline = seed if record.compares_on_validation else PooledScores()
    errors, gain = baseline.errors | validated.errors, _gain_in(record)
    if record.is_a_comparison:
        notes = [
            *_on_a_comparison(record),
            *_on_errors(seed, best, "the baseline", "the candidate"),
        ]
    else:
        notes = [*_on_the_search(record), *_on_the_targets(record)]
        notes += _on_errors(seed, best, "the seed", "the best prompt")
        notes += _on_the_gain(record, gain)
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
        targets=tuple(record.aim.targets) or None,
        proposals=_proposals_tried(record),
        candidates=candidate_rows(record),
        agent_tokens_per_case=TokensPerCase(baseline.agent_tokens, validated.agent_tokens),
        notes=(*notes, *_on_the_spend(record, history)),
    )


def _gain_in(record: Record) -> Gain | None:
    seed, best = record.seed.compared, record.best.compared
    pairs = {
        case: (seed.cases[case], best.cases[case]) for case in seed.cases if case in best.cases
    }
    if record.is_a_comparison:
        return gain_of([*pairs.values()])
    is_measured = record.score_basis == "validation" and None not in (seed.score, best.score)
    if record.best is record.seed or not is_measured:
        return None
    # Every candidate would be credited with the seed's bad luck on a case that errored for it.
    left_out = {*seed.errors, *record.trained_on}
    fair = [pair for case, pair in pairs.items() if case not in left_out]
    return gain_of(fair, picked_from=len(record.candidates) - 1)


def candidate_rows(record: Record) -> tuple[CandidateRow, ...]:
    candidates = record.candidates
    numbers = {each.prompts.candidate: n for n, each in enumerate(candidates) if each.prompts}
    return tuple(
        CandidateRow(
            number, numbers.get(each.parent or ""), score, each.spent.tokens if each.spent else None
        )
        for number, each in enumerate(candidates)
        if (score := each.compared.score) is not None
    )


def _proposals_tried(record: Record) -> int | None:
    """An older folder did not keep them, and an optimizer of the user's own does not say."""
    is_older = any(each.older_mean is not None for each in record.evaluations)
    if is_older or record.is_a_comparison or not record.is_built_in:
        return None
    return sum(each.purpose is Purpose.TRIAL for each in record.evaluations)


def _on_the_gain(record: Record, gain: Gain | None) -> Iterator[str]:
    seed, best = record.seed, record.best
    if best is not seed and (gain is None or gain.verdict == "unclear"):
        yield MAY_BE_CHANCE
    if (
        not record.compares_on_validation
        and seed.compared.cases.keys() != best.compared.cases.keys()
    ):
        yield "the seed and the best prompt were scored on different training batches"


def _on_a_comparison(record: Record) -> Iterator[str]:
    finished, cases = len(record.seed.compared.cases), len(record.validation_ids)
    if 0 < finished < cases:
        yield f"the scores rest on the {finished:,} of {cases:,} cases that both sides finished"


def _on_the_search(record: Record) -> Iterator[str]:
    if record.score_basis == "training":
        yield (
            "there is no separate validation set, so the scores come from the training "
            "cases and may flatter the best prompt"
        )
    if record.score_basis == "validation" and record.trained_on:
        yield (
            f"{len(record.trained_on):,} of the {len(record.validation_ids):,} validation cases "
            "are training cases too, so the gain leaves them out"
        )
    if record.chosen is not None and record.best.compared.score is None:
        yield "the optimizer chose a prompt that it had not run on every validation case"
    validates_another = any(each.validated.cases for each in record.candidates)
    if validates_another and not (record.compares_on_validation or record.best.validated.cases):
        yield (
            "the optimizer validated another prompt than the one that did best over all of its "
            "training batches, which therefore has no validation score"
        )
    minibatches = [e.scores.values() for e in record.evaluations if e.purpose is Purpose.TRAINING]
    skipped = [scores for scores in minibatches if min(scores, default=0) >= 1]
    is_gepa = record.is_built_in and record.compares_on_validation
    if is_gepa and any(max(scores) > 1 for scores in skipped):
        yield (
            f"GEPA takes a score of 1 or more for perfect, and so skipped {len(skipped)} of its "
            f"{len(minibatches)} rounds: scale the scores to lie from 0 to 1"
        )


def _on_the_targets(record: Record) -> Iterator[str]:
    aim, seed, best = record.aim, record.seed_prompts, record.best_prompts
    if aim.is_root_only:
        unchanged = (name for name, text in seed.agents.items() if best.agents.get(name) == text)
        if aim.is_the_default and (others := [name for name in unchanged if name.isidentifier()]):
            yield (
                f"the root alone was rewritten, and these agents were left as they are: "
                f"{join_names(others)}. To rewrite any of them, name it as a target"
            )
        return
    reached = {name for each in record.evaluations for name in each.agents}
    if reached and (missed := [name for name in aim.targets if name not in reached]):
        yield f"no case reached these targets, so no score depends on them: {join_names(missed)}"


def _on_errors(
    seed: PooledScores, best: PooledScores, seeds_name: str, bests_name: str
) -> Iterator[str]:
    scores = [*seed.cases.values(), *best.cases.values()]
    if seed.errors or best.errors:
        worth = "the lowest score so far" if score_of_an_error(scores) else "0"
        counts = f"{seeds_name} has {len(seed.errors)}, and {bests_name} {len(best.errors)}"
        yield f"cases that errored count as {worth} ({counts})"
    if "agent_raised" in (*seed.errors.values(), *best.errors.values()):
        yield "a resume keeps the agent's errors: once they are fixed, use a new folder"
    if seed.errors and seed.cases and seed.score is not None and best.score is not None:
        top = max(scores)  # which each of those cases might have scored
        lost = sum(top - seed.cases.get(each, top) for each in seed.errors) / len(seed.cases)
        if 0 < best.score - seed.score <= lost + 1e-9:
            yield f"{seeds_name}'s errors could explain the whole gain"
    if seed.lacking_a_verdict or best.lacking_a_verdict:
        yield (
            f"a metric gave no verdict on {seed.lacking_a_verdict} of {seeds_name}'s cases and "
            f"{best.lacking_a_verdict} of {bests_name}'s"
        )


def _on_the_spend(record: Record, history: History) -> Iterator[str]:
    has_run_cases = any(each.purpose is not Purpose.CHECKPOINT for each in record.evaluations)
    if has_run_cases and not history.spend.has_stage("agent"):
        yield "no call of the agent was counted: if the sampler runs one, the true spend is higher"
    if history.killed_runs:
        yield (
            f"{history.killed_runs} of the earlier runs had no ending, so their retries and "
            "saved judge calls are missing from the counts"
        )

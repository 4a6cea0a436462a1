"""Words the verdict that leads a result, with its interval and what to make of it."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct, structs

from .._record.findings import Findings
from .._record.gain import Gain, gain_of
from .._record.max_loss import most_lost
from .._record.receipt import CaseRow, TokensPerCase
from .._record.record import JobRecord
from .._record.verdict import Reason, cases_lost_to_an_outage, judge
from .._runtime.terminal import counted, score_text

BASES = {"test": "test case", "validation": "validation case", "training": "training case"}
_FEW_CASES = 30
_MOST_CASES_TO_SUGGEST = 10_000
Verdict = Literal["better", "worse", "unclear", "untested", "unfinished", "no_gain", "no_result"]


class Result(Struct, frozen=True, kw_only=True):
    """The scores that lead: those of the test, if the best prompt has one."""

    verdict: Verdict = "no_result"
    headline: tuple[str, ...] = ("No result: no score is recorded.",)
    """The verdict with the two scores, then the interval, and then what to make of it."""
    basis: str = "validation"
    """`test`, `comparison`, or the search's `score_basis`."""
    baseline_score: float | None = None
    best_score: float | None = None
    gain: Gain | None = None
    is_pass_or_fail: bool = False
    has_partial_credit: bool = False

    @property
    def is_a_share(self) -> bool:
        return self.is_pass_or_fail or self.has_partial_credit

    def score(self, score: float | None) -> str:
        if score is None or not self.is_a_share:
            return score_text(score)
        return f"{score:.1%}" if 0 < min(score, 1 - score) < 0.01 else f"{score:.0%}"

    def difference(self, value: float) -> str:
        """Format a difference of scores. One of shares is in percentage points."""
        if self.is_a_share:
            return f"{100 * value:+z.{int(0 < abs(value) < 0.01)}f}"
        return text if (text := score_text(value)).startswith("-") else f"+{text}"


def result_of(found: Findings, record: JobRecord | None, is_a_comparison: bool) -> Result:
    """Word the verdict on a test, a comparison, or a search that has no test."""
    is_a_test = record is not None and record.is_a_test
    is_paired = is_a_test or is_a_comparison
    result = Result(
        basis="test" if is_a_test else "comparison" if is_a_comparison else found.score_basis,
        baseline_score=found.baseline_score,
        best_score=found.best_score,
        gain=found.gain,
        is_pass_or_fail=record is not None and record.is_pass_or_fail,
        has_partial_credit=record is not None and record.has_partial_credit,
    )
    before, after, gain = found.baseline_score, found.best_score, found.gain
    is_unfinished = is_paired and record is not None and not record.has_run_every_case
    if is_unfinished and after is None:
        headline = f"Unfinished: both sides have yet to finish a case of the {result.basis}."
        return structs.replace(result, verdict="unfinished", headline=(headline,))
    if after is None:
        return result
    size = sum(row.best is not None for row in found.cases) or len(found.cases)
    noun = BASES.get(result.basis, "case")
    cases = counted(size, noun) if size else "the cases"
    if result.basis == "training_batch":
        cases = "the cases in its training batches"
    elif size < len(found.cases) and is_unfinished:
        cases = f"the {noun}s finished so far ({size:,} of {len(found.cases):,})"
    verb, preposition = ("passed", "of") if result.is_pass_or_fail else ("scored", "on")
    scored = f"{verb} {result.score(after)} {preposition} {cases}"
    validated = None
    if result.basis == "training_batch" and found.validation_score is not None:
        cases = counted(size, "validation case")
        validated = f"{verb} {result.score(found.validation_score)} {preposition} {cases}"
    seed_is_best = record.best is record.seed if record else before is not None and after <= before
    if seed_is_best and not is_paired:
        reason = "no proposal was tried" if found.proposals == 0 else "no prompt beat the seed"
        if record and record.examples_won is not None:
            reason = "no prompt beat the seed"
        headline = f"No gain: {reason}. The seed {validated or scored}."
        return structs.replace(result, verdict="no_gain", headline=(headline,))
    verdict: Verdict = gain.verdict if is_paired and gain else "untested"
    verdict = "unfinished" if is_unfinished else verdict
    new, old = (
        ("the candidate", "the baseline") if is_a_comparison else ("the new prompt", "the seed")
    )
    other = f"{old} has no score" if before is None else f"{old} {result.score(before)}"
    lines = [f"{verdict.capitalize()}: {new} {scored}, and {other}."]
    if validated:
        lines = [f"Untested: {new} {validated}.", f"It {scored}, and {other}."]
    if gain:
        errors = 0 if is_paired else found.errored_cases.baseline
        is_unseen = is_a_test and record is not None and not record.seen_cases
        lines.append(_interval(result, gain, size, errors, is_unseen))
    if record and verdict in ("unclear", "worse") and (why := judge(record).reason):
        lines.append(_explained(why, record, old))
    else:
        lines += _advice(verdict, gain, found.cases)
    if is_a_test and gain and gain.verdict == "worse":
        lines.append("So the seed stays the best prompt.")
    return structs.replace(result, verdict=verdict, headline=tuple(lines))


def for_a_shortening(result: Result, record: JobRecord, tokens: TokensPerCase) -> Result:
    """Lead with what the shorter prompt saves, and with the most that it may lose."""
    if record.shortening is None or result.verdict in ("worse", "no_result"):
        return result
    old, new, test = record.seed_prompts.length, record.best_prompts.length, record.current_test
    if not record.fits(record.best_prompts):
        limit = f"{record.shortening.max_chars:,} characters"
        line = f"Not shortened: there is no candidate of at most {limit}, so the seed stays."
        return structs.replace(result, headline=(line,))
    saving = f"{1 - new / old:.0%} of the characters"
    if tokens.baseline and tokens.best and tokens.best < tokens.baseline:
        saving += f" and {1 - tokens.best / tokens.baseline:.0%} of a case's tokens"
    risk = "but what it may lose is not known yet"
    if test and test.has_run_every_case and (loss := most_lost(test)) is not None:
        most = counted(math.ceil(100 * loss), "point") if result.is_a_share else score_text(loss)
        risk = f"and loses at most {most}" if loss > 0 else "and loses nothing"
    lead = f"Shorter: the new prompt saves {saving}, {risk}."
    # The advice that follows an unclear verdict is about proving a gain, which is not the aim.
    kept = result.headline[:2] if result.verdict == "unclear" else result.headline
    return structs.replace(result, headline=(lead, *kept))


def _interval(result: Result, gain: Gain, size: int, seed_errors: int, is_unseen: bool) -> str:
    difference, low, high = map(result.difference, (gain.difference, gain.low, gain.high))
    unit = (" point" if difference[1:] == "1" else " points") * result.is_a_share
    text = f"{difference}{unit} (95% interval: {low} to {high})"
    if gain.cases < size:  # The notes explain what else is left out.
        errors = f", without {seed_errors:,} that errored for the seed" * bool(seed_errors)
        return f"On the {counted(gain.cases, 'case')} counted{errors}, the difference is {text}."
    return f"That is {text}{', on cases that the search never saw' * is_unseen}."


def _explained(reason: Reason, record: JobRecord, old: str) -> str:
    lost = counted(len(cases_lost_to_an_outage(record)), "case")
    return {
        Reason.WORSE_ON_ALL_CASES: "That includes cases that a search saw, as they show a loss.",
        Reason.ALL_CASES_SEEN: "That proves nothing, because a search saw all of these cases.",
        Reason.OUTAGE: f"But {old} lost {lost} to a failure that was not its prompt's, as of a "
        "tool or a provider, and the rest show no clear gain. Run it again in a new folder.",
        Reason.NOT_ON_HELD_OUT_ROWS: "But the rows that a search would hold out do not bear that "
        "out, so the prompt may have been fitted to the others. Compare on new cases.",
    }[reason]


def _advice(verdict: Verdict, gain: Gain | None, rows: Sequence[CaseRow]) -> Iterator[str]:
    """Say what the verdict does not show, and what would show it."""
    if verdict == "unfinished":
        yield "These figures may still change: resume the run to get a verdict."
    elif verdict == "untested" and gain and gain.verdict == "unclear":
        yield "The gain is unclear, and may be chance. Test the prompt on new cases."
    elif verdict == "untested":
        yield "The search saw these cases, so the gain may be overstated. Test it on new cases."
    elif gain and verdict == "unclear":
        pairs = [(r.baseline, r.best) for r in rows if not (r.baseline is None or r.best is None)]
        if all(before == after for before, after in pairs):
            yield "Every case scored the same on both sides. Other cases might tell them apart."
        elif needed := _cases_to_settle(pairs):
            yield f"That does not mean equal. About {needed:,} cases would show a gap this large."
        else:
            yield "That does not mean equal. More cases would narrow the interval."
        if gain.cases < _FEW_CASES:
            yield "With so few cases, only a very large gain can be proved."


def _cases_to_settle(pairs: list[tuple[float, float]]) -> int | None:
    """Return about how many cases like these would give a clear verdict 4 times in 5."""

    def is_clear(times: int) -> bool:
        gain = gain_of(pairs * times)
        # The interval reaches 1.96 standard errors, and 4 results in 5 lie within 0.84 more.
        return gain is not None and abs(gain.difference) > 2.8 * (gain.high - gain.low) / (2 * 1.96)

    multiples = range(2, _MOST_CASES_TO_SUGGEST // len(pairs) + 1)
    enough = multiples[bisect_left(multiples, True, key=is_clear) :]
    return int(float(f"{enough[0] * len(pairs):.2g}")) if enough else None

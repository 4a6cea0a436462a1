"""Words the verdict that leads a result, with its interval and what to make of it."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct, structs

from .._core.values import RunStatus
from .._record.findings import Findings
from .._record.gain import Gain, is_usually_clear
from .._record.max_loss import most_lost
from .._record.notes import rejections_in
from .._record.receipt import CaseRow, TokensPerCase
from .._record.record import Candidate, JobRecord
from .._record.verdict import Reason, cases_lost_to_an_outage, judge
from .._runtime.terminal import counted, score_text
from .totals import Totals

BASES = {"test": "test case", "validation": "validation case", "training": "training case"}
_FEW_CASES = 30
_MOST_CASES_TO_SUGGEST = 10_000
Verdict = Literal[
    "better", "worse", "unclear", "untested", "unfinished", "no_gain", "no_result", "scored"
]


class Result(Struct, frozen=True, kw_only=True):
    """The scores that lead: those of the test, if the best prompt has one."""

    verdict: Verdict = "no_result"
    headline: tuple[str, ...] = ("No result: no score is recorded.",)
    """The verdict with the two scores, then the interval, and then what to make of it."""
    basis: str = "validation"
    """`test`, `comparison`, `eval`, or the search's `score_basis`."""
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
        return f"{100 * score:.{self._decimals(score)}f}%"

    def _decimals(self, *scores: float) -> int:
        """Give both scores one if that keeps either from 0% or 100%, or tells the two apart."""
        both = [each for each in (self.baseline_score, self.best_score) if each is not None]
        gaps = [min(each, 1 - each) for each in (*scores, *both)]
        return int(
            any(0 < gap < 0.01 for gap in (*gaps, max(both, default=0) - min(both, default=0)))
        )

    @property
    def gained(self) -> str:
        """The gain. If it is the scores' difference, it is that of their printed forms."""
        assert self.gain is not None
        before, after, difference = (
            self.baseline_score or 0,
            self.best_score or 0,
            self.gain.difference,
        )
        if not (self.is_a_share and math.isclose(after - before, difference, abs_tol=1e-9)):
            return self.difference(difference)
        first, second = (float(self.score(each)[:-1]) for each in (before, after))
        return f"{second - first:+z.{self._decimals()}f}"

    def difference(self, value: float) -> str:
        """Format a difference of scores. One of shares is in percentage points."""
        if self.is_a_share:
            return f"{100 * value:+z.{int(0 < abs(value) < 0.01)}f}"
        return text if (text := score_text(value)).startswith("-") else f"+{text}"


def result_of(found: Findings, record: JobRecord | None, totals: Totals) -> Result:
    """Word the verdict on a test, a comparison, an eval, or a search that has no test."""
    is_a_comparison = totals.is_a_comparison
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
    if totals.is_an_eval:
        return _of_an_eval(result, found, record)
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
        cases = _in_training_batches(record.best if record else None)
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
        return _with_no_gain(result, found, record, totals, f"The seed {validated or scored}.")
    verdict: Verdict = gain.verdict if is_paired and gain else "untested"
    verdict = "unfinished" if is_unfinished else verdict
    new, old = (
        ("the candidate", "the baseline") if is_a_comparison else ("the new prompt", "the seed")
    )
    other = f"{old} has no score" if before is None else f"{old} {result.score(before)}"
    if result.basis == "training_batch" and before is not None:
        other += f" {preposition} {_in_training_batches(record.seed if record else None)}"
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


def _in_training_batches(candidate: Candidate | None) -> str:
    runs = sum(len(each.scores) for each in candidate.compared.evaluations) if candidate else 0
    return f"{counted(runs, 'case') if runs else 'the cases'} in its training batches"


def _with_no_gain(
    result: Result, found: Findings, record: JobRecord | None, totals: Totals, of_the_seed: str
) -> Result:
    """Say why the seed is still the best. A search that compared nothing has shown nothing."""
    has_compared = len(found.candidates) > 1
    if (
        not has_compared
        and totals.run_status is not RunStatus.COMPLETED
        and not _all_rejected(found, record)
    ):
        line = f"Unfinished: the search stopped before it had validated a new prompt. {of_the_seed}"
        return structs.replace(result, verdict="unfinished", headline=(line,))
    reason = "no prompt beat the seed"
    if found.proposals == 0 and not has_compared:
        reason = "no proposal was tried"
    if record and _all_rejected(found, record):
        reason = f"every proposal was rejected ({rejections_in(record)})"
    return structs.replace(
        result, verdict="no_gain", headline=(f"No gain: {reason}. {of_the_seed}",)
    )


def _all_rejected(found: Findings, record: JobRecord | None) -> bool:
    return found.proposals == 0 and record is not None and bool(record.rejected_proposals)


def _of_an_eval(result: Result, found: Findings, record: JobRecord | None) -> Result:
    result = structs.replace(result, basis="eval", verdict="unfinished")
    if found.best_score is None or found.score_interval is None:
        return structs.replace(
            result, headline=("Unfinished: the agent has yet to finish a case.",)
        )
    size, score = sum(row.best is not None for row in found.cases), result.score(found.best_score)
    scored = f"passed {score} of" if result.is_pass_or_fail else f"scored {score} on"
    low, high = found.score_interval
    interval = f"95% interval: {math.floor(100 * low + 1e-6)}% to {math.ceil(100 * high - 1e-6)}%"
    if record is None or record.has_run_every_case:
        line = f"The agent {scored} {counted(size, 'case')} ({interval})."
        return structs.replace(result, verdict="scored", headline=(line,))
    so_far = f"the cases finished so far ({size:,} of {len(found.cases):,})"
    line = f"Unfinished: the agent {scored} {so_far}."
    return structs.replace(result, headline=(line, "Resume the run to get its score."))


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
        most = (
            f"{math.ceil(1000 * loss) / 10:.1f} points" if result.is_a_share else score_text(loss)
        )
        risk = f"and loses at most {most}" if loss > 0 else "and loses nothing"
    lead = f"Shorter: the new prompt saves {saving}, {risk}."
    kept = result.headline
    if result.verdict == "unclear":  # That word, and the advice after it, are about proving a gain.
        kept = kept[0].replace("Unclear: the", "The", 1), kept[1]
    return structs.replace(result, headline=(lead, *kept))


def _interval(result: Result, gain: Gain, size: int, seed_errors: int, is_unseen: bool) -> str:
    difference, low, high = result.gained, result.difference(gain.low), result.difference(gain.high)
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
    multiples = range(2, _MOST_CASES_TO_SUGGEST // len(pairs) + 1)
    enough = multiples[bisect_left(multiples, True, key=lambda n: is_usually_clear(pairs * n)) :]
    return int(float(f"{enough[0] * len(pairs):.2g}")) if enough else None

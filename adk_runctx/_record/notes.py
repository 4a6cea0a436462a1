"""The notes of a result: what a reader must know before trusting its scores.

To add one, yield a `Note` below. The receipt, the text, the page and the JSON all show it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .._core.candidates import Purpose, join_names
from .gain import Gain
from .not_worse import RECHECKS
from .record import JobRecord, score_of_an_error
from .spend import LOST_STAGE, SpendRow

_REJECTIONS = {
    "cut_off": "cut off at the output limit",
    "think_block": "with a think block",
    "missing_placeholder": "without a placeholder of the seed",
    "new_placeholder": "with a new placeholder",
    "too_long": "too long",
    "missing_passage": "that dropped a passage which must be kept",
    "copied_case": "that copied from a case",
}
_RULES = {
    "too_long": "the length limit",
    "missing_passage": "the passages to keep",
    "copied_case": "the check for copies",
}
_REMEDIES = {
    "too_long": "raise max_chars (--max-prompt-chars)",
    "missing_passage": "keep fewer or shorter passages (--keep)",
    "copied_case": "put any text that may be copied in --guidance",
}


class Note(NamedTuple):
    text: str
    code: str = ""
    """Names a note that other code must recognize, which it never does by the text."""


def notes_on(record: JobRecord, gain: Gain | None, spend: tuple[SpendRow, ...]) -> Iterator[Note]:
    if record.is_an_eval:
        yield from _on_an_eval(record)
    elif record.is_a_comparison:
        yield from _on_a_comparison(record)
        yield from _on_errors(record, "the baseline", "the candidate")
    elif test := record.current_test:  # The test's result stands, whatever flaws validation had.
        yield from _on_the_test_cases(record, test)
        for text, code in (
            *_on_a_comparison(test),
            *_on_errors(test, "the seed", "the best prompt"),
        ):
            yield Note(f"in the test, {text}", code)
        yield from _on_the_optimizer(record)
        yield from _on_the_targets(record)
    else:
        yield from _on_the_validation_cases(record)
        yield from _on_the_optimizer(record)
        yield from _on_the_targets(record)
        yield from _on_errors(record, "the seed", "the best prompt")
        yield from _on_the_gain(record, gain)
    if left_out := (record.current_test or record).unchecked_cases:
        yield Note(f"{left_out:,} of the cases given have nothing to check, and were left out")
    yield from _on_the_spend(record, spend)
    yield from _on_the_latest_run(record)
    yield from _on_the_rewrite_rules(record)


def _on_the_test_cases(record: JobRecord, test: JobRecord) -> Iterator[Note]:
    used, available = len(test.validation_ids), len(record.test_ids)
    if used < available:
        yield Note(
            f"the test uses {used:,} of its {available:,} cases, to stay within the job's limit",
        )
    if record.test_cases_left_out:
        yield Note(
            f"{record.test_cases_left_out:,} test cases are also training or validation cases, or "
            "near-copies of them, so the test leaves them out",
        )
    if test.winners_tested > 1:
        yield Note(
            f"this job has tested {test.winners_tested} winners on these cases, so the interval is "
            "wider",
        )
    if record.score_basis == "training":
        yield Note("the search validated on its training cases")


def _on_duplicates(record: JobRecord) -> Iterator[Note]:
    if record.duplicates:
        yield Note(
            f"{len(record.duplicates):,} of the cases are copies or near-copies of another, so the "
            "gain counts each once",
        )


def _on_an_eval(record: JobRecord) -> Iterator[Note]:
    scores, cases = record.best.compared, len(record.validation_ids)
    if seen := len(record.seen_cases):
        yield Note(
            f"the search behind this prompt has seen {seen:,} of these {cases:,} cases, so the "
            "score is too high"
        )
    if copies := len(record.duplicates):
        yield Note(f"{copies:,} of the cases repeat another, so the interval counts each once")
    for count, what in (
        (len(scores.errors), "errored, and count as failed"),
        (len(scores.tool_errors), "had a tool that answered with an error"),
        (scores.lacking_a_verdict, "had a metric that gave no verdict"),
    ):
        if count:
            yield Note(f"{count:,} of the cases {what}")


def _on_a_comparison(record: JobRecord) -> Iterator[Note]:
    baseline, cases = record.seed.compared, len(record.validation_ids)
    searches = join_names([repr(name) for name in record.seen_by_search])
    whose = "the search behind the seed" if record.is_a_test else "the candidate's search"
    whose = f"{whose} ({searches})" if searches else "the search, counting near-copies,"
    if (seen := len(record.seen_cases)) == cases:
        yield Note(
            f"{whose} has seen all {cases:,} cases and adapted to them, so they "
            "cannot show a gain: compare on cases that it never saw",
        )
    elif seen:
        yield Note(
            f"{whose} has seen {seen:,} of these {cases:,} cases, so they count only "
            "towards a loss",
        )
    elif searches:
        yield Note(
            f"the baseline's search ({searches}) has seen {max(record.seen_by_search.values()):,} "
            f"of these {cases:,} cases, so they flatter the baseline",
        )
    yield from _on_duplicates(record)
    if 0 < (finished := len(baseline.cases)) < cases:
        yield Note(
            code="unfinished_cases",
            text=f"the scores rest on the {finished:,} of {cases:,} cases that both sides finished",
        )
    if record.looks > 1:
        yield Note(
            f"raising the repeats has given {record.looks} verdicts, so the interval is wider",
        )
    if record.recheck:
        yield Note(
            f"for the gate, the {len(record.recheck.changes):,} cases that differed ran {RECHECKS} "
            "more times on both sides. The scores leave those runs out",
        )
    if record.repeats and (repeats := len(baseline.evaluations)) > record.repeats:
        yield Note(f"the scores rest on all {repeats} repeats that have been run")


def _on_the_validation_cases(record: JobRecord) -> Iterator[Note]:
    shared, cases = len(record.trained_on), len(record.validation_ids)
    if record.score_basis == "training":
        yield Note(
            "there is no separate validation set, so the scores come from the training cases and "
            "may flatter the best prompt",
        )
    elif record.score_basis == "validation" and shared:
        yield Note(
            f"{shared:,} of the {cases:,} validation cases are training cases too, so the gain "
            "leaves them out",
        )
    elif 0 < shared == cases:
        yield Note(
            "there is no separate validation set, so it validates on training cases",
        )


def _on_the_optimizer(record: JobRecord) -> Iterator[Note]:
    if record.chosen is not None and record.best.compared.score is None:
        yield Note(
            "the optimizer chose a prompt that it had not run on every validation case",
        )
    validated_another = any(each.validated.cases for each in record.candidates)
    if validated_another and not (record.compares_on_validation or record.best.validated.cases):
        yield Note(
            "the optimizer validated another prompt than the one that did best over all of its "
            "training batches, which therefore has no validation score",
        )
    minibatches = [e.scores.values() for e in record.evaluations if e.purpose is Purpose.TRAINING]
    skipped = [scores for scores in minibatches if min(scores, default=0) >= 1]
    ran_gepa = record.is_built_in and record.compares_on_validation
    if ran_gepa and any(max(scores) > 1 for scores in skipped):
        yield Note(
            f"GEPA takes a score of 1 or more for perfect, and so skipped {len(skipped)} of its "
            f"{len(minibatches)} rounds: scale the scores to lie from 0 to 1",
        )


def _on_the_targets(record: JobRecord) -> Iterator[Note]:
    spec, seed, best = record.target_spec, record.seed_prompts, record.best_prompts
    if spec.is_root_only:
        unchanged = (name for name, text in seed.agents.items() if best.agents.get(name) == text)
        if spec.is_the_default and (others := [name for name in unchanged if name.isidentifier()]):
            yield Note(
                "the root alone was rewritten, and these agents were left as they are: "
                f"{join_names(others)}. To rewrite any of them, name it as a target",
            )
    elif missed := record.unreached_targets:
        yield Note(
            f"no case reached these targets, so no score depends on them: {join_names(missed)}. "
            "Add cases that do, or choose other targets",
        )


def _on_errors(record: JobRecord, seed_name: str, best_name: str) -> Iterator[Note]:
    seed = record.seed.compared
    best = record.best.validated if record.best.validated.cases else record.best.compared
    scores = [*seed.cases.values(), *best.cases.values()]
    if seed.errors or best.errors:
        worth = "the lowest score so far" if score_of_an_error(scores) else "0"
        counts = f"{seed_name} has {len(seed.errors)}, and {best_name} {len(best.errors)}"
        total = len(seed.errors | best.errors)
        yield Note(f"{total:,} of the cases errored, and count as {worth} ({counts})")
    if "agent_raised" in (*seed.errors.values(), *best.errors.values()):
        yield Note(
            "a resume keeps the agent's errors: once they are fixed, use a new folder",
        )
    if seed.tool_errors or best.tool_errors:
        yield Note(
            f"a tool answered with an error in {len(seed.tool_errors):,} of {seed_name}'s cases "
            f"and {len(best.tool_errors):,} of {best_name}'s",
        )
    if seed.lacking_a_verdict or best.lacking_a_verdict:
        yield Note(
            f"a metric gave no verdict on {seed.lacking_a_verdict} of {seed_name}'s cases and "
            f"{best.lacking_a_verdict} of {best_name}'s",
        )


def _on_the_gain(record: JobRecord, gain: Gain | None) -> Iterator[Note]:
    seed, best = record.seed, record.best
    if gain is not None:
        yield from _on_duplicates(record)
    if best is not seed and record.test_ids:
        yield Note("the best prompt is untested so far: resume the job to test it")
    elif best is not seed and (gain is None or gain.verdict == "unclear"):
        yield Note(
            code="untested",
            text="the best prompt is untested, and the rise may be chance: compare the two on "
            "cases that the search never saw",
        )
    elif best is not seed:
        yield Note(
            code="untested",
            text="the best prompt is untested: a search adapts to its validation cases, so "
            "compare the two on cases that it never saw",
        )
    has_same_cases = seed.compared.cases.keys() == best.compared.cases.keys()
    if not (record.compares_on_validation or has_same_cases):
        yield Note(
            "the seed and the best prompt were scored on different training batches",
        )


def _on_the_spend(record: JobRecord, spend: tuple[SpendRow, ...]) -> Iterator[Note]:
    has_run_cases = any(each.purpose is not Purpose.CHECKPOINT for each in record.evaluations)
    if has_run_cases and not any(row.stage == "agent" for row in spend):
        yield Note(
            "no call of the agent was counted: if the sampler runs one, the true spend is higher",
        )
    if any(row.stage == LOST_STAGE for row in spend):
        yield Note(
            "the journal lost its last lines, as in a power cut. What the folder showed of those "
            f"calls is counted under the stage {LOST_STAGE!r}, but the true spend may be higher",
        )
    if record.killed_runs:
        yield Note(
            f"{record.killed_runs} of the earlier runs had no ending, so their retries and saved "
            "judge calls are missing from the counts",
        )


def _on_the_rewrite_rules(record: JobRecord) -> Iterator[Note]:
    """If the rules rejected most proposals, name the rule that rejected the most."""
    counts = {reason: record.rejected_proposals.get(reason, 0) for reason in _REMEDIES}
    accepted = sum(each.purpose is Purpose.TRIAL for each in record.evaluations)
    proposals = accepted + sum(record.rejected_proposals.values())
    if 2 * sum(counts.values()) > proposals:
        reason = max(counts, key=counts.__getitem__)
        rule, remedy = _RULES[reason], _REMEDIES[reason]
        yield Note(
            f"{rule} rejected {counts[reason]:,} of {proposals:,} proposals: in a new folder, "
            f"{remedy}, or use a stronger model for the optimizer",
        )


def rejections_in(record: JobRecord) -> str:
    rejected = record.rejected_proposals
    return ", ".join(f"{n} {_REJECTIONS.get(why, why)}" for why, n in rejected.items())


def _on_the_latest_run(record: JobRecord) -> Iterator[Note]:
    if record.changed_code:
        yield Note(
            f"the code changed between runs ({join_names(record.changed_code)}), so the scores "
            "come from more than one version of it",
        )
    for name in record.edited_files:
        yield Note(f"{name} keeps your edit, and the job's own is {name}.new")
    if restored := [repr(each) for each in record.restored_prohibitions]:
        yield Note(
            f"proposals dropped these prohibitions, which were put back: {join_names(restored)}",
        )
    if ids := [repr(each) for each in record.cancelled_cases]:
        yield Note(
            f"the cancel cut off these cases, which a resume runs again: {join_names(ids)}. "
            "To get past a case that hangs, set a case_timeout",
        )
    if record.rejected_proposals:
        yield Note(f"rejected proposals, never evaluated: {rejections_in(record)}")
    if record.skipped_rounds:
        yield Note(
            f"rounds lost, as the provider kept rejecting their request: {record.skipped_rounds}",
        )

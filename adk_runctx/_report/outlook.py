"""Words what the best prompt costs to run, and whether more budget would help."""

from collections.abc import Iterator

from .._core.candidates import Purpose
from .._core.values import RunStatus
from .._record.findings import Findings
from .._record.receipt import Cost
from .._record.record import JobRecord
from .._runtime.terminal import counted
from .headline import BASES, Result
from .totals import Totals


def outlook_of(
    found: Findings, lead: Findings, record: JobRecord, totals: Totals
) -> Iterator[tuple[str, str]]:
    if record.is_an_eval and (tokens := found.agent_tokens_per_case.best):
        yield "Cost per case", f"{tokens:,.0f} tokens"
    if record.best is not record.seed:
        old, new = record.seed_prompts.length, record.best_prompts.length
        if old != new:
            yield "Prompt length", f"{old:,} -> {new:,} characters"
        before, after = lead.agent_tokens_per_case.baseline, lead.agent_tokens_per_case.best
        if before and after:
            yield (
                "Cost per case",
                f"{before:,.0f} -> {after:,.0f} tokens ({after / before - 1:+z,.0%})",
            )
    if record.is_a_comparison:
        return
    scores = record.best.validated.cases.values()
    is_perfect = found.validation_score == 1 and all(score == 1 for score in scores)
    if record.examples_won is not None:
        quoted = counted(len(record.examples), "training case")
        outcome = (
            "quoted in the prompt" if record.examples_won else "left out, as they gave no gain"
        )
        yield "Examples", f"{quoted}, {outcome}"
    if search := "; ".join(_on_the_search(found, record)):
        yield "Search", search
    is_perfect &= record.fits(record.best_prompts)
    if is_perfect or 0 < len(record.unreached_targets) == len(record.target_spec.targets):
        return  # More budget cannot help.
    if found.proposals == 0 and record.rejected_proposals:
        yield "To get a proposal", "see the notes on why they were rejected"
    elif record.ended_by in ("rounds", "max_metric_calls", "num_iterations"):
        setting = f"{record.ended_by} in the optimizer's config (if it has none, --rounds)"
        setting = "rounds (--rounds)" if record.ended_by == "rounds" else setting
        yield "To search more", f"raise {setting}, and resume"
    elif record.next_candidate and totals.run_status is not RunStatus.COMPLETED:
        need = "and its test need" if record.test_ids else "needs"
        more = f"the next candidate {need} about {cost_text(record.next_candidate)} more"
        yield (
            "To search more",
            f"{more}: resume with room in --max-total-tokens and --max-total-calls",
        )


def _on_the_search(found: Findings, record: JobRecord) -> Iterator[str]:
    if found.proposals:
        trials = [e.prompts for e in record.evaluations if e.purpose is Purpose.TRIAL and e.prompts]
        best = record.best_prompts.candidate
        up_to_the_best = next((n for n, each in enumerate(trials, 1) if each.candidate == best), 0)
        since = len(trials) - up_to_the_best
        outcome = f"{since} since the last gain" if since else "the last was the best"
        outcome = outcome if up_to_the_best and record.best is not record.seed else "none won"
        yield f"{counted(found.proposals, 'proposal')}, {outcome}"
    if record.was_cut_short:
        yield "the stop cut a proposal short"
    score = Result(
        is_pass_or_fail=record.is_pass_or_fail, has_partial_credit=record.has_partial_credit
    ).score
    cases = counted(len(found.cases), BASES.get(found.score_basis, "validation case"))
    if record.current_test and record.compares_on_validation:
        yield f"{score(found.baseline_score)} -> {score(found.best_score)} on {cases}"
    elif record.current_test and found.validation_score is not None:
        yield f"the best prompt has {score(found.validation_score)} on {cases}"


def cost_text(cost: Cost) -> str:
    return f"{counted(cost.calls, 'call')} and {counted(cost.tokens, 'token')}"

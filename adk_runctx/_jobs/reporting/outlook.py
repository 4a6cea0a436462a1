"""Facts on whether more budget would help, and on what the best prompt costs to run."""

from collections.abc import Iterator

from ..._core.candidates import Prompts, Purpose
from ..findings import Findings
from ..receipt import Cost
from ..record import Record


def outlook(found: Findings, record: Record) -> Iterator[str]:
    scores = record.best.validated.cases.values()
    is_perfect = found.validation_score == 1 and all(score == 1 for score in scores)
    if not (is_perfect or record.is_a_comparison):
        yield from _on_the_proposals(found, record)
        if record.next_candidate is not None:
            yield f"The next candidate needs about {cost_text(record.next_candidate)} more."
    if record.best is record.seed:
        return
    before, after = found.agent_tokens_per_case.baseline, found.agent_tokens_per_case.best
    if before and after:
        change = f"{before:,.0f} to {after:,.0f} ({after / before - 1:+z,.0%})"
        yield f"The agent's tokens for each case went from {change}."
    old, new = _length_of(record.seed_prompts), _length_of(record.best_prompts)
    if old != new:
        yield f"The instructions went from {old:,} to {new:,} characters."


def _on_the_proposals(found: Findings, record: Record) -> Iterator[str]:
    tried = f"{found.proposals:,} proposals were" if found.proposals else ""
    tried = "1 proposal was" if found.proposals == 1 else tried
    if record.was_cut_short:
        yield "The stop cut a proposal short, before it had its score."
    if found.proposals == 0:
        yield "No proposal has been tried."
    elif tried and record.best is record.seed:
        beat = "has beaten" if record.was_cut_short else "beat"
        yield f"{tried} tried, and none {beat} the seed."
    elif tried:
        trials = [e.prompts for e in record.evaluations if e.purpose is Purpose.TRIAL and e.prompts]
        best = record.best_prompts.candidate
        up_to_it = next((n for n, each in enumerate(trials, 1) if each.candidate == best), 0)
        yield f"{tried} tried, {len(trials) - up_to_it:,} since the last gain."


def cost_text(cost: Cost) -> str:
    return f"{cost.calls:,} calls and {cost.tokens:,} tokens"


def _length_of(prompts: Prompts) -> int:
    return sum(map(len, [prompts.prompt, *prompts.skills.values(), *prompts.agents.values()]))

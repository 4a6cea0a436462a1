"""What a run found: the best candidate, and how it differs from the seed."""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from typing import Any

from google.adk.agents import LlmAgent

from .._adk.seams import skills_of
from .formats import Receipt
from .progress import score_text
from .terminal import inert


@dataclass(frozen=True)
class Outcome:
    seed: LlmAgent
    best: LlmAgent
    baseline_score: float | None = None
    best_score: float | None = None
    validation_score: float | None = None
    details: dict[str, Any] | None = None


def outcome_of(seed: LlmAgent, result: Any, batch_scores: list[float] | None) -> Outcome:
    """`batch_scores` are for Simple, which compares its candidates on training batches."""
    if result is None:
        return Outcome(seed, seed)
    candidates, details = result.optimized_agents, getattr(result, "gepa_result", None)
    best = candidates[details["best_idx"] if details else 0]
    baseline, top = candidates[0].overall_score, best.overall_score
    if batch_scores is not None:
        baseline, top = next(iter(batch_scores), None), max(batch_scores, default=None)
    return Outcome(seed, best.optimized_agent, baseline, top, best.overall_score, details)


def render(outcome: Outcome, receipt: Receipt) -> str:
    scores = f"Score: {score_text(receipt.baseline_score)} -> {score_text(receipt.best_score)}"
    if receipt.score_basis == "training_batch":
        scores += f" on training batches; {score_text(receipt.validation_score)} on validation"
    before, after = _texts(outcome.seed), _texts(outcome.best)
    diff = [
        line
        for name, text in after.items()
        for line in difflib.unified_diff(
            before[name].split("\n"), text.split("\n"), f"seed {name}", f"best {name}", lineterm=""
        )
    ]
    unchanged = "no improvement" + (" (nothing was scored)" if receipt.best_score is None else "")
    return f"{scores}\n\n" + (inert("\n".join(diff)) or unchanged)


def _texts(agent: LlmAgent) -> dict[str, str]:
    skills = {f"skill {name}": text for name, text in skills_of(agent).items()}
    return {"prompt": str(agent.instruction)} | skills

"""`scores.json`: the seed and the best candidate so far, with each one's score for each case."""

from pathlib import Path

from msgspec import Struct

from ..reading import read_json
from ..receipt import CaseCounts, CaseRow, ScoreBasis
from . import formats


class Texts(Struct, frozen=True):
    """All that an optimizer rewrites."""

    prompt: str
    skills: dict[str, str] = {}


class Scored(Struct, frozen=True, kw_only=True):
    """One candidate on one batch."""

    texts: Texts
    score: float
    cases: dict[str, float] = {}
    errors: dict[str, str] = {}
    lacking_a_verdict: int = 0


class Milestone(Struct, frozen=True):
    """A candidate's score, and what the job had spent by then."""

    score: float
    calls: int
    tokens: int


class Standing(Struct, kw_only=True):
    format_version: int = formats.FORMAT_VERSION
    score_basis: ScoreBasis
    validation_ids: list[str]
    seed: Scored | None = None
    best: Scored | None = None
    final_validation: Scored | None = None
    """Simple compares its candidates on training batches, and validates only its winner."""
    milestones: list[Milestone] = []

    @property
    def best_on_validation(self) -> Scored | None:
        if self.score_basis != "training_batch":
            return self.best
        final, best = self.final_validation, self.best
        return final if final and best and final.texts == best.texts else None

    def case_rows(self) -> tuple[CaseRow, ...]:
        seed = (self.seed if self.score_basis != "training_batch" else None) or _NOT_SCORED
        best = self.best_on_validation or _NOT_SCORED
        errors = seed.errors | best.errors
        return tuple(
            CaseRow(case_id, seed.cases.get(case_id), best.cases.get(case_id), errors.get(case_id))
            for case_id in self.validation_ids
        )

    def errored_cases(self) -> CaseCounts:
        return CaseCounts(*(len(each.errors) for each in self._seed_and_best()))

    def cases_lacking_a_verdict(self) -> CaseCounts:
        return CaseCounts(*(each.lacking_a_verdict for each in self._seed_and_best()))

    def notes(self) -> list[str]:
        """Return what a reader must know before trusting these scores."""
        seed, best = self._seed_and_best()
        notes = []
        if self.score_basis == "training":
            notes.append(
                "there is no separate validation set, so the scores come from the training "
                "cases and may flatter the best prompt"
            )
        if seed.errors or best.errors:
            counts = f"the seed has {len(seed.errors)}, and the best prompt {len(best.errors)}"
            notes.append(f"cases that errored count as 0 ({counts})")
        if "agent_raised" in (*seed.errors.values(), *best.errors.values()):
            notes.append("a resume keeps the agent's errors: once they are fixed, use a new folder")
        if 0 < best.score - seed.score <= _most_lost_to_errors(seed, best) + 1e-9:
            notes.append("the seed's errors could explain the whole gain")
        if seed.lacking_a_verdict or best.lacking_a_verdict:
            notes.append(
                f"a metric gave no verdict on {seed.lacking_a_verdict} of the seed's cases and "
                f"{best.lacking_a_verdict} of the best prompt's"
            )
        return notes

    def _seed_and_best(self) -> tuple[Scored, Scored]:
        return self.seed or _NOT_SCORED, self.best_on_validation or self.best or _NOT_SCORED


_NOT_SCORED = Scored(texts=Texts(""), score=0)


def score_of(candidate: Scored | None) -> float | None:
    return None if candidate is None else candidate.score


def _most_lost_to_errors(seed: Scored, best: Scored) -> float:
    """How much higher the seed would score if each of its errored cases had the top score."""
    top = max([*seed.cases.values(), *best.cases.values()], default=0)
    return top * len(seed.errors) / max(len(seed.cases), 1)


def read_standing(folder: Path) -> Standing | None:
    path = folder / formats.STANDING
    return formats.convert(read_json(path), Standing, str(path)) if path.exists() else None

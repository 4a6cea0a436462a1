"""The record of a job's evaluations. Every score that the job reports follows from it.

Theory of operation. Each batch that is scored whole becomes an `Evaluation`. A `Record` is the list
of those over all of a job's runs, and is never changed: adding one makes a new record. A resumed
run replays its search, so what it adds may be there already, and then keeps its place. The
candidates, the seed's score and the best candidate are queries over the list. There is no I/O here.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from msgspec import Struct, structs

from .._core.candidates import ExampleSet, Prompts, Purpose, batch_key, case_key
from .receipt import Cost, ScoreBasis

_ON_VALIDATION = (Purpose.VALIDATION, Purpose.CHECKPOINT)
_ON_TRAINING = (Purpose.TRAINING, Purpose.TRIAL)


class Evaluation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One candidate's results on one batch. `scores` and `errors` are by the case's id."""

    prompts: Prompts | None = None
    """`None` only for what an older folder kept of the candidates between the seed and the best."""
    purpose: Purpose
    repeat: int = 1
    """How often the search had evaluated these very texts for this purpose, counting this time."""
    scores: dict[str, float] = {}
    errors: dict[str, str] = {}
    lacking_a_verdict: list[str] = []
    failures: dict[str, str] = {}
    """Why a case failed or errored, in words that quote no answer."""
    example_set: ExampleSet = "validation"
    occurrences: dict[str, int] = {}
    """With `example_set`, what finds a case in the saved work. One that is left out is 1."""
    agent_tokens: float | None = None
    """The mean of the cases that did not error."""
    agents: list[str] = []
    """Those that took part in any case, as far as the sampler shows that."""
    parent: str | None = None
    """The `Prompts.candidate` that this one is a rewrite of."""
    spent: Cost | None = None
    """What the job had spent by the end of the batch."""
    older_mean: float | None = None
    """The score, if this comes from an older folder and has not been replayed since."""

    @property
    def mean(self) -> float:
        return mean(self.scores.values()) if self.scores else self.older_mean or 0

    def is_replayed_by(self, new: Evaluation) -> bool:
        if self.purpose is not new.purpose:
            return False
        if self.purpose in (Purpose.BASELINE, Purpose.CANDIDATE):
            return self.repeat == new.repeat
        if self.prompts is None:  # A replay comes to these in their order.
            return True
        is_same_time = self.repeat == new.repeat or self.older_mean is not None
        return is_same_time and self.prompts == new.prompts


class PooledScores(Struct, frozen=True):
    """Several evaluations of one candidate, taken together. A case's repeats are averaged."""

    score: float | None = None
    """`None` until all the cases that it stands for have been run."""
    cases: dict[str, float] = {}
    errors: dict[str, str] = {}
    lacking_a_verdict: int = 0
    agent_tokens: float | None = None
    evaluations: list[Evaluation] = []

    def why_it_failed(self, case_id: str) -> str | None:
        reasons = [each.failures[case_id] for each in self.evaluations if case_id in each.failures]
        return "; ".join(dict.fromkeys(reasons)) or self.errors.get(case_id)


class Candidate(Struct, frozen=True):
    prompts: Prompts | None
    """As they were first written."""
    compared: PooledScores = PooledScores()
    """Its results on the cases by which the search compares its candidates."""
    validated: PooledScores = PooledScores()
    parent: str | None = None
    spent: Cost | None = None
    """What the job had spent when it was first compared."""


class TargetSpec(Struct, frozen=True):
    """Which agents the job rewrites. An older folder does not say, and means its root."""

    targets: list[str] = []
    root: str | None = None
    """The root's name, if it is an `LlmAgent`."""
    is_the_default: bool = False

    @property
    def is_root_only(self) -> bool:
        return self.targets in ([], [self.root])


Aim = TargetSpec  # the name in older pickles


class Title(Struct, frozen=True):
    """What tells one job's report from another's."""

    agent: str | None = None
    optimizer: str | None = None
    started_at: float | None = None
    """When the latest run began, in seconds since the epoch."""


class Record(Struct, frozen=True, kw_only=True, dict=True):
    seed_prompts: Prompts
    score_basis: ScoreBasis
    validation_ids: list[str]
    aim: TargetSpec = TargetSpec()
    is_built_in: bool = True
    """False for an optimizer of the user's own, which tells of no proposal and is not replayed."""
    evaluations: tuple[Evaluation, ...] = ()
    chosen: Prompts | None = None
    """The winner that an optimizer of the user's own has named, or a comparison's candidate."""
    is_a_comparison: bool = False
    title: Title = Title()
    was_cut_short: bool = False
    """Whether the latest run stopped while a proposal was on its way to a score."""
    next_candidate: Cost | None = None
    case_digests: list[str] = []
    """Of what a search's cases hold, so that a comparison can tell whether its own are new."""
    trained_on: list[str] = []
    """The validation cases that are among the training cases too."""

    def plus(self, new: Evaluation) -> Record:
        """Return this very record if it has the evaluation already."""
        evaluations = self.evaluations
        for place, old in enumerate(evaluations if self.is_built_in else ()):
            if old.is_replayed_by(new):
                if (new := structs.replace(new, spent=old.spent)) == old:
                    return self
                replaced = (*evaluations[:place], new, *evaluations[place + 1 :])
                return structs.replace(self, evaluations=replaced)
        return structs.replace(self, evaluations=(*evaluations, new))

    @property
    def compares_on_validation(self) -> bool:
        return self.score_basis != "training_batch"

    @property
    def seed(self) -> Candidate:
        return self._by_digest[self.seed_prompts.candidate]

    @property
    def candidates(self) -> list[Candidate]:
        """The seed, and then each other one that has a score. Its place here is its number."""
        seed, *others = self._by_digest.values()
        return [seed, *(each for each in others if each.compared.score is not None)]

    @cached_property
    def best(self) -> Candidate:
        """The first with the highest score, or the one `chosen`, unless the seed beats that."""
        if self.is_a_comparison:
            return self._by_digest[Purpose.CANDIDATE]
        if self.chosen is not None:
            chosen = self._by_digest.get(self.chosen.candidate, Candidate(self.chosen))
            if chosen.compared.score is None or not _beats(self.seed, chosen):
                return chosen
        best = self.seed
        for each in self.candidates:
            if each.prompts is not None and _beats(each, best):
                best = each
        return best

    @property
    def best_prompts(self) -> Prompts:
        return self.best.prompts or self.seed_prompts

    def best_instructions(self) -> dict[str, str]:
        """Return the best candidate's text for each target, by its name."""
        best = self.best_prompts
        return {
            n: best.prompt if n == self.aim.root else best.agents.get(n, "")
            for n in self.aim.targets
        }

    @property
    def has_a_result(self) -> bool:
        return self.chosen is not None or self.best.compared.score is not None

    @property
    def milestones(self) -> list[tuple[float, Cost]]:
        """Each candidate's score, with what the job had spent by then."""
        pairs = ((each.compared.score, each.spent) for each in self.candidates)
        return [(score, spent) for score, spent in pairs if score is not None and spent is not None]

    def number_of(self, candidate: Candidate) -> int | None:
        return next((n for n, each in enumerate(self.candidates) if each is candidate), None)

    def saved_key(self, evaluation: Evaluation, case_id: str) -> str:
        """Return the key under which one of its cases is in the saved work."""
        prompts = self.chosen if evaluation.purpose is Purpose.CANDIDATE else evaluation.prompts
        changes = (prompts or self.seed_prompts).changes_from(self.seed_prompts)
        key = case_key(batch_key(changes, evaluation.example_set), case_id)
        return f"{key}:{evaluation.occurrences.get(case_id, 1)}"

    def has(self, prompts: Prompts) -> bool:
        return prompts.candidate in self._by_digest

    @cached_property
    def _by_digest(self) -> dict[str, Candidate]:
        """The seed comes first, and the others in the order in which they were first evaluated."""
        if self.is_a_comparison:
            return self._sides()
        groups: defaultdict[str, list[Evaluation]] = defaultdict(list)
        for place, each in enumerate(self.evaluations):
            if not self.compares_on_validation or each.purpose in _ON_VALIDATION:
                groups[each.prompts.candidate if each.prompts else str(place)].append(each)
        seed = self._candidate(self.seed_prompts, groups.pop(self.seed_prompts.candidate, []))
        others = {key: self._candidate(group[0].prompts, group) for key, group in groups.items()}
        return {self.seed_prompts.candidate: seed} | others

    def _sides(self) -> dict[str, Candidate]:
        """They are never pooled. Each evaluation has only the cases that both sides finished."""

        def side(prompts: Prompts | None, purpose: Purpose) -> Candidate:
            group = [each for each in self.evaluations if each.purpose is purpose]
            pooled = _pooled(group, [*{case: None for each in group for case in each.scores}])
            return Candidate(prompts, pooled, pooled, spent=group[0].spent if group else None)

        return {
            self.seed_prompts.candidate: side(self.seed_prompts, Purpose.BASELINE),
            Purpose.CANDIDATE: side(self.chosen, Purpose.CANDIDATE),
        }

    def _candidate(self, prompts: Prompts | None, group: list[Evaluation]) -> Candidate:
        if not group:
            return Candidate(prompts)
        validated = _pooled([e for e in group if e.purpose in _ON_VALIDATION], self.validation_ids)
        batches = [each for each in group if each.purpose in _ON_TRAINING]
        compared = validated if self.compares_on_validation else _pooled(batches, None)
        parent = None if prompts is self.seed_prompts else group[0].parent
        return Candidate(prompts, compared, validated, parent, group[0].spent)


def _pooled(evaluations: list[Evaluation], ids: list[str] | None) -> PooledScores:
    """With no `ids`, the batches are of one size and drawn at random, and each counts the same."""
    if not evaluations:
        return PooledScores()
    repeats: defaultdict[str, list[float]] = defaultdict(list)
    for each in evaluations:
        for case_id, score in each.scores.items():
            repeats[case_id].append(score)
    cases = {case_id: mean(repeats[case_id]) for case_id in ids or repeats if case_id in repeats}
    if ids is None or any(each.older_mean is not None for each in evaluations):
        whole: float | None = mean([each.mean for each in evaluations])
    else:
        whole = mean(cases.values()) if cases and len(cases) == len(ids) else None
    tokens = [(e.agent_tokens, len(e.scores)) for e in evaluations if e.agent_tokens is not None]
    return PooledScores(
        whole,
        cases,
        {case_id: error for each in evaluations for case_id, error in each.errors.items()},
        len({case_id for each in evaluations for case_id in each.lacking_a_verdict}),
        sum(each * n for each, n in tokens) / sum(n for _, n in tokens) if tokens else None,
        evaluations,
    )


def _beats(one: Candidate, other: Candidate) -> bool:
    """The order in which scores are added up can change their sum's last digit."""
    score, to_beat = one.compared.score, other.compared.score
    if score is None or to_beat is None:
        return score is not None
    return score > to_beat and not math.isclose(score, to_beat, rel_tol=1e-12)


def mean(values: Collection[float]) -> float:
    return sum(values) / len(values)


def score_of_an_error(true_scores: Iterable[float]) -> float:
    """A case must never gain by erroring, as it would with 0 among negative scores."""
    return min((0.0, *true_scores))

"""The record of a job's evaluations, from which every reported score is computed.

Each finished batch of cases becomes an `Evaluation`. A `JobRecord` lists the evaluations of all the
job's runs and groups them into candidates. A resumed run replays its search, so an evaluation that
it adds may already be in the record; it then keeps its position. This module does no I/O.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import reduce

from msgspec import Struct, structs

from .._core.candidates import ExampleSet, Prompts, Purpose, batch_key, case_key
from .receipt import Cost, ScoreBasis

_ON_VALIDATION = (Purpose.VALIDATION, Purpose.CHECKPOINT)
_ON_TRAINING = (Purpose.TRAINING, Purpose.TRIAL)
_NONE = Prompts("")
SIDES = (Purpose.BASELINE, Purpose.CANDIDATE)
"""The two sides of a comparison."""


class Evaluation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One candidate's results on one batch. The dictionaries are keyed by case id."""

    prompts: Prompts | None = None
    """Only a legacy evaluation can lack them."""
    purpose: Purpose
    repeat: int = 1
    """How often the search had evaluated these exact texts for this purpose, counting this time."""
    scores: dict[str, float] = {}
    errors: dict[str, str] = {}
    lacking_a_verdict: list[str] = []
    failures: dict[str, str] = {}
    """Why a case failed or errored, in words that quote no answer."""
    example_set: ExampleSet = "validation"
    occurrences: dict[str, int] = {}
    """The number at the end of each case's key in the saved work, where that is not 1."""
    agent_tokens: float | None = None
    """The agent's mean tokens on the cases that did not error."""
    case_tokens: dict[str, int] = {}
    """The agent's tokens on each validation case that did not error, where they are known."""
    tool_errors: list[str] = []
    """The scored cases in which a tool answered with an error."""
    failed_calls: dict[str, tuple[str, ...]] = {}
    """`OUTAGE`, or else the digests of the tool calls that failed. Batches on training lack it."""
    good_tool_calls: dict[str, tuple[str, ...]] = {}
    """The digests of those that succeeded."""
    agents: list[str] = []
    """The agents that took part in any case, as far as the sampler shows that."""
    parent: str | None = None
    """The `Prompts.candidate` digest of the candidate that this one is a rewrite of."""
    spent: Cost | None = None
    """What the job had spent by the end of the batch."""
    older_mean: float | None = None
    """The mean score of a legacy evaluation."""

    @property
    def is_legacy(self) -> bool:
        """Whether it was made from an older folder's bare score. A resume replaces it."""
        return self.older_mean is not None

    @property
    def mean(self) -> float:
        return mean(self.scores.values()) if self.scores else self.older_mean or 0

    @property
    def replay_key(self) -> Hashable:
        """Equal for an evaluation and its replay in a later run."""
        texts = None if self.purpose in SIDES or self.prompts is None else self.prompts.exact_digest
        return self.purpose, texts, self.repeat


class PooledScores(Struct, frozen=True):
    """Several evaluations of one candidate, taken together. A case's repeats are averaged."""

    score: float | None = None
    """The mean, or `None` until every case has been run."""
    cases: dict[str, float] = {}
    errors: dict[str, str] = {}
    lacking_a_verdict: int = 0
    agent_tokens: float | None = None
    evaluations: list[Evaluation] = []

    @property
    def tool_errors(self) -> set[str]:
        return {case_id for each in self.evaluations for case_id in each.tool_errors}

    def failure_of(self, case_id: str) -> str | None:
        """Return why the case failed or errored, over all of its repeats."""
        reasons = [each.failures[case_id] for each in self.evaluations if case_id in each.failures]
        return "; ".join(dict.fromkeys(reasons)) or self.errors.get(case_id)


class Candidate(Struct, frozen=True):
    """One set of prompts with all of its results."""

    prompts: Prompts | None
    """The texts as they were first written. `None` if only legacy evaluations are known."""
    compared: PooledScores = PooledScores()
    """The results by which the search ranks it: on validation cases or, for Simple, on batches."""
    validated: PooledScores = PooledScores()
    parent: str | None = None
    spent: Cost | None = None
    """What the job had spent when the candidate was first evaluated."""


class TargetSpec(Struct, frozen=True):
    """Which agents the job rewrites. With no `targets`, that is the root."""

    targets: list[str] = []
    root: str | None = None
    """The root's name, if it is an `LlmAgent`."""
    is_the_default: bool = False
    """Whether the user named no target."""

    @property
    def is_root_only(self) -> bool:
        return self.targets in ([], [self.root])

    def instructions_in(self, prompts: Prompts) -> dict[str, str]:
        """Return each target's instruction, by the target's name."""
        return {
            name: prompts.prompt if name == self.root else prompts.agents.get(name, "")
            for name in self.targets
        }


class Recheck(Struct, frozen=True):
    """What came of running a comparison's differing cases again, for a gate."""

    changes: dict[str, float]
    """By case, the candidate's mean score in the new runs less the baseline's."""
    baseline_errors: list[str]


class Shortening(Struct, frozen=True):
    """The task of a job whose seed is longer than the user allows."""

    max_chars: int
    texts: list[str]
    """Those that are too long, by their names in `Prompts.texts`."""

    def left_in(self, prompts: Prompts) -> int:
        """Count the texts that are still too long."""
        return sum(len(prompts.texts.get(name, "")) > self.max_chars for name in self.texts)


class Gates(Struct, frozen=True):
    """The conditions that a result must meet. Each is the flag of that name."""

    require: str | None = None
    max_worse_cases: int | None = None
    max_loss: float | None = None
    min_score: float | None = None


class Title(Struct, frozen=True):
    """What tells one job's report from another's."""

    agent: str | None = None
    optimizer: str | None = None
    started_at: float | None = None
    """When the latest run began, in seconds since the epoch."""


@dataclass(kw_only=True)
class JobRecord:
    """A job's evaluations, and the facts that its summary needs.

    `scores.json` stores every field. Change the evaluations only with `add`, and `chosen` only with
    `choose`, so that the candidates are grouped and ranked again.
    """

    seed_prompts: Prompts
    score_basis: ScoreBasis
    validation_ids: list[str]
    evaluations: list[Evaluation] = field(default_factory=list)
    target_spec: TargetSpec = field(default_factory=TargetSpec)
    title: Title = field(default_factory=Title)
    is_built_in: bool = True
    """False for a custom optimizer, which reports no proposals and is never replayed."""
    is_a_comparison: bool = False
    is_an_eval: bool = False
    """Whether it is a comparison with one side, which is both its seed and its best."""
    metrics: list[str] = field(default_factory=list)
    has_a_known_scale: bool = True
    """Whether a score of 1 is known to be the highest."""
    rules: list[str] = field(default_factory=list)
    """What each rewrite had to keep to, in sentences."""
    mistakes: dict[str, int] = field(default_factory=dict)
    """How often an eval's agent, or a candidate in its worse cases, made each common mistake."""
    has_partial_credit: bool = False
    """Whether a metric may give a case any score from 0 to 1."""
    chosen: Prompts | None = None
    """The winner that a custom optimizer named, or a comparison's candidate."""
    prefers_shorter: bool = True
    """Whether the shortest of the top scorers wins, and not the first."""
    shortening: Shortening | None = None
    examples: list[str] = field(default_factory=list)
    """The training cases that the job quotes in a block."""
    examples_won: bool | None = None
    """Whether the seed scored higher with that block, once both have been validated."""
    case_digests: list[str] = field(default_factory=list)
    """The key of each case that the search, or one that its seed came from, has seen."""
    trained_on: list[str] = field(default_factory=list)
    """The validation cases whose input is also that of a training case."""
    duplicates: dict[str, str] = field(default_factory=dict)
    """For each validation case that is a copy or a near-copy, the id of the first such case."""
    seen_cases: list[str] = field(default_factory=list)
    """The cases of a comparison that the search behind its candidate saw."""
    held_out: list[str] = field(default_factory=list)
    """If a comparison's prompt is of unknown origin, the cases that a search would hold out."""
    looks: int = 1
    """How many verdicts a comparison has given, counting this one, as its repeats were raised."""
    has_loser_in_files: bool = False
    """Whether the `best_` files hold the search's winner even if it has lost its test."""
    lacks_facts: bool = False
    """Whether only the receipt has the facts about the latest run."""
    changed_code: list[str] = field(default_factory=list)
    """The source files that changed between runs."""
    unchecked_cases: int = 0
    """How many cases of the user's were left out, because they have nothing to check."""
    set_name: str | None = None
    """The eval set that a comparison runs, if its sampler names one."""
    models: list[dict[str, str]] = field(default_factory=list)
    """For the seed or each side of a comparison, the model of each agent that names one."""

    test_ids: list[str] = field(default_factory=list)
    """The cases of a search's test, whether or not it has run."""
    test_cases_left_out: int = 0
    """How many more were given, but are also training or validation cases."""
    test: "JobRecord | None" = None
    """The latest test: a comparison whose candidate was the search's winner at the time."""
    key_prefix: str = ""
    """In a test's record, keeps its saved cases apart from the search's and other tests'."""
    winners_tested: int = 1
    """In a test's record, how many winners the job has tested, counting this one."""

    spans_of_tests: list[tuple[Cost, Cost]] = field(default_factory=list)
    """What the job had spent before and after each stretch of testing."""

    # Facts about the latest run
    gates: Gates | None = None
    failed_gates: list[str] | None = None
    """Why each failed, or `None` if there was nothing for them to judge."""
    ended_by: str | None = None
    """The setting that ended its search, if one did."""
    was_cut_short: bool = False
    """Whether it stopped between a proposal and that proposal's score."""
    next_candidate: Cost | None = None
    cancelled_cases: list[str] = field(default_factory=list)
    """The cases that were in flight when a cancel ended it."""
    rejected_proposals: dict[str, int] = field(default_factory=dict)
    """How many proposals were never evaluated, by reason."""
    restored_prohibitions: list[str] = field(default_factory=list)
    """The seed's prohibitions that were put back into proposals."""
    edited_files: list[str] = field(default_factory=list)
    """The `best_` files that the user has edited."""
    recheck: Recheck | None = None
    skipped_rounds: int = 0
    """How many rounds were skipped because the provider refused their request."""
    killed_runs: int = 0
    """How many earlier runs have no ending."""
    repeats: int | None = None
    """How many repeats a comparison asked for."""
    seen_by_search: dict[str, int] = field(default_factory=dict)
    """By the name of a search's folder, how many of a comparison's cases that search saw."""

    def __post_init__(self) -> None:
        self.evaluations = list(self.evaluations)
        self._regroup()

    def add(self, new: Evaluation) -> bool:
        """Add an evaluation, or update the one that it replays. Return whether anything changed."""
        position = self._position_replayed_by(new) if self.is_built_in else None
        if position is None:
            self.evaluations.append(new)
            if (key := self._index(len(self.evaluations) - 1)) is not None:
                self._pool(key)
                self._rank()
            return True
        old = self.evaluations[position]
        if old.is_legacy or len(new.scores) == len(old.scores):
            new = structs.replace(new, spent=old.spent)
        # A comparison records a repeat again as it grows, and its replay starts from no cases.
        if new == old or (self.is_a_comparison and len(new.scores) < len(old.scores)):
            return False
        self.evaluations[position] = new
        self._regroup()
        return True

    @property
    def compares_on_validation(self) -> bool:
        return self.score_basis != "training_batch"

    @property
    def is_a_test(self) -> bool:
        return bool(self.key_prefix)

    @property
    def current_test(self) -> "JobRecord | None":
        """The record of the best candidate's test, if that has started."""
        tested = self.test and self.test.chosen
        return self.test if tested and tested.candidate == self.best_prompts.candidate else None

    @property
    def sides(self) -> tuple[Purpose, ...]:
        return SIDES[:1] if self.is_an_eval else SIDES

    @property
    def side_names(self) -> tuple[str, str]:
        if self.is_an_eval:
            return "agent", "best"
        is_standalone = self.is_a_comparison and not self.is_a_test
        return ("baseline", "candidate") if is_standalone else ("seed", "best")

    @property
    def finished_repeats(self) -> int:
        """In how many repeats both sides of a comparison have finished every case."""
        sizes = [len(each.scores) for each in self.seed.compared.evaluations]
        return sizes.count(len(self.validation_ids))

    @property
    def has_run_every_case(self) -> bool:
        return self.finished_repeats >= (self.repeats or 1)

    @property
    def is_pass_or_fail(self) -> bool:
        """Whether each run of a case scored 0 or 1, so that a mean is a share of passes."""
        scores = {score for each in self.evaluations for score in each.scores.values()}
        tops_at_1 = self.has_a_known_scale or 0 in scores  # On a scale of 1 to 5, all may score 1.
        return bool(scores) and scores <= {0, 1} and tops_at_1 and not self.has_partial_credit

    @property
    def best_prompts(self) -> Prompts:
        return self.best.prompts or self.seed_prompts

    @property
    def paired_cases(self) -> list[str]:
        """The cases on which both the seed and the best candidate have a score."""
        return [case for case in self.seed.compared.cases if case in self.best.compared.cases]

    def choose(self, prompts: Prompts | None) -> None:
        """Name a search's winner. With `None` the scores decide."""
        self.chosen = prompts
        self._rank()

    def continuing(self, earlier: "JobRecord | None") -> "JobRecord":
        """Return this new record with what the job's earlier runs have found."""
        if earlier is None:
            return self
        asks_again = earlier.has_run_every_case and (self.repeats or 0) > earlier.finished_repeats
        looks = earlier.looks + asks_again
        kept = (
            "evaluations",
            "test",
            "prefers_shorter",
            "shortening",
            "examples_won",
            "spans_of_tests",
        )
        return replace(self, looks=looks, **{name: getattr(earlier, name) for name in kept})

    def fits(self, prompts: Prompts) -> bool:
        return not (self.shortening and self.shortening.left_in(prompts))

    @property
    def unreached_targets(self) -> list[str]:
        """The targets that no case ran, if it is known which agents the cases ran."""
        reached = {name for each in self.evaluations for name in each.agents}
        if self.target_spec.is_root_only or not reached:
            return []
        return [name for name in self.target_spec.targets if name not in reached]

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
        """Return the key under which one case of an evaluation is in the saved work."""
        prompts = self.chosen if evaluation.purpose is Purpose.CANDIDATE else evaluation.prompts
        batch = self.batch_key(prompts or self.seed_prompts, evaluation.example_set)
        return case_key(batch, case_id, evaluation.occurrences.get(case_id, 1))

    def batch_key(self, prompts: Prompts, example_set: ExampleSet) -> str:
        return batch_key(prompts.changes_from(self.seed_prompts), self.key_prefix + example_set)

    def has(self, prompts: Prompts) -> bool:
        return prompts.candidate in self._candidates

    def _position_replayed_by(self, new: Evaluation) -> int | None:
        """Return the index of the evaluation that `new` replays, or `None` if `new` is new work.

        Legacy evaluations may lack their prompts. Those match by purpose, in their stored order.
        """
        legacy = (
            position
            for position in self._legacy_positions
            if self.evaluations[position].purpose is new.purpose
            and self.evaluations[position].prompts in (None, new.prompts)
        )
        matches = (self._positions.get(new.replay_key), next(legacy, None))
        return min((each for each in matches if each is not None), default=None)

    def _regroup(self) -> None:
        """Build the indexes and the candidates from all the evaluations."""
        self._positions: dict[Hashable, int] = {}
        self._legacy_positions: list[int] = []
        first_keys = self.sides if self.is_a_comparison else [self.seed_prompts.candidate]
        self._groups: dict[str, list[Evaluation]] = {key: [] for key in first_keys}
        self._candidates: dict[str, Candidate] = {}
        for position in range(len(self.evaluations)):
            self._index(position)
        for key in self._groups:
            self._pool(key)
        self._rank()

    def _index(self, position: int) -> str | None:
        """File one evaluation. Return its candidate's key, if it counts towards a score."""
        evaluation = self.evaluations[position]
        if evaluation.is_legacy:
            self._legacy_positions.append(position)
        else:
            self._positions.setdefault(evaluation.replay_key, position)
        if self.is_a_comparison:  # The sides stay apart, even if their texts are equal.
            key: str = evaluation.purpose
        elif self.compares_on_validation and evaluation.purpose not in _ON_VALIDATION:
            return None
        else:
            key = evaluation.prompts.candidate if evaluation.prompts else str(position)
        self._groups.setdefault(key, []).append(evaluation)
        return key

    def _pool(self, key: str) -> None:
        """Compute one candidate's scores from its evaluations."""
        group = list(self._groups[key])
        first = group[0] if group else Evaluation(purpose=Purpose.VALIDATION)
        is_seed = key == next(iter(self._groups))
        if self.is_a_comparison:  # Each evaluation has only the cases that both sides finished.
            finished = list(dict.fromkeys(case for each in group for case in each.scores))
            compared = validated = _pooled(group, finished)
        else:
            on_validation = [each for each in group if each.purpose in _ON_VALIDATION]
            compared = validated = _pooled(on_validation, self.validation_ids)
            if not self.compares_on_validation:
                compared = _pooled([each for each in group if each.purpose in _ON_TRAINING], None)
        if is_seed:
            self._candidates[key] = Candidate(
                self.seed_prompts, compared, validated, None, first.spent
            )
        else:
            prompts = self.chosen if self.is_a_comparison else first.prompts
            self._candidates[key] = Candidate(
                prompts, compared, validated, first.parent, first.spent
            )

    def _rank(self) -> None:
        """Set `seed`, `candidates` and `best`. The progress display reads them from a thread."""
        seed, *others = self._candidates.values()
        self.seed = seed
        self.candidates = [seed, *(each for each in others if each.compared.score is not None)]
        """The seed, then each other candidate that has a score. The index is its number."""
        self.best = [seed, *others][-1] if self.is_a_comparison else self._winner()

    def _winner(self) -> Candidate:
        """Return the `chosen` one unless the seed beats it, or else the top scorer that fits.

        The seed wins a tie, and then the shortest. Simple's scores are not on the same cases.
        """
        if self.chosen is not None:
            chosen = self._candidates.get(self.chosen.candidate, Candidate(self.chosen))
            if chosen.compared.score is None or not _beats(self.seed, chosen):
                return chosen
        ranked = [each for each in self.candidates if each.prompts and self.fits(each.prompts)]
        if self.prefers_shorter and self.compares_on_validation:
            ranked.sort(key=lambda each: (each is not self.seed, (each.prompts or _NONE).length))
        return reduce(
            lambda best, each: each if _beats(each, best) else best, ranked or [self.seed]
        )


def _pooled(evaluations: list[Evaluation], ids: list[str] | None) -> PooledScores:
    """Pool evaluations on the cases `ids`.

    With no `ids` they are Simple's random batches, which have one size and count equally.
    """
    if not evaluations:
        return PooledScores()
    repeats: defaultdict[str, list[float]] = defaultdict(list)
    for each in evaluations:
        for case_id, score in each.scores.items():
            repeats[case_id].append(score)
    cases = {case_id: mean(repeats[case_id]) for case_id in ids or repeats if case_id in repeats}
    if ids is None or any(each.is_legacy for each in evaluations):
        overall: float | None = mean([each.mean for each in evaluations])
    else:
        overall = mean(cases.values()) if cases and len(cases) == len(ids) else None
    tokens = [(e.agent_tokens, len(e.scores)) for e in evaluations if e.agent_tokens is not None]
    return PooledScores(
        overall,
        cases,
        {case_id: error for each in evaluations for case_id, error in each.errors.items()},
        len({case_id for each in evaluations for case_id in each.lacking_a_verdict}),
        sum(each * n for each, n in tokens) / sum(n for _, n in tokens) if tokens else None,
        evaluations,
    )


def _beats(one: Candidate, other: Candidate) -> bool:
    """Whether `one` scores higher, by more than the rounding error of adding scores up."""
    score, to_beat = one.compared.score, other.compared.score
    if score is None or to_beat is None:
        return score is not None
    return score > to_beat and not math.isclose(score, to_beat, rel_tol=1e-12)


def mean(values: Collection[float]) -> float:
    return sum(values) / len(values)


def score_of_an_error(true_scores: Iterable[float]) -> float:
    """Return 0, or the lowest score if that is negative, so that no case gains by erroring."""
    return min((0.0, *true_scores))

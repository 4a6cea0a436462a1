"""What a job spent and found, as `receipt.json` holds it, and what one is expected to cost."""

from typing import Literal

from msgspec import Struct

from .._core.values import OptimizationRunSnapshot, RootUsage, UsageCoverage
from .gain import Gain
from .spend import Cost as Cost
from .spend import SpendRow

ScoreBasis = Literal["validation", "training", "training_batch"]
COMPARE, EVAL = "compare", "eval"
"""What the receipt of a job with no search has as its `optimizer`."""


class Estimate(Struct, frozen=True, kw_only=True):
    """What a job is expected to cost if no verdict is reused. Each has `calls` and `tokens`."""

    seed: Cost
    """To score the seed."""
    candidate: Cost
    """To propose and validate one more candidate."""
    whole: Cost
    """The whole search, the seed included."""


class RootLimits(Struct, frozen=True, kw_only=True):
    """The job's own limits."""

    max_total_calls: int | None
    max_total_tokens: int | None
    hard: bool = False


class Versions(Struct, frozen=True, rename="kebab"):
    """The versions of the packages that ran the job."""

    adk_runctx: str
    google_adk: str
    gepa: str


class CaseRow(Struct, frozen=True):
    """One validation case. A score is `None` if that prompt was never run on it."""

    id: str
    baseline: float | None
    best: float | None
    error: str | None
    """Why it errored for the best prompt or, if it did not, for the seed."""

    @property
    def change(self) -> float:
        """How much better the best prompt scored than the seed, or 0 if that is not known."""
        return 0 if self.baseline is None or self.best is None else self.best - self.baseline


class CaseCounts(Struct, frozen=True):
    """A count of cases, for the seed and for the best prompt."""

    baseline: int = 0
    best: int = 0


class CandidateRow(Struct, frozen=True):
    """One candidate that the search compared."""

    number: int
    """The seed is 0."""
    parent: int | None
    """The number of the candidate that it is a rewrite of."""
    score: float
    tokens: int | None
    """What the job had spent when it got its first score."""


class TokensPerCase(Struct, frozen=True):
    """The agent's mean tokens on a case, with the seed and with the best prompt."""

    baseline: float | None = None
    best: float | None = None


class UnfitProposals(Struct, frozen=True):
    """How many proposals were rejected without being evaluated, by reason."""

    empty: int = 0
    cut_off: int = 0
    think_block: int = 0
    missing_placeholder: int = 0
    new_placeholder: int = 0
    too_long: int = 0
    missing_passage: int = 0
    copied_case: int = 0


class Savings(Struct, frozen=True):
    """Judge calls that stock ADK would have made."""

    by_stopping_early: int = 0
    by_reuse: int = 0
    metrics_skipped: int = 0
    """In metrics, not calls: those that a case no longer needed, as another had failed it."""


class EarlierRuns(Struct, frozen=True):
    """How many runs came before the latest, and what they spent."""

    runs: int = 0
    calls: int = 0
    tokens: int = 0


class HeldOutTest(Struct, frozen=True, kw_only=True):
    """The seed against the best prompt, on cases that the search never saw."""

    complete: bool
    """If not, the other fields describe the cases that both sides had finished."""
    baseline_score: float | None
    best_score: float | None
    gain: Gain | None
    cases: tuple[CaseRow, ...]


class Receipt(Struct, frozen=True, kw_only=True):
    """What a job spent and found, over all of its runs. It holds no prompt or answer."""

    format_version: int
    optimizer: str
    why: str
    """Why the latest run ended, for people. Programs should read `run`."""
    baseline_score: float | None
    """The seed's score, or `None` if the job stopped before it had one."""
    best_score: float | None
    score_basis: ScoreBasis
    """Which cases those two scores were measured on."""
    validation_score: float | None
    """The best prompt's score on the validation set, if it was run on that."""
    usage_coverage: UsageCoverage | None
    """How complete the providers' reports are. Unless `verified`, more may have been spent."""
    spend: tuple[SpendRow, ...]
    """The calls and tokens for each stage and model."""
    root_limits: RootLimits
    """The job's limits in its latest run."""
    root: RootUsage
    """The totals: `root.started_calls` and `root.charged_tokens`."""
    run: OptimizationRunSnapshot
    """The latest run."""
    versions: Versions
    tokens_at_most: int | None = None
    """The most that can have been spent. With partial coverage, only a hard budget can tell."""
    cases: tuple[CaseRow, ...] = ()
    """Each validation case, with its score for the seed and for the best prompt."""
    errored_cases: CaseCounts = CaseCounts()
    """How many cases could not be scored."""
    cases_lacking_a_verdict: CaseCounts = CaseCounts()
    """How many cases had a metric that gave no verdict."""
    unfit_proposals: UnfitProposals = UnfitProposals()
    """How many proposals were never evaluated, for each reason."""
    retries: int = 0
    """How many requests were sent again after a transient error."""
    judge_calls_saved: Savings = Savings()
    earlier_runs: EarlierRuns = EarlierRuns()
    """Their share of `spend` and `root`."""
    next_candidate: Cost | None = None
    """After a stop, about what it takes to have one more candidate validated."""
    notes: tuple[str, ...] = ()
    """What a reader must know before trusting the scores."""
    gain: Gain | None = None
    """Of the best candidate over the seed, where that was measured on separate validation cases."""
    targets: tuple[str, ...] | None = None
    """The names of the agents that the job rewrites."""
    proposals: int | None = None
    """How many were tried on some cases."""
    candidates: tuple[CandidateRow, ...] = ()
    agent_tokens_per_case: TokensPerCase = TokensPerCase()
    """What the agent and its advisors spend on a validation case, on average."""
    test: HeldOutTest | None = None
    """The best prompt's test, once it has started. The fields above describe the search."""
    score_interval: tuple[float, float] | None = None
    """An eval's 95% interval for `best_score`, over all possible cases."""


def _name_publicly(owner: type, *parts: type) -> None:
    """Make pickles name each part by a public path, such as `adk_runctx.Receipt.CaseRow`."""
    for part in parts:
        part.__module__, part.__qualname__ = "adk_runctx", f"{owner.__name__}.{part.__name__}"
        setattr(owner, part.__name__, part)


# Older pickles look for these classes here, and for `SpendRow` in `spend`.
_name_publicly(Receipt, Cost, SpendRow, RootLimits, Versions, CaseRow, CaseCounts, CandidateRow)
_name_publicly(Receipt, TokensPerCase, UnfitProposals, Savings, EarlierRuns, HeldOutTest)

"""The summary at the top of `scores.json`, which users' scripts read."""

from msgspec import Struct

from .._core.candidates import Prompts
from .._record.receipt import ScoreBasis
from . import formats


class Scored(Struct, frozen=True, kw_only=True):
    """One candidate's scores in `Overview`."""

    texts: Prompts
    score: float
    cases: dict[str, float] = {}
    errors: dict[str, str] = {}
    lacking_a_verdict: int = 0


class Milestone(Struct, frozen=True):
    """A candidate's score, and what the job had spent by then."""

    score: float
    calls: int
    tokens: int


class Overview(Struct, kw_only=True):
    """The scores of the seed and of the best candidate, and each milestone."""

    format_version: int = formats.FORMAT_VERSION
    score_basis: ScoreBasis
    validation_ids: list[str]
    seed: Scored | None = None
    best: Scored | None = None
    final_validation: Scored | None = None
    """Simple's one validation, of its winner."""
    milestones: list[Milestone] = []

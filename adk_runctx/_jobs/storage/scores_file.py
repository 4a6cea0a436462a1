"""`scores.json`, which holds a job's record, and the files with its best prompts.

Before it held the record, the file had only the seed, the best candidate and a milestone for each
one. Those fields are still written, for users' scripts, and an older file is read from them.
"""

from pathlib import Path

from msgspec import Struct, structs

from ..._core.candidates import Prompts, Purpose
from ..._core.errors import BadInput
from ..receipt import Cost, ScoreBasis
from ..record import Evaluation, PooledScores, Record, TargetSpec, Title, score_of_an_error
from ..text_files import read_json
from . import formats

Files = dict[str, bytes | None]
"""Contents by name. `None` removes a file."""


class _Scored(Struct, frozen=True, kw_only=True):
    texts: Prompts
    score: float
    cases: dict[str, float] = {}
    errors: dict[str, str] = {}
    lacking_a_verdict: int = 0


class _Milestone(Struct, frozen=True):
    score: float
    calls: int
    tokens: int


class _ScoresFile(Struct, kw_only=True):
    format_version: int = formats.FORMAT_VERSION
    score_basis: ScoreBasis
    validation_ids: list[str]
    seed: _Scored | None = None
    best: _Scored | None = None
    final_validation: _Scored | None = None
    milestones: list[_Milestone] = []
    texts: list[Prompts] = []
    """The seed's in full, and then each other candidate's changes from them."""
    evaluations: list[tuple[int | None, Evaluation]] = []
    """Each with the place of its texts."""
    aim: TargetSpec = TargetSpec()
    is_built_in: bool = True
    chosen: Prompts | None = None
    is_a_comparison: bool = False
    title: Title = Title()
    was_cut_short: bool = False
    next_candidate: Cost | None = None
    case_digests: list[str] = []
    trained_on: list[str] = []


_KEPT_AS_THEY_ARE = {*_ScoresFile.__struct_fields__} & {*Record.__struct_fields__} - {"evaluations"}


def files_of(record: Record) -> Files:
    """Return `scores.json`, and the files that hold the best candidate's texts."""
    scores: Files = {formats.SCORES: formats.as_json(_as_file(record), indent=None)}
    if record.is_a_comparison:
        return scores
    seed = record.seed_prompts
    best = record.best_prompts.changes_from(seed)
    # An earlier leader's file must go.
    by_agent: dict[str, str | None] = dict.fromkeys(seed.agents) | best.agents
    files: Files = {formats.BEST_SKILLS: formats.as_json(best.skills) if best.skills else None}
    if record.aim.is_root_only:
        files[formats.BEST_PROMPT] = _encoded(best.prompt)
    else:
        by_agent |= record.best_instructions()
    for name, text in by_agent.items():
        files[f"{formats.BEST_PROMPTS}/{name}.txt"] = None if text is None else _encoded(text)
    return files | scores


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _as_file(record: Record) -> _ScoresFile:
    texts, best = [record.seed_prompts], record.best
    evaluations = []
    for each in record.evaluations:
        if each.prompts is not None and each.prompts not in texts:
            texts.append(each.prompts)
        place = None if each.prompts is None else texts.index(each.prompts)
        evaluations.append((place, structs.replace(each, prompts=None)))
    is_simple = not record.compares_on_validation
    return _ScoresFile(
        seed=_scored(record.seed_prompts, record.seed.compared),
        best=_scored(record.best_prompts, best.compared),
        final_validation=_scored(record.best_prompts, best.validated) if is_simple else None,
        milestones=[_Milestone(score, by.calls, by.tokens) for score, by in record.milestones],
        texts=[texts[0], *(each.changes_from(texts[0]) for each in texts[1:])],
        evaluations=evaluations,
        **{name: getattr(record, name) for name in _KEPT_AS_THEY_ARE},
    )


def _scored(texts: Prompts, pooled: PooledScores) -> _Scored | None:
    if pooled.score is None:
        return None
    return _Scored(
        texts=texts,
        score=pooled.score,
        cases=pooled.cases,
        errors=pooled.errors,
        lacking_a_verdict=pooled.lacking_a_verdict,
    )


def read_record(folder: Path, seed: Prompts | None = None) -> Record | None:
    """`seed` supplies the texts of the agents below the root, which an older file lacks."""
    path = folder / formats.SCORES
    if not path.exists():
        return None
    file: _ScoresFile = formats.convert(read_json(path), _ScoresFile, str(path))
    seed = seed or next(iter(file.texts), file.seed.texts if file.seed else Prompts(""))
    texts = {None: None} | {n: each.on_top_of(seed) for n, each in enumerate(file.texts)}
    for place, each in file.evaluations:
        if place not in texts or (not each.scores and each.older_mean is None):
            raise BadInput(f"{path} is damaged: an evaluation lacks its texts or its scores")
    evaluations = [structs.replace(each, prompts=texts[place]) for place, each in file.evaluations]
    return Record(
        seed_prompts=seed,
        evaluations=tuple(evaluations if file.texts else _older_evaluations(file, seed)),
        **{name: getattr(file, name) for name in _KEPT_AS_THEY_ARE},
    )


def _older_evaluations(file: _ScoresFile, seed: Prompts) -> list[Evaluation]:
    """Make one of each milestone. A replay then fills in what they lack."""
    is_simple = file.score_basis == "training_batch"
    first, later = (Purpose.TRAINING, Purpose.TRIAL) if is_simple else (Purpose.VALIDATION,) * 2
    evaluations = [
        Evaluation(purpose=later if n else first, spent=Cost(m.calls, m.tokens), older_mean=m.score)
        for n, m in enumerate(file.milestones)
    ]
    known = [(file.seed, first), (None if file.best == file.seed else file.best, later)]
    for scored, purpose in [*known, (file.final_validation, Purpose.VALIDATION)]:
        if scored is not None:
            seeds = file.seed.cases.values() if file.seed else ()
            lowest = score_of_an_error([*seeds, *scored.cases.values()])
            whole = Evaluation(
                prompts=scored.texts.on_top_of(seed),
                purpose=purpose,
                scores=scored.cases | dict.fromkeys(scored.errors, lowest),
                errors=scored.errors,
                lacking_a_verdict=list(scored.cases)[: scored.lacking_a_verdict],  # only counted
                example_set="train" if file.score_basis == "training" else "validation",
                older_mean=scored.score,
            )
            its_own = (
                place
                for place, each in enumerate(evaluations)
                if (each.prompts, each.purpose, each.older_mean) == (None, purpose, scored.score)
            )
            if (place := next(its_own, None)) is None:
                evaluations.append(whole)
            else:
                evaluations[place] = structs.replace(whole, spent=evaluations[place].spent)
    return evaluations

"""`scores.json`, which holds a job's record."""

import dataclasses
from pathlib import Path
from typing import Any

from msgspec import ValidationError, convert, structs, to_builtins

from .._core.candidates import Prompts
from .._core.errors import BadInput
from .._record.record import Evaluation, JobRecord, PooledScores
from .._runtime.text_files import read_json
from . import formats
from .best_files import Files, best_files
from .migration import legacy_evaluations, upgraded_record
from .overview import Milestone, Overview, Scored


class _ScoresFile(Overview, kw_only=True):
    """The fields that the file stores in another form than `JobRecord` has them."""

    texts: tuple[Prompts, ...] = ()
    """The seed's in full, and then each other candidate's changes from the seed."""
    evaluations: tuple[tuple[int | None, Evaluation], ...] = ()
    """Each with the index of its `texts`."""


# Every other field of the record is stored as it is, under these keys.
_KEYS = {
    each.name: {"target_spec": "aim"}.get(each.name, each.name)
    for each in dataclasses.fields(JobRecord)
    if each.name not in ("seed_prompts", "evaluations", "test")
}


def files_of(record: JobRecord) -> Files:
    """Return `scores.json`, and the files that hold the best candidate's texts."""
    return best_files(record) | scores_file(record)


def scores_file(record: JobRecord) -> Files:
    return {formats.SCORES: formats.as_json(record_as_data(record), indent=None)}


def record_as_data(record: JobRecord) -> dict[str, Any]:
    """Return the contents of `scores.json`, as plain data."""
    seed, best = record.seed_prompts, record.best
    texts, indexes, evaluations = [seed], {seed.exact_digest: 0}, []
    for each in record.evaluations:
        if each.prompts is not None and each.prompts.exact_digest not in indexes:
            indexes[each.prompts.exact_digest] = len(texts)
            texts.append(each.prompts.changes_from(seed))
        index = None if each.prompts is None else indexes[each.prompts.exact_digest]
        evaluations.append((index, structs.replace(each, prompts=None)))
    final_validation = PooledScores() if record.compares_on_validation else best.validated
    file = _ScoresFile(
        score_basis=record.score_basis,
        validation_ids=record.validation_ids,
        seed=_scored(seed, record.seed.compared),
        best=_scored(record.best_prompts, best.compared),
        final_validation=_scored(record.best_prompts, final_validation),
        milestones=[Milestone(score, by.calls, by.tokens) for score, by in record.milestones],
        texts=tuple(texts),
        evaluations=tuple(evaluations),
    )
    others = {key: getattr(record, name) for name, key in _KEYS.items()}
    test = record.test and record_as_data(record.test)
    return {**to_builtins(file), **to_builtins(others), "test": test}


def _scored(texts: Prompts, pooled: PooledScores) -> Scored | None:
    if pooled.score is None:
        return None
    return Scored(
        texts=texts,
        score=pooled.score,
        cases=pooled.cases,
        errors=pooled.errors,
        lacking_a_verdict=pooled.lacking_a_verdict,
    )


def read_record(folder: Path, seed: Prompts | None = None) -> JobRecord | None:
    """Return the folder's record, or `None` if it has none yet."""
    path = folder / formats.SCORES
    return record_from_data(read_json(path), str(path), seed) if path.exists() else None


def record_from_data(data: Any, source: str, seed: Prompts | None = None) -> JobRecord:
    """Undo `record_as_data`. A job passes its `seed`, which may have texts that the data lacks."""
    file: _ScoresFile = formats.convert(data, _ScoresFile, source)
    seed = seed or next(iter(file.texts), file.seed.texts if file.seed else Prompts(""))
    texts = {None: None} | {n: each.on_top_of(seed) for n, each in enumerate(file.texts)}
    if not all(n in texts and (each.scores or each.is_legacy) for n, each in file.evaluations):
        raise BadInput(f"{source} is damaged: an evaluation lacks its texts or its scores")
    evaluations = [structs.replace(each, prompts=texts[n]) for n, each in file.evaluations]
    others = {name: data[key] for name, key in _KEYS.items() if key in data}
    try:
        record = convert(others | {"seed_prompts": seed}, JobRecord)
    except (ValidationError, UnicodeError, OverflowError) as error:
        raise BadInput(f"{source} is damaged: {error}") from error
    if data.get("test"):
        record.test = record_from_data(data["test"], source, seed)
    evaluations = evaluations if file.texts else legacy_evaluations(file, seed)
    return upgraded_record(dataclasses.replace(record, evaluations=evaluations), data)

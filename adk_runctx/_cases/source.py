"""A project's cases, part by part, and the metrics that score them.

A file of cases and a sampler config differ only in where the metrics are written, and in how the
cases are divided. Each becomes a `Source` by the same rules, so they score alike.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.eval_config import EvalConfig
from google.adk.optimization.local_eval_sampler import LocalEvalSamplerConfig
from msgspec import Struct, structs

from .._adk.evaluation.copies import CaseIndex
from .._adk.evaluation.metrics import criteria_for
from .._adk.evaluation.scorability import nothing_to_check, refuse_unscorable
from . import input_log
from .case_file import CaseFile
from .case_metrics import Metrics, ProjectConfig, choose_metrics, with_default_thresholds
from .eval_sets import CasesByPart, CaseSet, as_meant
from .files import TEST_CONFIG, read_config
from .sampler_config import selected_cases
from .split import Shares
from .validation import validated


class Source(Struct, frozen=True, kw_only=True):
    """All that is known before the agent is loaded. `path` is the file that the user gave."""

    path: Path
    parts: CasesByPart
    set_names: dict[str, str]
    """The name by which a report knows the cases of "validation", and those of "test"."""
    cases: list[EvalCase]
    """All that may be in a part, however a file is split."""
    config: ProjectConfig
    columns: dict[str, str]
    sets: list[CaseSet]
    unchecked: int
    """How many cases are left out because they have nothing to check."""
    near_copies: int
    file: CaseFile | None = None
    metrics_file: Path | None = None
    as_written: tuple[CasesByPart, EvalConfig] | None = None
    """A sampler config's cases and metrics as ADK takes them, for a folder that was made so."""


def source_of_file(
    sets: Mapping[str, CaseSet],
    path: Path,
    metrics: Metrics,
    rubrics: Sequence[str],
    shares: Shares | None,
) -> Source:
    """Split the set under "train". Any other set takes the place of its part."""
    beside = _config_beside(sets["train"].path)
    written = validated(
        EvalConfig, with_default_thresholds(read_config(beside)) if beside else {}, beside
    )
    meant = {part: as_meant(each.cases) for part, each in sets.items()}
    config = choose_metrics(written, (beside or path).parent, meant, metrics, rubrics)
    kept = {}
    for part, each in sets.items():
        if not (cases := _checkable(meant[part], config)):
            raise nothing_to_check(each.name, config)
        kept[part] = structs.replace(each, cases=cases)
    every_case = [case for each in kept.values() for case in each.cases]
    file = CaseFile(kept.pop("train"), kept, shares)
    return Source(
        path=path,
        parts=file.cases_in(file.split),
        set_names=dict.fromkeys(("validation", "test"), path.name),
        cases=every_case,
        config=config,
        columns=sets["train"].columns,
        sets=list(sets.values()),
        unchecked=sum(map(len, meant.values())) - len(every_case),
        near_copies=len(file.index.duplicates(file.index.exact)),
        file=file,
        metrics_file=beside,
    )


def source_of_config(
    sets: Mapping[str, CaseSet], path: Path, written: LocalEvalSamplerConfig
) -> Source:
    """Take the cases that a sampler config selects.

    A part with nothing to check stays whole if ADK can score it, since a job's folder may have been
    made that way. Any other job refuses it.
    """
    selected = selected_cases(written, sets, path)
    config = choose_metrics(written.eval_config, path.parent, selected)
    parts = {}
    for part, cases in selected.items():
        meant = as_meant(cases)
        refuse_unscorable(meant, config, part)
        if not (kept := _checkable(meant, config)) and meant:
            input_log.warning(nothing_to_check(f"the {part} set", config))
        parts[part] = kept or meant
    every_case = list(chain(*parts.values()))
    index, ids = CaseIndex(every_case), {case.eval_id for case in chain(*selected.values())}
    return Source(
        path=path,
        parts=parts,
        set_names={part: sets.get(part, sets["train"]).name for part in ("validation", "test")},
        cases=every_case,
        config=config,
        columns=sets["train"].columns,
        sets=list(sets.values()),
        unchecked=len(ids) - len(index.exact),
        near_copies=len(index.duplicates(index.exact)),
        as_written=(selected, written.eval_config),
    )


def _checkable(cases: list[EvalCase], config: EvalConfig) -> list[EvalCase]:
    return [case for case in cases if criteria_for(config, case)]


def _config_beside(path: Path | None) -> Path | None:
    config = path and (path if path.is_dir() else path.parent) / TEST_CONFIG
    return config if config and config.is_file() else None

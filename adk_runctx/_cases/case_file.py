"""Builds the samplers of a project from one file of cases, in place of a sampler config."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from google.adk.evaluation.eval_case import EvalCase
from google.adk.optimization.local_eval_sampler import LocalEvalSamplerConfig
from google.adk.workflow import BaseNode

from .._adk.evaluation.borrowing import (
    lending,
    name_judges,
    name_simulated_user,
    with_borrowed_models,
)
from .._adk.evaluation.copies import CaseIndex
from .._adk.evaluation.metrics import (
    FINAL_RESPONSE_TYPE,
    criteria_for,
    rubrics_in,
    skip_turns_without_data,
)
from .._adk.seams.scoring import set_registry
from .._core.candidates import digest
from .._core.errors import BadInput
from .._folder.setup import Split
from .case_metrics import Metrics, choose_metrics, registry_for
from .eval_sets import find_path, load_set, whole_set
from .origin import Origin, set_origin
from .sampler_config import Samplers, check_evaluation, sampler_over
from .source_code import Code
from .split import DEFAULT_SHARES, NO_SPLIT, Parts, Shares, parse_shares, part_named, split_cases

_JUDGE_SAMPLES = 3


class CaseFile:
    """Reads and splits the cases. `samplers` finishes the work once the agent is loaded.

    `named_sets` maps "validation" or "test" to a set that takes the place of that part.
    """

    def __init__(
        self,
        name: str,
        agent_dir: Path,
        named_sets: Mapping[str, str],
        columns: Mapping[str, str],
        metrics: Metrics | None,
        rubrics: Sequence[str],
        split: Any,
    ) -> None:
        self._path, self._app_name = Path(name), agent_dir.name
        self.notes: list[str] = []
        self.left_out = Counter[str]()
        if not name:
            raise BadInput("cases is empty: name a file")
        # A path at a shell means the current folder first, unlike a name in a sampler config.
        paths = {
            each: Path(each) if os.path.exists(each) else find_path(each, agent_dir, Path.cwd())
            for each in (name, *named_sets.values())
        }
        sets = {n: load_set(n, p, agent_dir, columns, as_cases=True) for n, p in paths.items()}
        self.columns = sets[name].columns
        every_case = [case for each in sets.values() for case in each.cases]
        for rubric in (rubric for case in every_case for rubric in rubrics_in(case)):
            rubric.type = rubric.type or FINAL_RESPONSE_TYPE
        self.metrics_file = _config_beside(paths[name])
        self._config = choose_metrics(every_case, metrics, rubrics, self.metrics_file)
        self._cases = whole_set(self._scorable(sets[name].cases, name), name)
        self._named = {
            part: (self._scorable(sets[other].cases, other), other)
            for part, other in named_sets.items()
        }
        self._cells, self._shares = sets[name].split_cells, split
        self.index = CaseIndex(self._cases)
        self.near_copies = len(self.index.duplicates(self.index.exact))
        self.split = self.split_by(self.index.split_keys(), DEFAULT_SHARES, is_reported=True)

    def _scorable(self, cases: list[EvalCase], name: str) -> list[EvalCase]:
        kept = [case for case in cases if criteria_for(self._config, case)]
        if not kept:
            metrics = f" with {', '.join(self._config.criteria)}" if self._config.criteria else ""
            raise BadInput(
                f"no case in {name} has anything to check{metrics}. Say what a good answer is with "
                "--rubric 'The answer is polite.', or name the column of expected answers with "
                "--column expected=NAME"
            )
        self.left_out += Counter({"with nothing to check": len(cases) - len(kept)})
        return kept

    def split_by(
        self, keys: dict[str, str], default: Shares, *, is_reported: bool = False
    ) -> Split:
        """Place each case by its key. If `is_reported`, the plan tells of what is left out."""
        ids = list(self.index.exact)
        if self._shares is NO_SPLIT:
            return Split("", ids, [] if "validation" in self._named else ids, [])
        shares = None if self._shares is None else parse_shares(self._shares)
        parts = self._parts(keys, shares or default, has_caps=shares is None)
        if is_reported:
            self.left_out.update(parts.left_out)
            self.notes += parts.notes
        marks = {case_id: cell for case_id, (_, cell) in self._cells.items()}
        source = digest([list(self.index.exact.items()), marks, shares, sorted(self._named)])
        return Split(source, *([ids[i] for i in each] for each in parts[:3]))

    def held_out(self) -> list[str]:
        """Return the cases that a search on this file would keep for its test."""
        try:
            parts = self._parts(self.index.split_keys(), DEFAULT_SHARES, has_caps=False)
        except BadInput:  # No search can have run on this file as it is.
            return []
        return [self._cases[index].eval_id for index in parts.test]

    def _parts(self, keys: dict[str, str], shares: Shares, *, has_caps: bool) -> Parts:
        ids, cells = list(self.index.exact), self._cells
        return split_cases(
            [keys[each] for each in ids],
            [part_named(*cells[each]) if each in cells else None for each in ids],
            (*shares[:2], 0 if "test" in self._named else shares[2]),
            capped=has_caps and "split" not in self.columns,
            needs_validation="validation" not in self._named,
        )

    def samplers(self, agent: BaseNode, judge_model: str | None, code: Code) -> Samplers:
        """Return the sampler of the search, and that of the test if there is one."""
        config, registry = self._config, registry_for(self._config)
        every_case = [*self._cases, *(case for each, _ in self._named.values() for case in each)]
        name_judges(config, registry, agent, judge_model, num_samples=_JUDGE_SAMPLES)
        if any(case.conversation_scenario for case in every_case):
            name_simulated_user(config, agent)

        def prepare(evaluator: Any, metric: Any) -> None:
            if metric.metric_name not in (config.custom_metrics or ()):
                skip_turns_without_data(evaluator, metric)

        def sampler(train: list[EvalCase], validation: list[EvalCase], *, is_a_test: bool) -> Any:
            train_ids, validation_ids = ([c.eval_id for c in each] for each in (train, validation))
            settings = LocalEvalSamplerConfig(
                app_name=self._app_name,
                train_eval_set=self._path.name,
                eval_config=config,
                train_eval_case_ids=train_ids,
                validation_eval_case_ids=validation_ids,
            )
            by_id = {case.eval_id: case for case in (*train, *validation)}
            plain = sampler_over(settings, {self._path.name: list(by_id.values())}, self._path)
            set_registry(plain, registry)
            set_origin(plain, Origin(code, self, samplers_for, is_a_test))
            return with_borrowed_models(lending(plain, agent, config, prepare), agent)

        def samplers_for(split: Split) -> Samplers:
            by_id = {case.eval_id: case for case in self._cases}
            names = ("train", "validation", "test")
            parts = {part: [by_id[each] for each in getattr(split, part)] for part in names}
            for part, (cases, name) in self._named.items():
                parts[part] = whole_set(cases, name, [*parts["train"], *parts["validation"]])
            train, validation, test = parts.values()
            search = sampler(train, validation, is_a_test=False)
            return search, sampler(test, test, is_a_test=True) if test else None

        search, test = samplers_for(self.split)
        check_evaluation(search, every_case, self._path)
        return search, test


def _config_beside(path: Path | None) -> Path | None:
    config = path and (path if path.is_dir() else path.parent) / "test_config.json"
    return config if config and config.is_file() else None

"""Builds the samplers of a project from one file of cases, in place of a sampler config."""

import functools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from google.adk.evaluation.eval_case import EvalCase
from google.adk.models.base_llm import BaseLlm
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig
from google.adk.workflow import BaseNode

from .._adk.evaluation.borrowing import borrowed_model, lend
from .._adk.evaluation.fingerprint import input_digest
from .._adk.evaluation.metrics import (
    FINAL_RESPONSE_TYPE,
    criteria_for,
    rubrics_in,
    skip_turns_without_data,
)
from .._adk.seams.evaluation import adapt_local_eval
from .._adk.seams.scoring import set_registry
from .._core.errors import BadInput
from .api_keys import check_key
from .case_metrics import Metrics, choose_metrics, name_judges, name_simulated_user, registry_for
from .eval_sets import find_path, load_set, whole_set
from .sampler_config import check_evaluation, sampler_over
from .split import DEFAULT_SHARES, NO_SPLIT, parse_shares, part_named, split_cases
from .validation import as_bad_input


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
        cases = whole_set(self._scorable(sets[name].cases, name), name)
        validation = [] if "validation" in named_sets else cases
        self._parts = {"train": cases, "validation": validation, "test": []}
        if split is not NO_SPLIT:
            self._split(cases, sets[name].split_cells, split, named_sets)
        for part, other in named_sets.items():
            taken = [*self._parts["train"], *self._parts["validation"]]
            self._parts[part] = whole_set(self._scorable(sets[other].cases, other), other, taken)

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

    def _split(
        self,
        cases: list[EvalCase],
        cells: dict[str, tuple[str, str]],
        split: Any,
        named_sets: Mapping[str, str],
    ) -> None:
        train, validation, test = DEFAULT_SHARES if split is None else parse_shares(split)
        parts = split_cases(
            [input_digest(case) for case in cases],
            [part_named(*cells[case.eval_id]) if case.eval_id in cells else None for case in cases],
            (train, validation, 0 if "test" in named_sets else test),
            capped=split is None and "split" not in self.columns,
            needs_validation="validation" not in named_sets,
        )
        self._parts = {part: [cases[i] for i in getattr(parts, part)] for part in self._parts}
        self.left_out.update(parts.left_out)
        self.notes += parts.notes

    def samplers(
        self, agent: BaseNode, judge_model: str | None
    ) -> tuple[LocalEvalSampler, LocalEvalSampler | None]:
        """Return the sampler of the search, and that of the test if there is one."""
        config, parts, registry = self._config, self._parts, registry_for(self._config)
        every_case = [case for part in parts.values() for case in part]

        @functools.cache
        def borrow() -> BaseLlm:
            with as_bad_input("the agent's model cannot be borrowed"):
                check_key(llm := borrowed_model(agent))
            return llm

        def prepare(evaluator: Any, metric: Any) -> None:
            lend(borrow, evaluator)
            if metric.metric_name not in (config.custom_metrics or ()):
                skip_turns_without_data(evaluator, metric)

        def sampler(train: list[EvalCase], validation: list[EvalCase]) -> LocalEvalSampler:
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
            adapted: LocalEvalSampler = adapt_local_eval(
                plain, prepare_evaluator=prepare, wrap_run_cases=lambda _, run_cases: run_cases
            )
            return adapted

        name_judges(config, registry, judge_model, borrow)
        if any(case.conversation_scenario for case in every_case):
            name_simulated_user(config, borrow)
        check_evaluation(config, every_case, self._path, registry)
        test = parts["test"]
        return sampler(parts["train"], parts["validation"]), sampler(test, test) if test else None


def _config_beside(path: Path | None) -> Path | None:
    config = path and (path if path.is_dir() else path.parent) / "test_config.json"
    return config if config and config.is_file() else None

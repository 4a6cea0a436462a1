"""Builds the samplers of a project from a sampler config."""

from collections import Counter
from collections.abc import Mapping
from itertools import chain
from pathlib import Path

from google.adk.optimization.local_eval_sampler import LocalEvalSamplerConfig
from google.adk.workflow import BaseNode

from .._adk.evaluation.copies import CaseIndex
from . import input_log
from .eval_sets import find_path, load_eval_sets, load_set, whole_set
from .files import with_sampler_config_advice
from .sampler_config import Samplers, build_sampler, checked_config
from .source_code import Code


class ConfigFile:
    """Reads the config's eval sets. It has the same steps as a `CaseFile`."""

    metrics_file = None

    def __init__(
        self,
        data: object,
        path: Path,
        agent_dir: Path,
        named_sets: Mapping[str, str],
        columns: Mapping[str, str],
    ) -> None:
        with with_sampler_config_advice(agent_dir):
            config = checked_config(data, path, agent_dir)
        if "validation" in named_sets:
            config.validation_eval_set = named_sets["validation"]
            config.validation_eval_case_ids = None
        loaded = load_eval_sets(config, agent_dir, path.parent, columns)
        sets = {name: each.cases for name, each in loaded.items()}
        for set_name, each in loaded.items():
            if each.split_cells and not config.train_eval_case_ids:
                input_log.warning(
                    f"a sampler config ignores the split column of {set_name!r}, so the search "
                    "also sees rows that are marked as test. To hold them out, use --cases"
                )
        self.columns = loaded[config.train_eval_set].columns
        self.notes: list[str] = []
        self.left_out = Counter[str]()
        self._path, self._configs = path, [(config, sets)]
        if name := named_sets.get("test"):
            test = load_set(name, find_path(name, agent_dir, path.parent), agent_dir, columns)
            test_config = LocalEvalSamplerConfig(
                app_name=config.app_name, eval_config=config.eval_config, train_eval_set=name
            )
            cases = whole_set(test.cases, name, chain(*sets.values()))
            self._configs.append((test_config, {name: cases}))
        every_set = (cases for _, each in self._configs for cases in each.values())
        indexes = map(CaseIndex, every_set)
        self.near_copies = sum(len(each.duplicates(each.exact)) for each in indexes)

    def samplers(self, agent: BaseNode, code: Code) -> Samplers:
        search, *tests = (build_sampler(*each, self._path, agent, code) for each in self._configs)
        return search, next(iter(tests), None)

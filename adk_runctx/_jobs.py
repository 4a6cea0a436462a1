"""Lets the pickled results of earlier releases load. Nothing but `pickle` imports this module.

Those pickles name private classes by the paths that the classes had then, all below this name.
"""

import sys
from types import ModuleType
from typing import Any

from msgspec import to_builtins

from ._core.candidates import Prompts
from ._folder.migration import upgraded_record
from ._folder.overview import Milestone, Overview, Scored
from ._folder.scores_file import record_from_data
from ._job.results import ComparisonResult, JobResult
from ._record import gain, receipt, record, spend

__path__: list[str] = []


def _job_result(*, _standing: Any = None, _record: Any = None, **fields: Any) -> JobResult:
    return JobResult(_record=_record or _standing, **fields)


def _old_record(*, aim: record.TargetSpec, **fields: Any) -> record.JobRecord:
    return upgraded_record(record.JobRecord(target_spec=aim, **fields), fields)


def _standing(**fields: Any) -> record.JobRecord:
    return record_from_data(to_builtins(Overview(**fields)), "the pickle")


_MODULES: dict[str, dict[str, Any]] = {
    "job": {"JobResult": _job_result},
    "comparison": {"ComparisonResult": ComparisonResult},
    "gain": vars(gain),
    "receipt": vars(receipt),
    "spend": vars(spend),
    "record": vars(record) | {"Record": _old_record, "Aim": record.TargetSpec},
    "storage": {},
    "storage.standing": {
        "Standing": _standing,
        "Texts": Prompts,
        "Scored": Scored,
        "Milestone": Milestone,
    },
}
for _name, _names in _MODULES.items():
    _module = sys.modules[f"{__name__}.{_name}"] = ModuleType(f"{__name__}.{_name}")
    vars(_module).update({name: each for name, each in _names.items() if name[:2] != "__"})

"""Lets the pickled results of earlier releases load.

Those pickles name private classes by the paths that the classes had then. Importing this module
puts a replacement at each path that no longer exists.
"""

import sys
from types import ModuleType
from typing import Any

from msgspec import to_builtins

from ..._core.candidates import Prompts
from .. import record
from ..storage.scores_file import record_from_data
from .files import Milestone, Overview, Scored, upgraded_record


def _record(*, aim: record.TargetSpec, **fields: Any) -> record.JobRecord:
    return upgraded_record(record.JobRecord(target_spec=aim, **fields), fields)


def _standing(**fields: Any) -> record.JobRecord:
    return record_from_data(to_builtins(Overview(**fields)), "the pickle")


# As 37fe46f named them
vars(record).update(Record=_record, Aim=record.TargetSpec)

# As 63ddc1d named them
_module = ModuleType("adk_runctx._jobs.storage.standing")
vars(_module).update(Standing=_standing, Texts=Prompts, Scored=Scored, Milestone=Milestone)
sys.modules[_module.__name__] = _module

"""Works out the `Setup` of a folder that stored none."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from google.adk.workflow import BaseNode
from msgspec import structs

from ..._adk.evaluation.copies import CaseIndex
from ..._adk.metering.samplers import AnySampler
from ..._core.errors import BadInput
from ..origin import origin_of, samplers_for
from ..receipt import Receipt
from ..storage import formats
from ..storage.best_files import content_digest, files_holding
from ..storage.scores_file import read_record
from ..storage.setup import Setup
from ..text_files import read_json


def upgraded_setup(
    folder: Path,
    identity: Mapping[str, str],
    sampler: AnySampler,
    test: AnySampler | None,
    agent: BaseNode,
) -> Setup:
    """Such a folder told cases apart by their exact inputs, and left unnamed models to ADK."""
    setup = Setup(borrows_models=False)
    if file := origin_of(sampler).file:
        with suppress(BadInput):  # Then the folder was made from another file, and is refused.
            setup = structs.replace(setup, split=file.split_by(file.index.exact, (30, 30, 40)))
    sampler, test, _ = samplers_for(setup, sampler, test, agent)
    test_ids = None
    if test is not None and "the test" in identity:
        sets = (CaseIndex.of(sampler, each) for each in ("train", "validation"))
        seen = {key for each in sets for key in each.exact.values()}
        inputs = CaseIndex.of(test, "validation").exact
        test_ids = [each for each, key in inputs.items() if key not in seen]
    setup = structs.replace(setup, test_ids=test_ids)
    with suppress(BadInput):  # A killed run leaves no receipt.
        receipt = formats.convert(read_json(folder / formats.RECEIPT), Receipt, "the receipt")
        setup = structs.replace(setup, limits=receipt.root_limits)
    with suppress(BadInput):
        if record := read_record(folder):
            files = files_holding(record.best_prompts, record)
            written = {name: [content_digest(each)] for name, each in files.items() if each}
            setup = structs.replace(setup, written=written)
    return setup

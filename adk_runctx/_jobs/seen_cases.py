"""Tracks which cases the searches behind an agent's prompts have seen.

A search adapts to its cases, so they are no evidence that its winner is better. An agent whose
prompts come from a search therefore carries the keys of that search's cases. Copies of the agent
keep them, and so does the record of a later job that starts from it.
"""

from collections.abc import Collection

from google.adk.workflow import BaseNode

from .._adk.evaluation.fingerprint import content_digest, id_key, input_keys
from .._adk.metering.samplers import AnySampler, local_eval_cases
from .record import JobRecord

_ATTRIBUTE = "_adk_runctx_searches"
_ALL_TRAINING_CASES = "all training cases"


def searches_behind(agent: BaseNode) -> dict[str, frozenset[str]]:
    """Return the keys of the cases that each search saw, by the name of the search."""
    searches: dict[str, frozenset[str]] = vars(agent).get(_ATTRIBUTE, {})
    return searches


def add_search(agent: BaseNode, name: str, record: JobRecord) -> None:
    """Mark `agent`, which must be our own copy, as having its prompts from this search."""
    # A record with no keys does not name its training cases, so assume that they are today's.
    keys = record.case_digests or [*map(id_key, record.validation_ids), _ALL_TRAINING_CASES]
    searches = searches_behind(agent)
    vars(agent)[_ATTRIBUTE] = searches | {name: searches.get(name, frozenset()).union(keys)}


def seen_among(sampler: AnySampler, ids: list[str], keys: Collection[str]) -> list[str]:
    """Return those of the sampler's validation cases `ids` that have one of these keys."""
    if not keys:
        return []
    inputs = input_keys(sampler, "validation")
    seen = {each for each in ids if inputs[each] in keys or id_key(each) in keys}
    if _ALL_TRAINING_CASES in keys:
        seen.update(sampler.get_train_example_ids())
    # The first records had digests of whole cases, and not of their inputs.
    cases = local_eval_cases(sampler, "validation", ids)
    seen.update(case.eval_id for case in cases if content_digest(case) in keys)
    return [each for each in ids if each in seen]


def duplicates_among(inputs: dict[str, str]) -> dict[str, str]:
    """Map the id of each case that repeats an earlier one's input to the id of the first."""
    first_with: dict[str, str] = {}
    firsts = {each: first_with.setdefault(key, each) for each, key in inputs.items()}
    return {each: first for each, first in firsts.items() if each != first}

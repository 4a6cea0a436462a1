"""Tracks which cases the searches behind an agent's prompts have seen.

A search adapts to its cases, so they are no evidence that its winner is better. An agent whose
prompts come from a search therefore carries the keys of that search's cases. Copies of the agent
keep them, and so does the record of a later job that starts from it.
"""

from collections.abc import Set

from google.adk.workflow import BaseNode

from .._adk.evaluation.copies import CaseIndex, loose_text
from .._adk.evaluation.fingerprint import content_digest, id_key
from .._adk.metering.samplers import AnySampler, local_eval_cases
from .._adk.prompts import prompts_of
from .._core.rewrite_rules import messages_quoted_in
from .._record.record import JobRecord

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


def seen_by(agent: BaseNode, sampler: AnySampler, index: CaseIndex) -> set[str]:
    """Return the validation cases that its searches saw, or whose message its prompts quote.

    A prompt in a plain file has lost its search's keys, but its examples still tell.
    """
    keys = set[str]().union(*searches_behind(agent).values())
    prompts = prompts_of(agent)
    texts = (prompts.prompt, *prompts.agents.values())
    if quoted := {loose_text(each) for text in texts for each in messages_quoted_in(text)}:
        keys.update(index.exact[each] for each, text in index.messages.items() if text in quoted)
    return seen_among(sampler, index, keys)


def unseen_ids(test: CaseIndex, train: CaseIndex, validation: CaseIndex) -> list[str]:
    """Return the test's cases that are no copy or near-copy of one that the search sees."""
    seen = train.all_keys | validation.all_keys
    return [each for each in test.exact if seen.isdisjoint(test.keys_of(each))]


def seen_among(sampler: AnySampler, index: CaseIndex, keys: Set[str]) -> set[str]:
    """Return the sampler's validation cases that have one of these keys, and their near-copies."""
    if not keys:
        return set()
    ids = list(index.exact)
    seen = {each for each in ids if not keys.isdisjoint({id_key(each), *index.keys_of(each)})}
    if _ALL_TRAINING_CASES in keys:
        seen.update(sampler.get_train_example_ids())
    # The first records had digests of whole cases, and not of their inputs.
    cases = local_eval_cases(sampler, "validation", ids)
    seen.update(case.eval_id for case in cases if content_digest(case) in keys)
    firsts = index.duplicates(ids)
    seen.update([firsts.get(each, each) for each in seen])
    return {each for each in ids if firsts.get(each, each) in seen}

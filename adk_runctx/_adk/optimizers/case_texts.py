"""Collects the texts of cases, for the check that a proposal copies none of them.

A `LocalEvalSampler` shows its cases as they are written. Of another sampler's cases, only the data
that it gives for a reflection is known, and the keys of that data have to tell what is an input.
"""

import random
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from google.adk.evaluation.eval_case import EvalCase, get_all_tool_calls, get_all_tool_responses
from google.genai import types

from ..._core.copies import CaseText
from ..metering.samplers import AnySampler, ids_in, local_eval_cases
from .feedback import CaseRecord

_SAMPLE_SIZE = 500  # It tells the share of cases that hold a text to within about 4 points.
_NOT_AN_INPUT = re.compile(
    r"expect|answer|respons|output|result|reference|feedback|reason|rubric|error|state\b|tool",
    re.IGNORECASE,
)
_THE_AGENTS_ANSWER = re.compile(r"/actual\w*/agent_response$")


def written_texts(
    sampler: AnySampler, example_set: str, ids: Collection[str]
) -> dict[str, CaseText]:
    """Return the texts of those of these cases that the sampler shows, by id."""
    return {case.eval_id: _texts_of(case) for case in local_eval_cases(sampler, example_set, ids)}


def sample_of_cases(sampler: AnySampler) -> list[CaseText]:
    """Return the training and validation cases or, if they are many, a sample that never varies."""
    sets = {name: ids_in(sampler, name) for name in ("train", "validation")}
    keys = [(name, each) for name, ids in sets.items() for each in ids]
    chosen = random.Random(0).sample(keys, min(len(keys), _SAMPLE_SIZE))
    found = (written_texts(sampler, name, [i for n, i in chosen if n == name]) for name in sets)
    # The two sets may have cases in common.
    return [text for _, text in {item for by_id in found for item in by_id.items()}]


def texts_in_data(data: object) -> CaseText:
    """Return the texts in a sampler's data for one case."""
    inputs, others = [], []
    for path, value in _leaves_of(data):
        if isinstance(value, CaseRecord):  # It has the tools' results even if the agent raised.
            turns = value.answers.turns
            inputs += [turn.input for turn in turns]
            others += [call.result or "" for turn in turns for call in turn.tool_calls]
        elif not _THE_AGENTS_ANSWER.search(path):
            (others if _NOT_AN_INPUT.search(path) else inputs).append(_as_text(value))
    return CaseText(inputs, others)


def _texts_of(case: EvalCase) -> CaseText:
    turns, session = case.conversation or [], case.session_input
    history = [event.content for event in (session and session.events) or ()]
    inputs = [_text_of(each) for each in (*history, *(turn.user_content for turn in turns))]
    if scenario := case.conversation_scenario:
        inputs += [scenario.starting_prompt, scenario.conversation_plan]
    others: list[Any] = [session and session.state, case.final_session_state]
    for turn in turns:
        others.append(_text_of(turn.final_response))
        others += [call.args for call in get_all_tool_calls(turn.intermediate_data)]
        others += [each.response for each in get_all_tool_responses(turn.intermediate_data)]
    return CaseText(tuple(inputs), tuple(_as_text(value) for _, value in _leaves_of(others)))


def _text_of(content: types.Content | None) -> str:
    return "\n".join(part.text or "" for part in (content and content.parts) or ())


def _as_text(value: object) -> str:
    return "" if value is None or isinstance(value, bytes) else str(value)


def _leaves_of(data: object) -> Iterator[tuple[str, object]]:
    """Yield each key and plain value, however deep, with the keys that lead to it as a path."""
    waiting, seen = [("", data)], set()
    while waiting:
        path, value = waiting.pop()
        if not isinstance(value, Mapping | list | tuple):
            yield path, value
        elif id(value) not in seen:  # A tool may return anything, a cycle too.
            seen.add(id(value))
            if isinstance(value, Mapping):
                yield from ((path, key) for key in value)
                waiting += [(f"{path}/{key}", item) for key, item in value.items()]
            else:
                waiting += [(path, item) for item in value]

import enum
from contextlib import suppress
from http import HTTPStatus

import msgspec
import pytest

from adk_runctx import OptimizationProviderError
from support import attached, usage

pytestmark = pytest.mark.anyio


class FinishReason(enum.StrEnum):
    SAFETY = "BLOCKED_FOR_SAFETY"


class Hostile:
    def __getattribute__(self, name):
        raise RuntimeError("no")

    def __hash__(self):
        raise RuntimeError("no")

    def __bool__(self):
        raise RuntimeError("no")


class Text(str):
    pass


class Number(int):
    pass


def settled(model=None, **fields):
    run = attached()
    with suppress(OptimizationProviderError):
        run.end_model_call(run.begin_model_call("s", model), **fields)
    msgspec.json.encode(run.snapshot())
    (event,) = run.snapshot().events
    assert event.status is not None
    return event


@pytest.mark.parametrize("bad", [1.5, float("nan"), float("inf"), -1, True, "7", 2**63, [7]])
async def test_a_bad_counter_is_missing_and_spoils_no_other(bad):
    good = {"total": 9, "prompt": 1, "output": 2, "reasoning": 3, "cached": 4, "tool_use": 5}
    for name in good:
        event = settled(usage_metadata=usage(**good | {name: bad}))
        assert {each: getattr(event, f"{each}_tokens") for each in good} == good | {name: None}
        assert event.usage_coverage == ("partial" if name == "total" else "verified")


@pytest.mark.parametrize("count", [1, 7.0, Number(7), 2**63 - 1])
async def test_whole_numbers_are_kept_as_plain_ints(count):
    for report in (usage(count, cached=0), {"total_token_count": count}):
        total = settled(usage_metadata=report).total_tokens
        assert total == count
        assert type(total) is int


async def test_an_attribute_that_raises_is_missing():
    class Report:
        prompt_token_count = 4

        @property
        def total_token_count(self):
            raise RuntimeError

    event = settled(usage_metadata=Report())
    assert event.prompt_tokens == 4
    assert event.total_tokens is None


async def test_a_total_is_never_computed_and_zero_is_no_total():
    event = settled(usage_metadata=usage(0, prompt=3, output=0))
    assert event.total_tokens is None
    assert event.prompt_tokens == 3
    assert event.output_tokens == 0


async def test_a_report_of_only_zeros_is_no_report():
    event = settled(usage_metadata=usage(0, 0, 0, 0, 0, 0))
    assert event.prompt_tokens is None
    assert event.usage_coverage == "unreported"


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (429, "429"),
        (0, "0"),
        (2**63 - 1, "9223372036854775807"),
        (-32000, "-32000"),
        (HTTPStatus.FORBIDDEN, "403"),
        (FinishReason.SAFETY, "BLOCKED_FOR_SAFETY"),
        (Text("rate_limit"), "rate_limit"),
        ("x" * 64, "x" * 64),
        ("x" * 65, "unrecognized"),
        ("QUOTA\n", "unrecognized"),
        ("the prompt was: secret", "unrecognized"),
        pytest.param(10**5000, "unrecognized", id="huge"),
        (True, "unrecognized"),
        (b"429", "unrecognized"),
        ({"a": 1}, "unrecognized"),
    ],
)
async def test_codes_are_short_identifiers(given, kept):
    event = settled(error_code=given, error_type=given, finish_reason=given)
    assert event.error_code == kept
    assert event.error_type == kept
    assert event.finish_reason == kept
    assert type(event.error_code) is str
    assert event.status == "provider_error"


async def test_an_empty_code_is_no_error():
    assert settled(error_code="").status == "completed"


@pytest.mark.parametrize(
    "name", ["", " ", "a\nb", "a\u2028b", "\x1b[2J", "\ud800", "x" * 257, 5, []]
)
async def test_a_bad_model_name_is_dropped(name):
    event = settled(name, returned_model_version=name, usage_metadata=usage(5))
    assert event.requested_model is None
    assert event.returned_model_version is None
    assert event.total_tokens == 5


@pytest.mark.parametrize("name", ["openai/gpt-4o:2024@x", "x" * 256, Text("módel 1")])
async def test_a_one_line_model_name_is_kept(name):
    event = settled(name, returned_model_version=name)
    assert event.requested_model == event.returned_model_version == name


async def test_an_object_that_raises_on_everything_settles_cleanly():
    fields = ("usage_metadata", "returned_model_version", "finish_reason", "error_code")
    event = settled(Hostile(), **dict.fromkeys(fields, Hostile()))
    assert event.error_code == "unrecognized"
    assert event.usage_coverage == "unreported"

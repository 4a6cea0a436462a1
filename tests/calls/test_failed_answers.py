"""A 200 that holds no answer is a transient error in a job, through each of ADK's real clients."""

import pytest

from adk_runctx import RootBudget
from adk_runctx._calls import retries
from adk_runctx._core.faults import Fault, fault_of
from support import asyncio_only
from support.clients import client_for
from support.job_calls import as_in_a_job, call
from support.provider import Answer

pytestmark = [
    pytest.mark.anyio,
    asyncio_only,
    pytest.mark.filterwarnings("ignore:.* is not a valid FinishReason"),
]

CHAT_CLIENTS = ["Gemini", "LiteLlm", "OpenAILlm", "AnthropicLlm"]
OTHER_CLIENTS = ["LiteLlm-gemini", "LiteLlm-anthropic", "OpenAIResponsesLlm", "Gemini-interactions"]
BODIES = {"no bytes": "", "no fields": {}, "an error": {"error": {"code": 503, "message": "x"}}}
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0.001)


async def outcome_in_a_job(provider, client, answer, *, stream=False):
    provider.answer = lambda _: answer
    with as_in_a_job(retries=1):
        return (await call(client_for(client, provider.url), stream=stream)).outcome


@streamed_or_not
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("client", CHAT_CLIENTS + OTHER_CLIENTS)
async def test_a_body_that_is_no_response_is_retried(provider, client, body, stream):
    outcome = await outcome_in_a_job(provider, client, Answer(body=BODIES[body]), stream=stream)
    assert len(provider.exchanges) == 2
    assert fault_of(outcome).is_transient


@streamed_or_not
@pytest.mark.parametrize("reason", ["error", "insufficient_system_resource"])
@pytest.mark.parametrize("client", CHAT_CLIENTS)
async def test_a_finish_reason_that_reports_a_failure_is_retried(provider, client, reason, stream):
    answer = Answer("", finish_reason=reason)
    outcome = await outcome_in_a_job(provider, client, answer, stream=stream)
    assert len(provider.exchanges) == 2
    assert fault_of(outcome).is_transient


@streamed_or_not
@pytest.mark.parametrize("client", ["Gemini", "LiteLlm"])
async def test_a_text_that_ends_in_a_failure_is_charged_but_is_no_answer(provider, client, stream):
    answer = Answer("Half an ans", finish_reason="insufficient_system_resource")
    outcome = await outcome_in_a_job(provider, client, answer, stream=stream)
    assert fault_of(outcome) is Fault.SERVER_ERROR
    assert outcome.charged_tokens == provider.tally()[1]


@streamed_or_not
@pytest.mark.parametrize("client", CHAT_CLIENTS)
async def test_an_empty_answer_that_stopped_normally_is_an_answer(provider, client, stream):
    assert fault_of(await outcome_in_a_job(provider, client, Answer(""), stream=stream)) is None


@pytest.mark.parametrize("client", ["LiteLlm", "OpenAILlm"])
async def test_a_text_with_a_gateways_own_word_for_stop_is_an_answer(provider, client):
    assert fault_of(await outcome_in_a_job(provider, client, Answer(finish_reason="eos"))) is None


async def test_a_real_422_is_not_taken_for_an_unreadable_body(provider):
    outcome = await outcome_in_a_job(provider, "LiteLlm-gemini", Answer(status=422))
    assert fault_of(outcome) is Fault.BAD_REQUEST


@pytest.mark.parametrize(
    ("client", "answer"), [("Gemini", Answer(body={})), ("LiteLlm", Answer(finish_reason="error"))]
)
async def test_outside_a_job_such_a_call_completes_as_adk_reports_it(provider, client, answer):
    provider.answer = lambda _: answer
    with RootBudget().bind():
        outcome = (await call(client_for(client, provider.url))).outcome
    assert outcome.status == "completed"

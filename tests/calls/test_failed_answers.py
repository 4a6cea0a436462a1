"""A 200 that holds no answer is a transient error in a job, through each of ADK's real clients."""

import pytest
from google.adk.models import FallbackModel
from google.adk.models.base_llm import BaseLlm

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
@pytest.mark.parametrize("client", [*CHAT_CLIENTS, "LiteLlm-gemini", "LiteLlm-anthropic"])
async def test_a_text_that_ends_in_a_failure_is_charged_but_is_no_answer(provider, client, stream):
    answer = Answer("Half an ans", finish_reason="network_error" if stream else "error")
    outcome = await outcome_in_a_job(provider, client, answer, stream=stream)
    assert fault_of(outcome) is Fault.SERVER_ERROR
    assert outcome.charged_tokens == provider.tally()[1]
    assert stream or len(provider.exchanges) == 2  # A streamed text cannot be taken back.


class InAField(BaseLlm):
    inner: BaseLlm

    def generate_content_async(self, llm_request, stream=False):
        assert self.inner is self.inner
        return self.inner.generate_content_async(llm_request, stream)


class InTurn(BaseLlm):
    models: list[BaseLlm]

    def generate_content_async(self, llm_request, stream=False):
        self.models.append(self.models.pop(0))
        return self.models[0].generate_content_async(llm_request, stream)


WRAPPERS = {
    "a field": lambda llm: InAField(model=llm.model, inner=llm),
    "a list": lambda llm: InTurn(model=llm.model, models=[llm]),
    "FallbackModel": lambda llm: FallbackModel(models=[llm]),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("client", ["LiteLlm", "OpenAILlm", "AnthropicLlm"])
async def test_a_failure_inside_a_wrapper_is_retried(provider, client, wrapper):
    provider.answer = lambda sent: Answer("Half", finish_reason="error" * (sent.number == 1))
    with as_in_a_job(retries=1):
        outcome = (await call(WRAPPERS[wrapper](client_for(client, provider.url)))).outcome
    assert (len(provider.exchanges), outcome.status) == (2, "completed")


async def test_a_wrapper_still_changes_its_own_list(provider):
    models = [client_for("LiteLlm", provider.url, f"openai/{name}") for name in "ab"]
    wrapper = InTurn(model="openai/a", models=models)
    with as_in_a_job():
        await call(wrapper)
    assert [each.model for each in wrapper.models] == ["openai/b", "openai/a"]


def with_no_finish_reason(client, text):
    if client.endswith("gemini"):
        content = {"role": "model", "parts": [{"text": text}] if text else []}
        usage = {"promptTokenCount": 1, "totalTokenCount": 1}
        return {"candidates": [{"content": content}], "usageMetadata": usage}
    if client.endswith("anthropic"):
        content = [{"type": "text", "text": text}] if text else []
        head = {"id": "reply", "type": "message", "role": "assistant", "model": "a"}
        usage = {"input_tokens": 1, "output_tokens": 0}
        return {**head, "content": content, "stop_reason": None, "usage": usage}
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": None}
    return {"id": "reply", "object": "chat.completion", "model": "a", "choices": [choice]}


@pytest.mark.parametrize(("text", "fault"), [("", Fault.SERVER_ERROR), ("Yes", None)])
@pytest.mark.parametrize("client", ["OpenAILlm", "LiteLlm", "LiteLlm-gemini", "LiteLlm-anthropic"])
async def test_with_no_finish_reason_only_a_text_is_an_answer(provider, client, text, fault):
    answer = Answer(body=with_no_finish_reason(client, text))
    assert fault_of(await outcome_in_a_job(provider, client, answer)) is fault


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

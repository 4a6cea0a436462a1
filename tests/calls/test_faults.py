"""What each of the providers' errors means, through each of ADK's real clients."""

import socket

import pytest
from google.genai import types

from adk_runctx import OptimizationStopped, RootBudget
from adk_runctx._calls import retries
from adk_runctx._core.faults import Fault, fault_of
from adk_runctx.testing import ScriptedModel, reply
from support import asyncio_only
from support.clients import client_for
from support.job_calls import as_in_a_job, call
from support.provider import Answer
from support.provider_errors import CLIENTS_OF, ERRORS
from support.tickets import healthy, role_of, ticket_job

pytestmark = pytest.mark.anyio

CLIENTS = [*CLIENTS_OF["gemini"], *CLIENTS_OF["openai"], *CLIENTS_OF["anthropic"]]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0.001)


@asyncio_only
@pytest.mark.parametrize(
    ("name", "client"),
    [
        (name, client)
        for name, (shape, _) in ERRORS.items()
        for client in CLIENTS_OF[shape.protocol]
    ],
)
async def test_an_error_is_known_by_its_codes_and_retried_only_if_it_is_transient(
    provider, name, client
):
    shape, fault = ERRORS[name]
    provider.answer = lambda _: shape.answer
    with as_in_a_job(retries=1):
        batch = await call(client_for(client, provider.url))
    assert fault_of(batch.outcome) is fault
    assert len(provider.exchanges) == (2 if fault.is_transient else 1)


@asyncio_only
@pytest.mark.parametrize("client", CLIENTS)
async def test_a_reservation_comes_back_only_if_nothing_can_have_been_billed(provider, client):
    async def check(url, answer, fault, *, stays_reserved):
        provider.answer = lambda _: answer
        with as_in_a_job(retries=0, hard_limit=10**6) as (_, root):
            batch = await call(client_for(client, url))
        assert fault_of(batch.outcome) is fault
        assert bool((await root.usage()).reserved_tokens) is stays_reserved

    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        closed_url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        await check(closed_url, None, Fault.CONNECTION_LOST, stays_reserved=False)
    await check(provider.url, Answer(), None, stays_reserved=False)
    await check(provider.url, Answer(reset=True), Fault.CONNECTION_LOST, stays_reserved=True)
    await check(provider.url, Answer(status=500), Fault.SERVER_ERROR, stays_reserved=False)
    await check(provider.url, Answer(status=502), Fault.SERVER_ERROR, stays_reserved=True)


class InternalServerError(Exception):
    code = 500


def refused_after_a_reset():
    error = ConnectionRefusedError()
    error.__context__ = ConnectionResetError()
    return error


@asyncio_only
@pytest.mark.parametrize(
    "steps",
    [
        [reply("a", tokens=None, partial=True), InternalServerError()],
        [reply(tokens=None, error_code="500")],
        [refused_after_a_reset()],
    ],
    ids=["500 after output", "500 inside a 200", "refused after a reset"],
)
async def test_a_failure_after_the_provider_took_the_request_gives_nothing_back(steps):
    with RootBudget(max_total_tokens=10**6, hard=True).bind() as root:
        await call(ScriptedModel(script=[steps]))
    assert (await root.usage()).reserved_tokens > 8192


@asyncio_only
@pytest.mark.parametrize(
    ("step", "fault"),
    [
        (ValueError("No API key was provided."), Fault.UNEXPLAINED),
        (reply(error_code="UNKNOWN_ERROR"), Fault.SERVER_ERROR),
        (reply(error_code="SAFETY", error_message="server_error"), None),
        (reply(error_code="OTHER", finish_reason="OTHER"), None),
    ],
    ids=["no key", "empty 200", "blocked", "unfinished"],
)
async def test_failures_with_no_status(step, fault):
    with as_in_a_job(retries=0):
        assert fault_of((await call(ScriptedModel(script=[step]))).outcome) is fault


@asyncio_only
@pytest.mark.parametrize(("name", "requests"), [("no quota", 1), ("failed in a 200", 2)])
async def test_outside_a_job_a_hard_limit_retries_the_same_faults(provider, name, requests):
    provider.answer = lambda _: ERRORS[name][0].answer
    options = types.HttpOptions(retry_options={"attempts": 2, "initial_delay": 0.001})
    with RootBudget(max_total_tokens=10**6, hard=True).bind():
        await call(client_for("OpenAIResponsesLlm", provider.url), http_options=options)
    assert len(provider.exchanges) == requests


@asyncio_only
async def test_the_interactions_api_makes_retries_of_its_own_as_the_docs_say(provider):
    provider.answer = lambda _: Answer(status=503, retry_after="0")
    options = types.HttpRetryOptions(attempts=1, initial_delay=0.001)
    with as_in_a_job(hard_limit=10**6):
        await call(client_for("Gemini-interactions", provider.url, retry_options=options))
    assert len(provider.exchanges) == 2


@asyncio_only
@pytest.mark.parametrize("role", ["agent", "reflect"])
@pytest.mark.parametrize(
    ("client", "name", "cause"),
    [("LiteLlm", "no quota", "credit"), ("Gemini", "day's quota", "quota for the day")],
)
async def test_a_spent_account_ends_a_job_at_once_and_is_named(provider, role, client, name, cause):
    provider.answer = lambda e: ERRORS[name][0].answer if role_of(e) == role else healthy(e)
    with pytest.raises(OptimizationStopped, match=cause) as stop:
        await ticket_job(client, concurrency=1).run()
    assert sum(each.failed for each in provider.exchanges) == 1
    assert "secret" not in str(stop.value)

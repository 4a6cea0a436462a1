"""`bounded_call`: one auxiliary request, with limits on its input, its output and its time."""

from __future__ import annotations

from contextlib import aclosing

import anyio
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from msgspec import structs

from ..._calls.attempt import Attempt
from ..._core import arguments
from ..._core.normalize import stage_name
from ..._core.outcome import Outcome
from ..._core.values import BoundedCallResult, TokenUsage
from ..._runtime.asyncio_host import AsyncioHost
from . import models
from .clients import turn_off_continuation, uses_adk_client
from .log_filter import filter_refusal_logs

_CUT_OFF = types.FinishReason.MAX_TOKENS.value


async def bounded_call(
    llm: BaseLlm,
    *,
    system: str,
    prompt: str,
    stage: str,
    timeout: float | None = 60,
    max_output_tokens: int = 4096,
    max_input_bytes: int = 1_000_000,
) -> BoundedCallResult:
    """Send one system and one user message, with no tools, and charge the bound root.

    Args:
        llm: The model to ask.
        system: The system instruction.
        prompt: The user's message.
        stage: The name that the call is counted under, such as `"advisor"`.
        timeout: How many seconds to wait for the answer. `None` waits for ever.
        max_output_tokens: The cap on the answer. One that reaches it is returned cut off.
        max_input_bytes: The most UTF-8 bytes that `system` and `prompt` may have together.

    Raises:
        ValueError: The input is too large. Nothing was sent.
        TimeoutError: No answer came in time.
        RuntimeError: The answer carries an error code.
        RootBudgetExceeded: The bound root refused the call.
    """
    models.check_model(llm)
    timeout = arguments.seconds("timeout", timeout)
    _check_input(system, prompt, arguments.limit("max_input_bytes", max_input_bytes))
    max_output_tokens = arguments.count("max_output_tokens", max_output_tokens, at_least=1)
    request = LlmRequest(
        model=llm.model,
        contents=[types.Content(role="user", parts=[types.Part(text=prompt)])],
        config=types.GenerateContentConfig(
            system_instruction=system, max_output_tokens=max_output_tokens
        ),
    )
    turn_off_continuation(llm, request)
    filter_refusal_logs()
    stage = stage_name(stage)
    send = llm.generate_content_async
    call, send_once = models.call_for(llm, request, False, send, stage, is_standalone=True)

    is_governed = models.is_governed(llm)

    async def collect() -> tuple[list[LlmResponse], Outcome]:
        if not is_governed:
            return await call.collect(send_once), call.outcome
        # A governed model is called directly, since its run admits and charges the call.
        responses, attempt = [response async for response in send(request)], Attempt()
        for response in responses:
            attempt.record_response(response)
        return responses, attempt.outcome

    needs_asyncio = uses_adk_client(llm) and not is_governed
    async with aclosing(AsyncioHost()) as host:
        with anyio.move_on_after(timeout) as scope:
            responses, outcome = await (host.run(collect) if needs_asyncio else collect())
    if scope.cancelled_caught:
        raise TimeoutError(f"the {stage} call had no answer after {timeout:g} seconds")
    # Some clients give a cut-off answer an error code. Here the caller asked for that cap.
    if outcome.error_code not in (None, _CUT_OFF):
        raise RuntimeError(f"the {stage} call was answered with error code {outcome.error_code}")
    return BoundedCallResult(
        text=_text_of(responses),
        usage=TokenUsage(outcome.usage.coverage, *structs.astuple(outcome.usage)),
        finish_reason=outcome.finish_reason or outcome.error_code,
    )


def _check_input(system: str, prompt: str, limit: int | None) -> None:
    if not isinstance(system, str) or not isinstance(prompt, str):
        raise TypeError("system and prompt must be strings")
    if limit is None:
        return
    size = len(system) + len(prompt)  # A lower bound, so that a huge input is never encoded.
    if size <= limit:
        size = len(system.encode()) + len(prompt.encode())
    if size > limit:
        raise ValueError(f"system and prompt take {size} bytes or more: max_input_bytes is {limit}")


def _text_of(responses: list[LlmResponse]) -> str:
    """Return the answer's text, without the model's thoughts."""
    # A whole response repeats the partial ones before it.
    chosen = [each for each in responses if not each.partial and each.content] or responses
    parts = [part for each in chosen if each.content for part in each.content.parts or ()]
    return "".join(part.text for part in parts if part.text and not part.thought)

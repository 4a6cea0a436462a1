"""In a job, exposes the failures that ADK's clients pass on as answers, so that they are retried.

A provider can fail with a 200: the body is empty or unreadable, or its finish reason reports the
failure. Left alone, such a response would be scored as the agent's answer.
"""

from contextlib import aclosing

from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from msgspec import structs

from ..._core.error_details import FAILED_ANSWER, body_error_code_of, is_failure_reason
from ..._core.usage import read_usage, summed
from ..seams.clients import is_unreadable_body, responses_before_failed_continuation
from ..seams.finish_reasons import collecting_failure_reasons
from .requests import Responses, Send

_UNSPECIFIED = types.FinishReason.FINISH_REASON_UNSPECIFIED


async def send_and_check(send: Send, request: LlmRequest) -> Responses:
    """Yield the client's responses. If they hold no answer, add one with an error code."""
    has_answer = reports_failure = has_error_code = False
    failure_reasons: list[str] = []
    try:
        async with aclosing(send(request)) as responses:
            while True:
                with collecting_failure_reasons(failure_reasons):
                    if (response := await anext(responses, None)) is None:
                        break
                reason, code = response.finish_reason, response.error_code
                has_answer |= has_content(response) or reason not in (None, _UNSPECIFIED)
                # An unspecified reason alone proves nothing: it may be a gateway's word for "stop".
                is_failure = is_failure_reason(reason) or code == _UNSPECIFIED
                is_failure |= reason == _UNSPECIFIED and bool(failure_reasons)
                reports_failure |= is_failure and not body_error_code_of(response)
                has_error_code |= bool(code)
                yield response
    except Exception as error:
        if billed := responses_before_failed_continuation(error):
            usage = summed([read_usage(each.usage_metadata) for each in billed])
            counts = types.GenerateContentResponseUsageMetadata(**structs.asdict(usage))
            yield LlmResponse(usage_metadata=counts)
        if not is_unreadable_body(error):
            raise
        reports_failure = True
    if reports_failure or not (has_answer or has_error_code):
        yield LlmResponse(error_code=FAILED_ANSWER, error_message="The provider gave no answer.")


def has_content(response: LlmResponse) -> bool:
    """Whether the response has any part other than an empty text."""
    parts = (response.content and response.content.parts) or ()
    return any(part.text != "" for part in parts)

"""Works out the most that a request can cost, for a hard budget to reserve.

No tokenizer makes more tokens of a text than it has bytes, so the input is bounded by its size.
The output is bounded by a cap on its length, which we set if the request has none (`caps`).
"""

from __future__ import annotations

import json
import typing
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.genai import types
from pydantic import BaseModel, TypeAdapter

from ..._calls.ceiling import Need
from ..._core.errors import SafeToQuoteError
from ..seams.clients import client_arguments, is_fallback_model, primary_of
from .caps import cap_to_set, clients_caps
from .clients import ROUTE, models_held_by, models_in

# For what a provider puts around the input: a chat template, a default system prompt, its rules
# on how to call tools.
FRAMING_OF_A_REQUEST = 1000
FRAMING_OF_A_PART = 32

_LITELLMS_OWN_TRIES = ("fallbacks", "context_window_fallback_dict", "model_list", "retry_policy")
_TEXTUAL_PARTS = {
    *("text", "thought", "thought_signature", "part_metadata"),
    *("function_call", "function_response", "executable_code", "code_execution_result"),
}
# Options that change what is billed, behind the request's back. In lower case, without "_".
_OVERRIDES = {
    *("maxtokens", "maxcompletiontokens", "maxoutputtokens", "maxnewtokens", "npredict"),
    *("n", "bestof", "candidatecount", "tools", "websearchoptions", "mcpservers"),
    *("cachedcontent", "previousresponseid", "previousinteractionid", "conversation"),
}


class UnboundedRequest(SafeToQuoteError, ValueError):
    """A hard budget cannot reserve for this request, so it is not sent."""


def unknown_size_in(content: types.Content) -> str | None:
    """Name what makes a hard budget refuse any request with this content, if anything does."""
    return next(filter(None, map(_unknown_size_of, content.parts or ())), None)


def need_of(llm: BaseLlm, request: LlmRequest) -> Need:
    """Raise an `UnboundedRequest` if there is no telling."""
    if is_fallback_model(llm):
        return Need(for_an_inner_call=need_of(primary_of(llm), request).total)
    held = models_held_by(llm)
    metered = [each for each in held if ROUTE in vars(each)]
    if len(held) - len(metered) > 1:
        warnings.warn(
            f"a hard budget reserves for one request of {type(llm).__name__}, which holds several "
            "models: if it may call more than one, wrap each in metered_model",
            stacklevel=1,
        )
    inner = max((need_of(each, request).total for each in metered), default=0)
    return Need(_most_tokens(llm, request), inner)


def _most_tokens(llm: BaseLlm, request: LlmRequest) -> int:
    config, clients = request.config, models_in(llm)
    if unknown := next(_unknown_sizes(request, clients), None):
        raise UnboundedRequest(
            f"a hard budget cannot tell the cost of a request with {unknown}, so it was not "
            "sent: leave that out, or use a budget that is not hard"
        )
    # LiteLlm can send the request's cap beside its own, and the provider may take either.
    litellms = [cap for client in clients for cap in clients_caps(client, litellm_only=True)]
    own = config.max_output_tokens or cap_to_set(llm, request) or max(clients_caps(llm))
    choices = [client_arguments(client).get("n") or 1 for client in clients]
    output: int = max(own, *litellms, 0) * max(config.candidate_count or 1, *choices)
    return _input_bytes(request, clients) + output


def _input_bytes(request: LlmRequest, clients: list[BaseLlm]) -> int:
    size = FRAMING_OF_A_REQUEST
    for part in _parts_of(request):
        rest = part.model_dump(exclude={"text"}, exclude_none=True)
        size += FRAMING_OF_A_PART + len((part.text or "").encode(errors="backslashreplace"))
        size += _json_bytes(rest) if rest else 0
    config = request.config
    described: list[object] = [config.tools, config.response_schema, config.response_json_schema]
    extra_body = config.http_options and config.http_options.extra_body
    for client in clients:  # Any of a client's own settings may end up in the request.
        described += [client_arguments(client), getattr(client, "extra_request_args", None)]
    return size + sum(_json_bytes(each) for each in (*described, extra_body) if each)


def _json_bytes(value: object) -> int:
    """As roomily as any chat template prints it: indented, and with only ASCII characters."""
    return len(json.dumps(value, indent=4, default=_as_json, skipkeys=True))


def _as_json(value: Any) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_none=True, warnings=False)
    if isinstance(value, type) or typing.get_origin(value):  # a schema for the answer
        return TypeAdapter(value).json_schema()
    return str(value)


def _parts_of(request: LlmRequest) -> Iterator[types.Part]:
    instruction: Any = request.config.system_instruction
    given = instruction if isinstance(instruction, list) else [instruction] if instruction else []
    for item in (*given, *request.contents):
        if isinstance(item, types.Content):
            yield from item.parts or [types.Part()]
        elif isinstance(item, str | types.Part):
            yield types.Part(text=item) if isinstance(item, str) else item
        else:
            yield types.Part(file_data=types.FileData())


def _extras(request: LlmRequest, clients: list[BaseLlm]) -> Iterator[object]:
    """Yield what is merged into the request's body, past the client's own checks."""
    config = request.config
    body = (config.http_options and config.http_options.extra_body) or {}
    # An outer meter may have repeated the request's own cap there, which overrides nothing.
    repeats_the_cap = (
        config.max_output_tokens and body.get("max_tokens") == config.max_output_tokens
    )
    yield {name: body[name] for name in body if not (name == "max_tokens" and repeats_the_cap)}
    for client in clients:
        arguments = client_arguments(client)
        yield getattr(client, "extra_request_args", None)
        yield arguments.get("extra_body")
        yield {
            name: arguments[name] for name in ("web_search_options", "best_of") if name in arguments
        }


def _unknown_size_of(part: types.Part) -> str | None:
    others = {name for name, value in vars(part).items() if value is not None} - _TEXTUAL_PARTS
    if others or (part.function_response and part.function_response.parts):
        return f"media or a file ({min(others, default='in a tool response')})"
    return None


def _unknown_sizes(request: LlmRequest, clients: list[BaseLlm]) -> Iterator[str]:
    yield from filter(None, map(_unknown_size_of, _parts_of(request)))
    for tool in request.config.tools or ():
        fields = vars(tool).items() if isinstance(tool, types.Tool) else [(type(tool).__name__, 1)]
        for name, value in fields:
            if value is not None and name != "function_declarations":
                yield f"a server-side tool ({name})"
    for owner, name in (
        (request.config, "cached_content"),
        (request.config, "continuation_token"),
        (request, "previous_interaction_id"),
    ):
        if getattr(owner, name, None):
            yield f"content kept elsewhere ({name})"
    for client in clients:
        for name in _LITELLMS_OWN_TRIES:
            if client_arguments(client).get(name):
                yield f"further tries inside LiteLLM ({name}), which a FallbackModel could make"
    for extra in _extras(request, clients):
        for name in _keys_in(extra):
            if name.lower().replace("_", "") in _OVERRIDES:
                yield f"an override of its options ({name})"


def _keys_in(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield str(key)
            yield from _keys_in(item)

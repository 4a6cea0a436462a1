"""Sizes a request: the most that it can cost, for a hard budget, and its text, for an estimate.

No tokenizer makes more tokens of a text than the text has bytes, so the input is bounded by its
size. The output is bounded by a cap, which `caps` adds if the request has none.
"""

import json
import typing
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.genai import types
from pydantic import BaseModel, TypeAdapter

from ..._calls.call_size import BYTES_IN_A_TOKEN
from ..._calls.cost_bound import TokensNeeded
from ..._core.errors import SafeToQuoteError
from ..._core.normalize import attribute, whole_number
from ..seams.clients import client_arguments, is_fallback_model, primary_model_of
from .caps import cap_to_add, client_caps
from .clients import ROUTE, models_held_by, models_in

# Allowances, in tokens, for what a provider adds around the input: a chat template, a default
# system prompt, or its rules on how to call tools.
FRAMING_OF_A_REQUEST = 1000
FRAMING_OF_A_PART = 32
# In an estimate, as so much text: the usual framing of a part, and an image or any other file.
_BYTES_AROUND_A_PART = 4 * BYTES_IN_A_TOKEN
_BYTES_FOR_A_FILE = 1000 * BYTES_IN_A_TOKEN

_LITELLM_RETRY_OPTIONS = ("fallbacks", "context_window_fallback_dict", "model_list", "retry_policy")
_TEXTUAL_PARTS = {
    *("text", "thought", "thought_signature", "part_metadata"),
    *("function_call", "function_response", "executable_code", "code_execution_result"),
}
# Options in an extra body that change what is billed. Written in lower case and without "_".
_OVERRIDES = {
    *("maxtokens", "maxcompletiontokens", "maxoutputtokens", "maxnewtokens", "npredict"),
    *("n", "bestof", "candidatecount", "tools", "websearchoptions", "mcpservers"),
    *("cachedcontent", "previousresponseid", "previousinteractionid", "conversation"),
}


class UnboundedRequest(SafeToQuoteError, ValueError):
    """A hard budget cannot reserve for this request, so it is not sent."""


class TextSize:
    """A `CallSize` for ADK's requests. It measures only when asked, which most calls never need."""

    def __init__(self, request: LlmRequest) -> None:
        self._request = request
        self._request_bytes = 0

    @property
    def request_bytes(self) -> int:
        if not self._request_bytes:
            size = 0
            with suppress(Exception):  # What cannot be measured is for the client to reject.
                config = self._request.config
                size += _text_bytes(_parts_of(self._request))
                schemas = config.tools, config.response_schema, config.response_json_schema
                size += sum(_plain_json_bytes(each) for each in schemas if each)
            self._request_bytes = max(size, _BYTES_AROUND_A_PART)
        return self._request_bytes

    @property
    def output_cap(self) -> int | None:
        return whole_number(attribute(attribute(self._request, "config"), "max_output_tokens"))

    def response_bytes(self, response: object) -> int:
        with suppress(Exception):
            return _text_bytes(attribute(attribute(response, "content"), "parts") or (), framing=0)
        return 0


def _text_bytes(parts: Iterable[types.Part], framing: int = _BYTES_AROUND_A_PART) -> int:
    """Return the size of the parts as a model reads them."""
    size = 0
    for part in parts:
        size += framing
        if part.text:
            size += _utf8_bytes(part.text)
        elif result := part.function_response:
            size += _plain_json_bytes([result.name, result.response])
            size += _BYTES_FOR_A_FILE * len(result.parts or ())
        elif part.inline_data or part.file_data:
            size += _BYTES_FOR_A_FILE
        elif other := part.function_call or part.executable_code or part.code_execution_result:
            size += _plain_json_bytes(other)
    return size


def _utf8_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="backslashreplace"))


def _plain_json_bytes(value: object) -> int:
    return _utf8_bytes(json.dumps(value, ensure_ascii=False, default=_as_json, skipkeys=True))


def unknown_size_in(content: types.Content) -> str | None:
    """Describe the part of `content` whose cost a hard budget cannot bound, if there is one."""
    return next(filter(None, map(_unknown_size_of, content.parts or ())), None)


def tokens_needed(llm: BaseLlm, request: LlmRequest) -> TokensNeeded:
    """Return the tokens to reserve for one attempt, or raise an `UnboundedRequest`."""
    if is_fallback_model(llm):
        return TokensNeeded(for_inner_call=tokens_needed(primary_model_of(llm), request).total)
    held = models_held_by(llm)
    metered = [each for each in held if ROUTE in vars(each)]
    if len(held) - len(metered) > 1:
        warnings.warn(
            f"a hard budget reserves for one request of {type(llm).__name__}, which holds several "
            "models: if it may call more than one, wrap each in metered_model",
            stacklevel=1,
        )
    inner = max((tokens_needed(each, request).total for each in metered), default=0)
    return TokensNeeded(_max_tokens(llm, request), inner)


def _max_tokens(llm: BaseLlm, request: LlmRequest) -> int:
    """Return the bound on the input, plus the output cap for each candidate answer."""
    config, clients = request.config, models_in(llm)
    if unknown := next(_unknown_sizes(request, clients), None):
        raise UnboundedRequest(
            f"a hard budget cannot tell the cost of a request with {unknown}, so it was not "
            "sent: leave that out, or use a budget that is not hard"
        )
    # LiteLlm can send the request's cap beside its own, and the provider may take either.
    litellm_caps = [cap for client in clients for cap in client_caps(client, litellm_only=True)]
    own = config.max_output_tokens or cap_to_add(llm, request) or max(client_caps(llm))
    choices = [client_arguments(client).get("n") or 1 for client in clients]
    output: int = max(own, *litellm_caps, 0) * max(config.candidate_count or 1, *choices)
    return _input_bytes(request, clients) + output


def _input_bytes(request: LlmRequest, clients: list[BaseLlm]) -> int:
    """Return the size of all that is sent, plus the allowances for the provider's framing."""
    size = FRAMING_OF_A_REQUEST
    for part in _parts_of(request):
        rest = part.model_dump(exclude={"text"}, exclude_none=True)
        size += FRAMING_OF_A_PART + _utf8_bytes(part.text or "")
        size += _json_bytes(rest) if rest else 0
    config = request.config
    sent_as_json: list[object] = [config.tools, config.response_schema, config.response_json_schema]
    extra_body = config.http_options and config.http_options.extra_body
    for client in clients:  # Any of a client's own settings may end up in the request.
        sent_as_json += [client_arguments(client), getattr(client, "extra_request_args", None)]
    return size + sum(_json_bytes(each) for each in (*sent_as_json, extra_body) if each)


def _json_bytes(value: object) -> int:
    """Return the size of `value` in the longest form that a chat template prints it in.

    That form is indented JSON, with every non-ASCII character escaped.
    """
    return len(json.dumps(value, indent=4, default=_as_json, skipkeys=True))


def _as_json(value: Any) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_none=True, warnings=False)
    if isinstance(value, type) or typing.get_origin(value):  # a schema for the answer
        return TypeAdapter(value).json_schema()
    return str(value)


def _parts_of(request: LlmRequest) -> Iterator[types.Part]:
    """Yield each part of the request's system instruction and messages."""
    instruction: Any = request.config.system_instruction
    given = instruction if isinstance(instruction, list) else [instruction] if instruction else []
    for item in (*given, *request.contents):
        if isinstance(item, types.Content):
            yield from item.parts or [types.Part()]
        elif isinstance(item, str | types.Part):
            yield types.Part(text=item) if isinstance(item, str) else item
        else:
            yield types.Part(file_data=types.FileData())  # Anything else counts as a file.


def _extra_bodies(request: LlmRequest, clients: list[BaseLlm]) -> Iterator[object]:
    """Yield the options that are merged into the HTTP body without the client's checks."""
    config = request.config
    body = (config.http_options and config.http_options.extra_body) or {}
    # `set_cap` in an outer call may have copied the request's cap here, which overrides nothing.
    repeats_cap = config.max_output_tokens and body.get("max_tokens") == config.max_output_tokens
    yield {name: body[name] for name in body if not (name == "max_tokens" and repeats_cap)}
    for client in clients:
        arguments = client_arguments(client)
        yield getattr(client, "extra_request_args", None)
        yield arguments.get("extra_body")
        yield {key: arguments[key] for key in ("web_search_options", "best_of") if key in arguments}


def _unknown_size_of(part: types.Part) -> str | None:
    """Describe the part if it holds anything other than text."""
    others = {name for name, value in vars(part).items() if value is not None} - _TEXTUAL_PARTS
    if others or (part.function_response and part.function_response.parts):
        return f"media or a file ({min(others, default='in a tool response')})"
    return None


def _unknown_sizes(request: LlmRequest, clients: list[BaseLlm]) -> Iterator[str]:
    """Describe each thing in the request or its clients that makes the cost unbounded."""
    yield from filter(None, map(_unknown_size_of, _parts_of(request)))
    for tool in request.config.tools or ():
        fields = vars(tool).items() if isinstance(tool, types.Tool) else [(type(tool).__name__, 1)]
        for name, value in fields:
            if value is not None and name != "function_declarations":
                yield f"a server-side tool ({name})"
    for name in ("cached_content", "continuation_token"):
        if getattr(request.config, name, None):
            yield f"content kept elsewhere ({name})"
    if getattr(request, "previous_interaction_id", None):
        yield "content kept elsewhere (previous_interaction_id)"
    for client in clients:
        for name in _LITELLM_RETRY_OPTIONS:
            if client_arguments(client).get(name):
                yield f"further attempts inside LiteLLM ({name}), which a FallbackModel could make"
    for extra in _extra_bodies(request, clients):
        for name in _keys_in(extra):
            if name.lower().replace("_", "") in _OVERRIDES:
                yield f"an override of its options ({name})"


def _keys_in(value: object) -> Iterator[str]:
    """Yield the keys of a mapping, and of the mappings nested in it."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield str(key)
            yield from _keys_in(item)

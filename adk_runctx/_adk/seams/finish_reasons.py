"""Finds the finish reasons that report a provider's failure, which ADK's clients do not pass on.

LiteLLM turns a reason that it does not know into "stop". `OpenAILlm` and `AnthropicLlm` turn it
into an unspecified one, as they do a gateway's own word for "stop". So each client's SDK is watched
for the reason as it was sent.
"""

import json
from collections import UserList
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from google.adk.models.base_llm import BaseLlm
from google.genai import types

from ..._core.error_details import is_failure_reason
from ..._core.normalize import attribute
from .. import deriving
from .lookup import Step

_failures: ContextVar[list[str]] = ContextVar("adk_runctx.failure_reasons")
_views: WeakValueDictionary[tuple[type, int], BaseLlm] = WeakValueDictionary()


@contextmanager
def collecting_failure_reasons(found: list[str]) -> Iterator[None]:
    """Add to `found` those that `OpenAILlm` and `AnthropicLlm` get. Do not yield in this block."""
    token = _failures.set(found)
    try:
        yield
    finally:
        _failures.reset(token)


class KeepsFailureReasons:
    """A mixin for a model that is or holds ADK's clients.

    A response of a `LiteLlm` that failed then has an unspecified finish reason and error code.
    """

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "llm_client":
            return _LiteLlmClient(value)
        if name == "_openai_client":
            return _with_watched_create(value, "chat", "completions")
        if name == "_get_anthropic_client":
            return partial(_anthropic_client, value)
        if name == "_delegate":  # It gives the models of a `FallbackModel`, which may be names.
            return lambda entry: _watched(value(entry))
        if type(value) is list and any(isinstance(each, BaseLlm) for each in value):
            models = _WatchedModels()
            models.data = value
            return models
        return _watched(value)


class _WatchedModels(UserList[Any]):
    """Stands for a wrapper's list of models. Whatever the wrapper changes, it changes there."""

    def __getitem__(self, index: Any) -> Any:
        return _watched(super().__getitem__(index))


def _watched(value: Any) -> Any:
    """Return a model with the mixin. A wrapper may compare its models with `is`."""
    if not isinstance(value, BaseLlm) or isinstance(value, KeepsFailureReasons):
        return value
    key = type(value), id(vars(value))
    return _views.setdefault(key, deriving.view(value, KeepsFailureReasons))


def _field(body: object, name: str) -> Any:
    return body.get(name) if isinstance(body, dict) else attribute(body, name)


def _reasons_in(body: object) -> list[str]:
    """Return the finish reasons in an answer or a chunk of OpenAI's, Anthropic's or Gemini's."""
    choices = _field(body, "choices") or _field(body, "candidates")
    holders = (body, _field(body, "delta"), *(choices if isinstance(choices, list) else ()))
    names = ("finish_reason", "finishReason", "stop_reason")
    return [reason for each in holders for name in names if (reason := _field(each, name))]


async def _anthropic_client(get_client: Step) -> Any:
    return _with_watched_create(await get_client(), "messages")


def _with_watched_create(owner: Any, *path: str) -> Any:
    """Watch the `create` method that `path` leads to. It keeps its class, which ADK checks."""
    with suppress(AttributeError, TypeError):  # A user's own client may be of any kind.
        if not path:
            return deriving.overlay(owner, {"create": partial(_create, owner.create)})
        inner = _with_watched_create(getattr(owner, path[0]), *path[1:])
        return deriving.overlay(owner, {path[0]: inner})
    return owner


async def _create(create: Step, *args: Any, **kwargs: Any) -> Any:
    response, found = await create(*args, **kwargs), _failures.get([])

    def checked(body: Any) -> Any:
        found.extend(filter(is_failure_reason, _reasons_in(body)))
        return body

    return (
        (checked(chunk) async for chunk in response) if kwargs.get("stream") else checked(response)
    )


class _LiteLlmClient:
    """Wraps a `LiteLLMClient`, and marks each choice that the provider failed to finish."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def acompletion(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("stream"):
            return _marked_chunks(await self._client.acompletion(*args, **kwargs))
        bodies: list[object] = [None]
        users_logger = kwargs.pop("logger_fn", None)

        def keep_body(details: dict[str, Any]) -> None:
            with suppress(TypeError, ValueError):
                body: Any = details.get("original_response")
                bodies.append(body if isinstance(body, dict) else json.loads(body))
            if users_logger:
                users_logger(details)

        response = await self._client.acompletion(*args, logger_fn=keep_body, **kwargs)
        return _marked(response, _reasons_in(bodies[-1]), never_finished=_is_blank(bodies[-1]))


def _is_blank(body: object) -> bool:
    """Whether an answer has neither a finish reason nor content. LiteLLM says that it stopped."""
    choices = _field(body, "choices") or _field(body, "candidates") or ()
    messages = [_field(c, "message") or _field(c, "content") for c in choices]
    messages += [body] if _field(body, "type") == "message" else []
    names = ("content", "parts", "tool_calls", "function_call", "refusal")
    has_content = any(_field(each, name) for each in messages for name in names)
    return bool(messages) and not (has_content or _reasons_in(body))


async def _marked_chunks(stream: Any) -> AsyncIterator[Any]:
    reasons: list[str] = []
    source: Any = await stream.fetch_stream() if hasattr(stream, "fetch_stream") else None
    if parse := attribute(source, "chunk_parser"):  # For Gemini and Anthropic, it drops the reason.

        def keep_reasons(chunk: Any) -> Any:
            reasons.extend(_reasons_in(chunk))
            return parse(chunk)

        source.chunk_parser = keep_reasons
    async for chunk in stream:
        yield _marked(chunk, [*reasons, attribute(stream, "received_finish_reason")])
    if attribute(stream, "chunks") == [] and not attribute(stream, "received_finish_reason"):
        raise ConnectionError("the stream was empty")  # LiteLLM has made up a normal stop for it.


def _marked(response: Any, reasons: list[str], *, never_finished: bool = False) -> Any:
    for choice in attribute(response, "choices") or ():
        native = (attribute(choice, "provider_specific_fields") or {}).get("native_finish_reason")
        has_failed = never_finished or any(map(is_failure_reason, (native, *reasons)))
        if has_failed and attribute(choice, "finish_reason"):
            choice.finish_reason = types.FinishReason.FINISH_REASON_UNSPECIFIED
    return response

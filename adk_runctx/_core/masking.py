"""Keeps the secrets in an error's text out of what is printed, logged, saved or sent.

`mask` is for a text that is known to be an error's. A conversation cannot be masked that way: a URL
with a query may be the right answer. But an agent may repeat an error that a tool gave it. So
`Secrets` collects what `mask` finds in the errors of one case, and hides only that, wherever it is.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from os import environ
from typing import Any, TypeVar
from urllib.parse import quote

from msgspec import Struct, structs

from .tool_errors import is_an_error

T = TypeVar("T")
_Span = tuple[int, int]

_MASK = "***"
_SHORTEST_SECRET = 8
_MAX_DEPTH = 64
_SECRET_NAME = re.compile("key|token|secret|passw", re.IGNORECASE)
_AFTER_A_SCHEME = re.compile(r':(?:\\*/){2}((?:(?!://)[^\s"])+)')
# A password may hold any mark. The last form is one that was cut short before its "@".
_CREDENTIALS = re.compile(
    r"[^/:\[.]*:\d+[/?#][^/=]*(?=@)|[^/:\[]*:(?!\d+[/?#]).*(?=@)|[^/?#]+(?=@)|[\w.%-]+:\d*+\w[^/]*$"
)
# Clients often name a path alone, so a query with a `name=` needs no scheme before it.
_QUERY = re.compile(r'(?<=\S)[?#]([\w.%&$\[\]-]+=[^\s"]*)')
# A query that was not encoded may go on after a space.
_LATER_PARAMETER = re.compile(r'(?<=\S)&([\w.%$\[\]-]+=[^\s"]*)')
_CLOSING_MARKS = "'`\\)]}>,.;:"
# A short word after "bearer" is prose, as in "bearer token".
_BEARER = re.compile(
    r"(?:bearer(?:\s++|%20)(?![a-z]{1,7}(?![\w~+/=-]|\.\w))|authorization\W{1,8}basic\s++)"
    r"""([^\s"'\\,;)\]}>]+)""",
    re.IGNORECASE,
)
_KEY_IN_A_QUERY = re.compile(
    r"""[?&](?:api[_-]?key|key|access[_-]?token|\w*secret|passw\w*)=([^\s"'&]{8,})""", re.IGNORECASE
)
_PARAMETER = re.compile(r"(?<![^&])([^&=]*)=([^&]+)")


def mask(text: str) -> str:
    """Mask URLs' credentials and queries, bearer tokens, and the environment's secrets."""
    kept, position = [], 0
    for start, end in sorted(_secrets_in(text)):
        if start >= position:
            kept += [text[position:start], _MASK]
        position = max(position, end)
    return "".join([*kept, text[position:]])


def _secrets_in(text: str) -> Iterator[_Span]:
    yield from _credentials_in(text)
    yield from _environment_secrets_in(text)
    patterns = _QUERY, _LATER_PARAMETER, _BEARER
    starts = [match.span(1) for pattern in patterns for match in pattern.finditer(text)]
    for url in _AFTER_A_SCHEME.finditer(text):
        if (query := text.find("?", *url.span())) >= 0:
            starts.append((query + 1, url.end()))
    for start, end in starts:
        if length := len(text[start:end].rstrip(_CLOSING_MARKS)):
            yield start, start + length


def _credentials_in(text: str) -> Iterator[_Span]:
    for url in _AFTER_A_SCHEME.finditer(text):
        if credentials := _CREDENTIALS.match(text, *url.span(1)):
            yield credentials.span()


def _environment_secrets_in(text: str) -> Iterator[_Span]:
    """Find each value, also as JSON, Python or a URL would spell it."""
    for name in filter(_SECRET_NAME.search, environ):
        if len(value := environ.get(name, "").strip()) >= _SHORTEST_SECRET:
            in_a_url = quote(value, safe="", errors="surrogateescape")
            for spelling in {value, json.dumps(value)[1:-1], repr(value)[1:-1], in_a_url}:
                if spelling in text:
                    yield from (each.span() for each in re.finditer(re.escape(spelling), text))


class Secrets:
    """The secrets in the errors of one case."""

    def __init__(self) -> None:
        self._masked: dict[str, str] = {}

    def find_in_error(self, error: object) -> None:
        """Collect from an exception, a message or a tool's error result."""
        text = _all_texts(error)
        self._collect(text, _secrets_in(text))

    def find_in_result(self, result: object) -> None:
        """Collect from a tool's result, which may hold an error's text and not say so."""
        if is_an_error(result):
            self.find_in_error(result)
        else:
            text = _all_texts(result)
            keys = (match.span(1) for match in _KEY_IN_A_QUERY.finditer(text))
            self._collect(text, (*_credentials_in(text), *_environment_secrets_in(text), *keys))

    def find_in_data(self, data: object, depth: int = 12) -> None:
        """Collect from each error result that a sampler's data holds."""
        if isinstance(data, dict) and is_an_error(data):
            self.find_in_error(data)
        elif depth and isinstance(data, dict | list | tuple):
            for each in data.values() if isinstance(data, dict) else data:
                self.find_in_data(each, depth - 1)

    def hidden_in(self, value: T) -> T:
        """Return `value`, or a copy if any text in it has one of the secrets."""
        longest_first = sorted(self._masked.items(), key=lambda pair: -len(pair[0]))

        def hide(text: str) -> str:
            for secret, masked in longest_first:
                text = text.replace(secret, masked)
            return text

        hidden: T = _with_texts(value, hide) if longest_first else value
        return hidden

    def _collect(self, text: str, spans: Iterable[_Span]) -> None:
        for start, end in spans:
            secret = text[start:end]
            # A short one could be any word, so it is hidden only beside the marks around it.
            before, after = text[start - 1], "@" * text.startswith("@", end)
            self._masked[before + secret + after] = before + _MASK + after
            # An agent may repeat a password or a key without the rest of its URL.
            keys = (
                value for name, value in _PARAMETER.findall(secret) if _SECRET_NAME.search(name)
            )
            parts = (secret, secret.partition(":")[2] if after else "", *keys)
            self._masked |= {part: _MASK for part in parts if len(part) >= _SHORTEST_SECRET}


def masked_data(data: T) -> T:
    """Hide throughout a sampler's data the secrets of the error results in it."""
    secrets = Secrets()
    secrets.find_in_data(data)
    return secrets.hidden_in(data)


def _all_texts(value: object) -> str:
    texts = [""]

    def keep(text: str) -> str:
        texts.append(text)
        return text

    _with_texts(value, keep)
    return "\n".join(texts)


def _with_texts(value: Any, change: Callable[[str], str], outer: tuple[int, ...] = ()) -> Any:
    """Apply `change` to each text in `value`, and copy only what changes.

    An object that cannot be entered is taken as its `str`, which is what is saved and shown of it.
    """
    is_too_deep = id(value) in outer or len(outer) > _MAX_DEPTH
    if value is None or isinstance(value, int | float | bytes) or is_too_deep:
        return value
    try:
        if isinstance(value, dict):
            items = value
        elif isinstance(value, list | tuple):
            items = dict(enumerate(value))
        elif isinstance(value, Struct):
            items = structs.asdict(value)
        elif hasattr(value, "model_copy"):
            items = vars(value)
        else:
            text = str(value)
            return value if (new_text := change(text)) == text else new_text
    except Exception:  # A tool may return anything.
        return value
    pairs = ((key, _with_texts(item, change, (*outer, id(value)))) for key, item in items.items())
    if not (changed := {key: item for key, item in pairs if item is not items[key]}):
        return value
    if isinstance(value, dict):
        return {**value, **changed}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)((items | changed).values())
    if isinstance(value, Struct):
        return structs.replace(value, **changed)
    return value.model_copy(update=changed)

"""Reads chat messages in OpenAI's or Gemini's form. A `ValueError` says what is wrong."""

import re
from typing import Any, NamedTuple

from .cells import parsed, text_of

THE_AGENT = "?"
"""Goes before an author that means the agent under test, whose name is not known yet."""
_AGENT_ROLES = ("model", "assistant", "agent")
_AUTHORS = {
    **dict.fromkeys(("user", "example_user"), "user"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys((*_AGENT_ROLES, "example_assistant", "tool", "function"), "model"),
}
_START_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"]role['"]\s*:\s*['"](user|system)['"]""")
_DATA_URL = re.compile(r"data:([\w/.+-]+);base64,(.*)", re.DOTALL)
_EXAMPLE = 'must be a JSON list of messages such as [{"role": "user", "content": "Hello"}]'

Part = dict[str, Any]


class Message(NamedTuple):
    """`author` is "user", "system", "model" or an agent's name. The parts are in Gemini's form."""

    author: str
    parts: list[Part]
    is_an_example: bool

    @property
    def text(self) -> str:
        return "".join(part.get("text") or "" for part in self.parts if not part.get("thought"))

    def as_content(self) -> Any:
        return self.text if [*map(list, self.parts)] == [["text"]] else {"parts": self.parts}

    def as_event(self) -> dict[str, Any]:
        role = "user" if self.author == "user" or has_tool_results(self.parts) else "model"
        return marked({"author": self.author, "content": {"role": role, "parts": self.parts}})


class Chat(NamedTuple):
    """A list of messages, divided at the one that the agent must answer."""

    earlier: list[Message]
    """The history, and all the system messages."""
    question: Message
    answer: str
    tool_calls: list[dict[str, Any]]


def chat_in(cell: Any, *, must_be_one: bool) -> Chat | None:
    """Return `None` for a cell that holds anything but messages."""
    if isinstance(items := parsed(cell), dict) and items.keys() == {"messages"}:
        items = items["messages"]
    if isinstance(items, str) and _START_OF_MESSAGES.match(items):
        raise ValueError(_EXAMPLE)
    if not isinstance(items, list) or not (must_be_one or any(map(_is_a_message, items))):
        return None
    messages = messages_in(items)
    last = {each.author: index for index, each in enumerate(messages) if not each.is_an_example}
    asked = last.get("user", last.get("system"))
    if asked is None or not messages[asked].parts:
        raise ValueError("has no user message for the agent to answer")
    earlier, replies = messages[:asked], list[Message]()
    for each in messages[asked + 1 :]:
        (earlier if each.is_an_example or each.author == "system" else replies).append(each)
    found = (p.get("function_call") or p.get("functionCall") for m in replies for p in m.parts)
    calls = list(map(_expected_call, filter(None, found)))
    return Chat(earlier, messages[asked], replies[-1].text if replies else "", calls)


def messages_in(cell: Any) -> list[Message]:
    if not isinstance(items := parsed(cell), list):
        raise ValueError(_EXAMPLE)
    names_of_calls: dict[str, str] = {}
    try:
        return [_message(item, names_of_calls) for item in items]
    except (AttributeError, KeyError, TypeError):
        raise ValueError(_EXAMPLE) from None


def marked(event: dict[str, Any]) -> dict[str, Any]:
    author = event["author"]
    return event | {"author": THE_AGENT + author} if author in _AGENT_ROLES else event


def parts_of(cell: Any) -> list[Part]:
    """Return the parts of a `Content` as JSON data. Any other cell is one text."""
    match cell:
        case {"parts": list(parts)} if all(isinstance(part, dict) for part in parts):
            return parts
    return [{"text": text_of(cell)}]


def has_tool_results(parts: list[Part]) -> bool:
    return any(p.get("function_response", p.get("functionResponse")) is not None for p in parts)


def _is_a_message(item: object) -> bool:
    match item:
        case {"role": str(role), "content": _} | {"role": str(role), "parts": _}:
            return role.strip().lower() in _AUTHORS
    return False


def _message(item: dict[str, Any], names_of_calls: dict[str, str]) -> Message:
    # agents-cli puts Gemini's message under `content`, beside its author.
    body = item["content"] if isinstance(item.get("content"), dict) else item
    is_an_example = item.get("name") in ("example_user", "example_assistant")
    role = item["name"] if is_an_example else item.get("role") or item.get("author") or body["role"]
    if not (author := _AUTHORS.get(kind := role.strip().lower(), item.get("author"))):
        raise ValueError(f"has the role {role!r}: write system, user, assistant or tool")
    content = body["parts"] if "parts" in body or body is not item else body.get("content")
    if kind in ("tool", "function") and "parts" not in body:
        call_id, result = item.get("tool_call_id"), parsed(content, as_python=False)
        response = result if isinstance(result, dict) else {"result": content}
        name = item.get("name") or names_of_calls[item["tool_call_id"]]
        content = [{"function_response": {"id": call_id, "name": name, "response": response}}]
    pieces = content if isinstance(content, list) else [content]
    parts = [_part(each) for each in pieces if each is not None and text_of(each).strip()]
    for call in item.get("tool_calls") or filter(None, [item.get("function_call")]):
        parts.append({"function_call": (made := _call(call))})
        names_of_calls[made["id"]] = made["name"]
    if author == "system" and not all("text" in part for part in parts):
        raise ValueError("has a system message that is not text")
    return Message("model" if has_tool_results(parts) else author, parts, is_an_example)


def _part(piece: Any) -> Part:
    match piece:
        case {"type": _, "text": str(text)}:
            return {"text": text}
        case {"image_url": {"url": str(url)}} if data := _DATA_URL.fullmatch(url):
            return {"inline_data": {"mime_type": data[1], "data": data[2]}}
        case {"type": kind}:
            raise ValueError(
                f"has a part of the type {kind!r}: give text, an image as a data: URL, or "
                "Gemini's parts"
            )
        case {"text": text} if not isinstance(text, str | None):
            raise TypeError
    return piece if isinstance(piece, dict) else {"text": text_of(piece)}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    args = parsed(function.get("arguments", function.get("args")) or {})
    named = {"name": function.get("name") or function.get("function"), "args": args}
    return {"id": call.get("id"), **_expected_call(named)}


def _expected_call(call: Any) -> dict[str, Any]:
    match call:
        case {"name": str(name)} if name and isinstance(args := call.get("args") or {}, dict):
            return {"name": name, "args": args}
    raise ValueError("has a tool call with no name, or whose arguments are not a JSON object")

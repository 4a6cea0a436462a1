"""Says what was probably meant by a model name that ADK does not know."""

from __future__ import annotations

import difflib
import importlib.util
import re
from contextlib import suppress

from google.adk.models.registry import LLMRegistry

from .._adk.seams.clients import model_name_patterns

_ADKS_MESSAGE = re.compile(r"Model (.*) not found\.")
_NEEDS_A_PACKAGE = re.compile(r"claude-|gpt-|o\d+-")
_END_OF_A_WORD = re.compile(r"[^A-Za-z_]")


def advice_on_an_unknown_model(error: BaseException) -> str | None:
    """Return `None` for any other error, and where ADK is right to say "install a package"."""
    if not (match := _ADKS_MESSAGE.match(str(error))):
        return None
    name = match[1]
    if _NEEDS_A_PACKAGE.match(name) or ("/" in name and not importlib.util.find_spec("litellm")):
        return None
    if meant := _nearest_known_name(name):
        return f"Model {name} not found; did you mean {meant!r}?"
    return (
        f"Model {name} not found; a name looks like 'gemini-2.5-flash' or, with LiteLLM, "
        "like 'openai/gpt-4o'"
    )


def _nearest_known_name(name: str) -> str | None:
    """ADK knows a model by how its name begins, so that is where the mistake is."""
    name = name.strip()
    word: str = _END_OF_A_WORD.split(name)[0]
    known: set[str] = {_END_OF_A_WORD.split(pattern)[0] for pattern in model_name_patterns()}
    for close in difflib.get_close_matches(word.lower()[:200], known):
        with suppress(ValueError):
            LLMRegistry.resolve(candidate := close + name.removeprefix(word))
            return candidate
    return None

"""Finds a private name of ADK's, or says that the installed ADK lacks it."""

import functools
import importlib
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import google.adk

from ..._core.errors import SafeToQuoteError

Step = Callable[..., Awaitable[Any]]


class UnsupportedAdkError(SafeToQuoteError):
    """The installed ADK lacks a private name that we rely on."""


def require_attribute(owner: object, name: str) -> Any:
    """Return `getattr(owner, name)`, or raise `UnsupportedAdkError` if it is missing."""
    try:
        return getattr(owner, name)
    except AttributeError:
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        raise _unsupported_error(f"{owner_name}.{name}") from None


def _unsupported_error(name: str) -> UnsupportedAdkError:
    return UnsupportedAdkError(
        f"google-adk {google.adk.__version__} has no {name}, which adk-runctx relies on: "
        "install a google-adk in the range that adk-runctx requires"
    )


@functools.cache
def adk_module(name: str) -> Any:
    """Import `google.adk.<name>`, or raise `UnsupportedAdkError` if this ADK lacks it."""
    try:
        return importlib.import_module(f"google.adk.{name}")
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("google.adk"):
            raise
        raise _unsupported_error(name) from error


def is_adk_instance(value: object, module: str, class_name: str) -> bool:
    """`isinstance` for a class of ADK's, without importing its module, which may need an extra.

    If the module has not been imported, nothing can be an instance of its classes.
    """
    return isinstance(value, getattr(sys.modules.get(f"google.adk.{module}"), class_name, ()))

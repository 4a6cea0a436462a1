"""The names of a job's files, and the version check that its JSON formats share."""

import json
from pathlib import Path
from typing import Any

import msgspec

from .._core.errors import BadInput
from .._record.receipt import Receipt
from .._runtime.text_files import read_json

FORMAT_VERSION = 1
RECEIPT = "receipt.json"
JOURNAL = "calls.jsonl"
SCORES = "scores.json"
SAVED_WORK = "saved_work.sqlite"
BEST_PROMPT = "best_prompt.txt"
BEST_SKILLS = "best_skills.json"
BEST_PROMPTS = "best_prompts"
GITIGNORE = ".gitignore"
JOB_FILES = (RECEIPT, JOURNAL, SCORES, SAVED_WORK, BEST_PROMPT, BEST_SKILLS, BEST_PROMPTS)

RECIPE = "the recipe of the digests"
THE_TEST = "the test"
"""The name of the one digest that a job may gain between runs. After that it may not change."""


class NewerFormat(BadInput):
    """A file was written by a later adk-runctx."""

    def __init__(self, source: str, version: int) -> None:
        super().__init__(
            f"{source} has format_version {version}, and this adk-runctx reads up to "
            f"{FORMAT_VERSION}: upgrade adk-runctx"
        )


def convert(data: Any, shape: Any, source: str) -> Any:
    """Check parsed JSON against one of the formats. The version is checked before all else."""
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise BadInput(f"{source} has no valid format_version")
    if version > FORMAT_VERSION:
        raise NewerFormat(source, version)
    try:
        return msgspec.convert(data, shape)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise BadInput(f"{source} is damaged: {error}") from error


def read_receipt(folder: Path) -> Receipt:
    receipt: Receipt = convert(read_json(folder / RECEIPT), Receipt, str(folder / RECEIPT))
    return receipt


def as_json(value: object, *, indent: int | None = 2) -> bytes:
    """Encode a file. Unlike msgspec's encoder, this takes half of a surrogate pair too."""
    return json.dumps(msgspec.to_builtins(value), indent=indent).encode() + b"\n"

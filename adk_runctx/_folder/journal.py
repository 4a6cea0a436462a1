"""`calls.jsonl`: a line as each call starts and as it settles, over all the runs of a folder."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import get_args

import msgspec
from msgspec import Struct

from .._core.errors import BadInput
from .._core.observer_events import CallSettled
from .._core.usage import charge_for
from .._core.values import ModelCallEvent, RunStatus
from .._record.receipt import Savings
from .._runtime.files import write_atomically
from .._runtime.text_files import open_text, parse_json
from .formats import FORMAT_VERSION, convert

MAX_LINE_CHARACTERS = 65_536


class _Line(Struct, frozen=True, kw_only=True):
    """What every line has. `docs/formats.md` describes each type."""

    format_version: int = FORMAT_VERSION


class RunStartedLine(_Line, frozen=True, kw_only=True, tag="run_started"):
    is_estimate: bool = False


class CallStartedLine(_Line, frozen=True, kw_only=True, tag="call_started"):
    call: ModelCallEvent
    reserved_tokens: int = 0
    estimated_tokens: int = 0


class TokensHeldLine(_Line, frozen=True, kw_only=True, tag="tokens_held"):
    sequence: int
    reserved_tokens: int


class CallSettledLine(_Line, frozen=True, kw_only=True, tag="call_settled"):
    call: ModelCallEvent
    charged_tokens: int | None = None  # If it is missing, `charge` works it out.
    usage_is_lower_bound: bool = False
    reserved_tokens: int = 0
    estimated_tokens: int = 0

    @classmethod
    def of(cls, record: CallSettled, estimated_tokens: int) -> "CallSettledLine":
        return cls(
            call=record.call,
            charged_tokens=record.charged_tokens,
            usage_is_lower_bound=record.usage_is_lower_bound,
            reserved_tokens=record.reserved_tokens,
            estimated_tokens=estimated_tokens,
        )

    @property
    def charge(self) -> int:
        call = self.call
        reported = charge_for(call.prompt_tokens, call.output_tokens, call.total_tokens)
        return self.charged_tokens or reported


class CallsLostLine(_Line, frozen=True, kw_only=True, tag="calls_lost"):
    calls: int
    tokens: int


class RunEndedLine(_Line, frozen=True, kw_only=True, tag="run_ended"):
    run_status: RunStatus | None
    why: str
    retries: int = 0
    judge_calls_saved: Savings = Savings()


JournalLine = (
    RunStartedLine
    | CallStartedLine
    | TokensHeldLine
    | CallSettledLine
    | CallsLostLine
    | RunEndedLine
)
_decode = msgspec.json.Decoder(JournalLine).decode
_TYPES = [shape.__struct_config__.tag for shape in get_args(JournalLine)]


def read_journal(
    path: Path, on_torn_end: Callable[[], object] = lambda: None
) -> Iterator[JournalLine]:
    """Yield the lines. A kill can tear the last one, which is skipped. Other damage is an error."""
    return (line for _, line in _intact_lines(path, on_torn_end) if line is not None)


def _intact_lines(
    path: Path, on_torn_end: Callable[[], object] = lambda: None
) -> Iterator[tuple[str, JournalLine | None]]:
    """Yield each line's text and its parsed form, which is `None` for an unknown type."""
    torn: BadInput | None = None
    with open_text(path, errors="replace") as file:  # a tear can split a character
        for number in itertools.count(1):
            text = file.readline(MAX_LINE_CHARACTERS + 1)
            if not text:
                break
            if len(text) > MAX_LINE_CHARACTERS:
                limit = f"the limit of {MAX_LINE_CHARACTERS} characters"
                raise BadInput(f"{path} line {number} is over {limit}")
            if not text.strip():
                continue
            if torn is not None:
                raise torn
            if line := _parse_quickly(text):
                yield text, line
                continue
            try:
                data = parse_json(text, f"{path} line {number}")
            except BadInput as problem:
                torn = problem
            else:
                shape = _Line if _has_unknown_type(data) else JournalLine
                line = convert(data, shape, f"{path} line {number}")
                yield text, None if shape is _Line else line
    if torn is not None:
        on_torn_end()


def _has_unknown_type(data: object) -> bool:
    kind = data.get("type") if isinstance(data, dict) else None
    return isinstance(kind, str) and kind not in _TYPES


def _parse_quickly(text: str) -> JournalLine | None:
    """Parse a valid line of today's format, many times faster than `parse_json` and `convert`."""
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        line: JournalLine = _decode(text)
        if line.format_version == FORMAT_VERSION:
            return line
    return None


class JournalWriter:
    """Appends whole lines. Each goes to the operating system at once, so it survives a kill."""

    def __init__(self, path: Path, *, is_torn: bool) -> None:
        _repair_end(path, is_torn)
        self._file = path.open("ab", buffering=0)
        self._size = self._file.tell()

    def append(self, line: JournalLine) -> None:
        """Append a line. After an `OSError`, no part of it is in the file."""
        data = msgspec.json.encode(line) + b"\n"
        try:
            written = 0
            while written < len(data):  # A disk that fills up takes a part, and only then fails.
                written += self._file.write(data[written:])
        except OSError:
            os.ftruncate(self._file.fileno(), self._size)
            raise
        self._size += len(data)

    def close(self) -> None:
        self._file.close()


def _repair_end(path: Path, is_torn: bool) -> None:
    """Rewrite the file if a kill tore its last line, or an editor changed its encoding."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb") as file:
        starts_plain = file.read(2) == b'{"'
        file.seek(-1, os.SEEK_END)
        if starts_plain and file.read() == b"\n" and not is_torn:
            return
    write_atomically(path, "".join(f"{text.strip()}\n" for text, _ in _intact_lines(path)).encode())

"""`calls.jsonl`: a line as each call starts and as it settles, over all the runs of a folder."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import get_args

import msgspec
from msgspec import Struct

from ..._core.errors import BadInput
from ..._core.observer_events import CallSettled
from ..._core.usage import charge_for
from ..._core.values import ModelCallEvent, RunStatus
from ..._runtime.files import write_atomically
from ..receipt import Savings
from ..text_files import open_text, parse_json
from .formats import FORMAT_VERSION, convert

MAX_LINE_CHARACTERS = 65_536


class _Line(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION


class RunStartedLine(_Line, frozen=True, kw_only=True, tag="run_started"):
    is_estimate: bool = False


class CallStartedLine(_Line, frozen=True, kw_only=True, tag="call_started"):
    call: ModelCallEvent
    reserved_tokens: int = 0


class TokensHeldLine(_Line, frozen=True, kw_only=True, tag="tokens_held"):
    sequence: int
    reserved_tokens: int


class CallSettledLine(_Line, frozen=True, kw_only=True, tag="call_settled"):
    call: ModelCallEvent
    charged_tokens: int | None = None  # The earliest journals have neither of these.
    usage_is_lower_bound: bool = False
    reserved_tokens: int = 0

    @classmethod
    def of(cls, record: CallSettled) -> "CallSettledLine":
        return cls(
            call=record.call,
            charged_tokens=record.charged_tokens,
            usage_is_lower_bound=record.usage_is_lower_bound,
            reserved_tokens=record.reserved_tokens,
        )

    @property
    def charge(self) -> int:
        call = self.call
        reported = charge_for(call.prompt_tokens, call.output_tokens, call.total_tokens)
        return self.charged_tokens or reported


class RunEndedLine(_Line, frozen=True, kw_only=True, tag="run_ended"):
    run_status: RunStatus | None
    why: str
    retries: int = 0
    judge_calls_saved: Savings = Savings()


JournalLine = RunStartedLine | CallStartedLine | TokensHeldLine | CallSettledLine | RunEndedLine
_decode = msgspec.json.Decoder(JournalLine).decode
_TYPES = [shape.__struct_config__.tag for shape in get_args(JournalLine)]


def read_journal(
    path: Path, on_torn_end: Callable[[], object] = lambda: None
) -> Iterator[JournalLine]:
    """Only the last line can have been cut short. It is left out, and other damage is an error."""
    return (line for _, line in _whole_lines(path, on_torn_end) if line is not None)


def _whole_lines(
    path: Path, on_torn_end: Callable[[], object] = lambda: None
) -> Iterator[tuple[str, JournalLine | None]]:
    """Yield each line's text and meaning. One of a type that we do not know has no meaning."""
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
            if line := _ordinary_line(text):
                yield text, line
                continue
            try:
                data = parse_json(text, f"{path} line {number}")
            except BadInput as problem:
                torn = problem
            else:
                shape = _Line if _is_of_another_type(data) else JournalLine
                line = convert(data, shape, f"{path} line {number}")
                yield text, None if shape is _Line else line
    if torn is not None:
        on_torn_end()


def _is_of_another_type(data: object) -> bool:
    kind = data.get("type") if isinstance(data, dict) else None
    return isinstance(kind, str) and kind not in _TYPES


def _ordinary_line(text: str) -> JournalLine | None:
    """Many times quicker than the way that can say what is wrong with a line."""
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        line: JournalLine = _decode(text)
        if line.format_version == FORMAT_VERSION:
            return line
    return None


class JournalWriter:
    """Appends whole lines. Each goes to the operating system at once, and so outlives a kill."""

    def __init__(self, path: Path) -> None:
        _mend_end(path)
        self._file = path.open("ab", buffering=0)
        self._size = self._file.tell()

    def append(self, line: JournalLine) -> None:
        """After an `OSError`, no part of the line is in the file."""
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


def _mend_end(path: Path) -> None:
    """Make the file fit to append to, after a kill or an editor left it in another state."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb") as file:
        starts_plain = file.read(2) == b'{"'
        file.seek(-1, os.SEEK_END)
        if starts_plain and file.read() == b"\n":
            return
    write_atomically(path, "".join(f"{text.strip()}\n" for text, _ in _whole_lines(path)).encode())

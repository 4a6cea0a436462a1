"""Reads what each row asks and expects. A row is a table's, or a JSON object."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from .._core.errors import BadInput
from .cells import answers_in, is_blank, lettered, parsed, state_in, tool_calls_in
from .columns import (
    CHOICES,
    Columns,
    find_columns,
    flag,
    matches,
    plain,
    refuse_parts_of_the_question,
)
from .messages import Chat, Message, chat_in, messages_in, parts_of
from .tables import Rows

T = TypeVar("T")


class Row(Struct):
    """One case, whatever form it was written in. `None` means that the row does not say."""

    number: int
    written: dict[str, Any]
    """All the columns, as the file has them."""
    input: Any = None
    """A text, a `Content` as JSON data, or other JSON data that is sent as text."""
    system: Sequence[str] = ()
    """The system messages that go before the input."""
    history: Sequence[dict[str, Any]] = ()
    """The `author` and `content` of each earlier event."""
    expected: Any = None
    cells: Sequence[str] = ()
    """The columns that make up `expected`, if there are several."""
    any_of: Sequence[str] = ()
    tools: list[dict[str, Any]] | None = None
    state: dict[str, Any] | None = None
    rubric: Any = None
    id: Any = None
    split: Any = None


class Table(NamedTuple):
    """The rows of a file that are not blank, and what was made of its columns."""

    path: Path
    columns: Columns
    rows: list[Row]
    ignored: list[str]
    notes: list[str]
    unreadable: str = ""
    """What is wrong with the first cell of an ignored column that cannot be read."""


def table_of_rows(
    rows: Rows, chosen: Columns, path: Path, header: Sequence[str] = (), own: Columns | None = None
) -> Table:
    """Without a `header`, the rows' keys are the columns. `own` are those that a format fixes."""
    if not rows:
        raise BadInput(f"{path} has no cases")
    names = header or list({key: None for row in rows.values() for key in row})
    columns = find_columns(names, (own or {}) | chosen, path)
    used = {name for each in columns.values() for name in each}
    ignored = [name for name in dict.fromkeys(names) if name not in used]
    if "input" not in chosen:
        refuse_parts_of_the_question(ignored, columns["input"], path)
    reader = _RowReader(path, names, columns, chosen, in_a_table=bool(header))
    filled = [
        reader.read(number, row)
        for number, row in rows.items()
        if (row and not header) or not all(is_blank(row.get(name)) for name in used)
    ]
    return Table(path, columns, filled, ignored, _drop_shared_system_messages(filled, path))


def _drop_shared_system_messages(rows: list[Row], path: Path) -> list[str]:
    """Return a note for the plan, if there are any."""
    if not rows or not (shared := set(rows[0].system).intersection(*(r.system for r in rows))):
        return []
    for row in rows:
        row.system = [text for text in row.system if text not in shared]
    return [
        f"The system message that every case of {path.name} has is left out: the agent's "
        "instruction takes its place."
    ]


class _RowReader:
    def __init__(
        self, path: Path, names: Sequence[str], columns: Columns, chosen: Columns, in_a_table: bool
    ) -> None:
        self._path, self._columns, self._in_a_table = path, columns, in_a_table
        self._unwanted = {role for role, each in chosen.items() if not each}
        # A field is spelled as the user gave it, since a header is often in another letter case.
        self._fields = dict(
            zip(chosen.get("expected", ()), columns.get("expected", ()), strict=False)
        )
        self._inputs = {name: plain(name) for name in columns["input"]}
        # With no such column to ignore, `history=` says that a text is never a conversation.
        self._texts_stay_texts = "history" in self._unwanted and "history" not in matches(names, {})

    def read(self, number: int, written: dict[str, Any]) -> Row:
        row = Row(number, written)
        row.rubric, row.id, row.split = (self._one(row, role) for role in ("rubric", "id", "split"))
        row.state = self._one(row, "state", state_in)
        row.tools = self._one(row, "tools", tool_calls_in)
        self._read_expected(row)
        earlier: list[Message] = self._one(row, "history", messages_in) or []
        if chat := self._read_input(row):
            earlier += chat.earlier
            if row.expected is None and chat.answer.strip() and "expected" not in self._unwanted:
                row.expected = chat.answer
            if row.tools is None and chat.tool_calls and "tools" not in self._unwanted:
                row.tools = chat.tool_calls
        if earlier := [each for each in earlier if each.parts]:
            row.system = [each.text for each in earlier if each.author == "system"]
            row.history = [each.as_event() for each in earlier if each.author != "system"]
        return row

    def _read_expected(self, row: Row) -> None:
        value: Callable[[Any], Any] = parsed if self._in_a_table else lambda cell: cell
        if len(self._columns.get("expected", ())) > 1:
            cells = {key: row.written.get(name, "") for key, name in self._fields.items()}
            if not all(map(is_blank, cells.values())):  # JSON's null is a value, unlike a blank.
                row.cells = list(cells)
                row.expected = {
                    n: value(c) if c is None or not is_blank(c) else "" for n, c in cells.items()
                }
        elif answers := self._one(row, "any_of", partial(answers_in, in_a_table=self._in_a_table)):
            row.expected, row.any_of = self._one(row, "any_of", value), answers
        else:
            row.expected = self._one(row, "expected")

    def _read_input(self, row: Row) -> Chat | None:
        """Return the messages, if an input holds any."""
        cells = {n: row.written[n] for n in self._inputs if not is_blank(row.written.get(n))}
        if not cells:
            raise BadInput(
                f"{self._path}: row {row.number} has no {self._columns['input'][0]!r}: fill it, or "
                "delete the row"
            )
        chat = None
        for name, cell in cells.items():
            if not (self._texts_stay_texts and isinstance(cell, str)):
                read = partial(chat_in, must_be_one=self._inputs[name] == "messages")
                if chat := self._read(row, "input", name, read):
                    cells[name] = chat.question.as_content()
                    break
        row.input = self._together(row, cells) if len(self._inputs) > 1 else cells[name]
        return chat

    def _together(self, row: Row, cells: dict[str, Any]) -> Any:
        """Put each input under its name. Images and the like follow the text."""
        sections, media = [], []
        for name, cell in cells.items():
            are_choices = self._inputs[name] in CHOICES
            parts = parts_of(self._read(row, "input", name, lettered) if are_choices else cell)
            sections.append("\n".join([f"{name}:", *(p["text"] for p in parts if p.get("text"))]))
            media += [part for part in parts if not part.get("text")]
        text = "\n\n".join(sections)
        return {"parts": [{"text": text}, *media]} if media else text

    def _one(self, row: Row, role: str, read: Callable[[Any], Any] = lambda cell: cell) -> Any:
        if role not in self._columns or is_blank(row.written.get(name := self._columns[role][0])):
            return None
        return self._read(row, role, name, read)

    def _read(self, row: Row, role: str, name: str, read: Callable[[Any], T]) -> T:
        try:
            return read(row.written[name])
        except ValueError as error:
            advice = {
                "input": "",
                "any_of": f". If the whole cell is one answer, pass {flag('expected', name)}",
            }.get(role, f". To ignore the column, pass --column {role}=")
            raise BadInput(f"{self._path}: row {row.number}: {name!r} {error}{advice}") from None

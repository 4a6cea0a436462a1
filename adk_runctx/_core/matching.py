"""Compares an answer with an expected one by value: as a number, as JSON data or as a text.

The comparison is not symmetric. An answer may add quotes, emphasis or a code fence around the
expected answer, but may not leave out those that the expected answer has.

`cells` names the fields of an expected object that were cells of a table. A cell has no type, so it
equals any value that it spells. A blank one equals a field that is null, empty or absent.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(r"[-+]?(?=\.?\d)(0|[1-9]\d{0,2}(,\d{3})+|[1-9]\d*)?(\.\d+)?", re.ASCII)
_FENCE = re.compile(r"(```+|~~~+)(?:[\w+-]*[ \t]*\r?\n|json\b)?(.+?)\1", re.DOTALL | re.IGNORECASE)
_SPACE = re.compile(r"\r\n|\s")
_WORD = re.compile(r"\w+(?:[-.,'/]\w+)*")
_WORDS_OF_ANOTHER_ANSWER = 3
_PAIRS = "\"\" '' `` ** __ “” ‘’ „“ „” ‚‘ ”” «» »« ‹› 「」 『』".split()  # noqa: RUF001, SIM905
_STOP_NAMES = ("FULL STOP", "DANDA", "KHMER SIGN KHAN", "MYANMAR SIGN SECTION", "TIBETAN MARK SHAD")
_MOST_LAYERS = 8
_MOST_LABELS, _LONGEST_LABEL, _MOST_WORDS_IN_A_LABEL = 20, 60, 5
_LEAST_ROUND_NUMBER = 1000


def is_equal(answer: str, expected: str, cells: Collection[str] = ()) -> bool:
    if (data := _data_in(expected)) is not None:
        return _is_same_data(_data_in(answer), data, cells)
    return value_of(expected) in map(value_of, _layers_of(answer))


def has_other_words(answer: str, expected: str) -> bool:
    """Whether the answer has the expected one among other words, or is a far longer text."""
    given, wanted = (_WORD.findall(text.casefold()) for text in (answer, expected))
    holds_it = bool(wanted) and f" {' '.join(wanted)} " in f" {' '.join(given)} "
    return len(given) > (len(wanted) if holds_it else 2 * len(wanted) + _WORDS_OF_ANOTHER_ANSWER)


def written_out(value: object) -> str | None:
    """Write a float with no exponent, since `1e-05` would be compared as a text."""
    return f"{Decimal(repr(value)):f}" if isinstance(value, float) else None


def object_in(text: str) -> dict[str, Any] | None:
    """Return the JSON object that the whole text is, if it is one."""
    return data if isinstance(data := _data_in(text), dict) else None


def with_typed_cells(expected: str, cells: Collection[str]) -> str:
    """Write an expected object as an agent would: a blank cell as null, and a number bare."""

    def typed(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        with suppress(ValueError, RecursionError):
            value = json.loads(cell.lower() or "null", parse_constant=str.upper)
            if isinstance(value, int | float | None) and json.dumps(value) == (
                cell.lower() or "null"
            ):
                return value
        return cell

    if not cells:
        return expected
    return json.dumps({k: typed(v) for k, v in json.loads(expected).items()}, ensure_ascii=False)


def wrong_fields(
    answer: dict[str, Any], expected: dict[str, Any], cells: Collection[str] = ()
) -> list[str]:
    """Return the expected fields that the answer lacks, or has with another value."""

    def is_right(name: str) -> bool:
        if name in cells and expected[name] == "" and answer.get(name) in (None, [], {}):
            return True
        compare = _spells if name in cells else _is_same_data
        return name in answer and compare(answer[name], expected[name])

    return [name for name in expected if not is_right(name)]


def labels_among(expected_answers: Iterable[str]) -> list[str]:
    """Return the distinct answers if they are few and short, and most of them repeat."""
    labels: dict[object, str] = {}
    counts = Counter[object]()
    for text, count in Counter(expected_answers).items():
        labels.setdefault(value := value_of(text), text)
        counts[value] += count
        is_long = len(text.strip()) > _LONGEST_LABEL or len(text.split()) > _MOST_WORDS_IN_A_LABEL
        if is_long or len(labels) > _MOST_LABELS:
            return []
    repeated = sum(count > 1 for count in counts.values())
    return sorted(labels.values()) if repeated > len(labels) / 2 else []


def verdict_by_value(
    answer: str, expected: Collection[str], labels: Iterable[str], cells: Collection[str] = ()
) -> bool | None:
    """Say whether the answer is one of those expected, or `None` if only a judge can tell."""
    if any(is_equal(answer, each, cells) for each in expected):
        return True
    if any(is_equal(answer, label) for label in labels):
        return False
    given = _number_in(answer)
    return False if all(_are_apart(given, _number_in(each)) for each in expected) else None


def _are_apart(one: Decimal | None, other: Decimal | None) -> bool:
    """Whether both are numbers, and neither is the other rounded."""
    if one is None or other is None:
        return False
    return abs(Fraction(one) - Fraction(other)) > max(_precision_of(one), _precision_of(other)) / 2


def _precision_of(number: Decimal) -> Fraction:
    """Return the unit of the last digit. A large number's final zeros may come from rounding."""
    whole, _, decimals = f"{number:f}".partition(".")
    if decimals or number.copy_abs() < _LEAST_ROUND_NUMBER:
        return Fraction(1, 10 ** len(decimals))
    return Fraction(10 ** (len(whole) - len(whole.rstrip("0"))))


def _number_in(text: str) -> Decimal | None:
    values = map(value_of, _layers_of(text))
    return next((value for value in values if isinstance(value, Decimal)), None)


def value_of(text: str) -> Decimal | str:
    """Return the number that a text spells, or else the text in one normal form."""
    text = _without_full_stop(text)
    if _NUMBER.fullmatch(digits := text.replace("\N{MINUS SIGN}", "-")):
        return Decimal(digits.replace(",", ""))
    folded = unicodedata.normalize("NFD", _SPACE.sub(" ", text)).casefold()
    return unicodedata.normalize("NFC", folded)


def _without_full_stop(text: str) -> str:
    """Strip a text, and drop its final full stop. An ellipsis and a lone stop stay."""
    text = text.strip()
    has_one = len(text) > 1 and _is_a_full_stop(text[-1]) and not _is_a_full_stop(text[-2])
    return text[:-1].rstrip() if has_one else text


def _is_a_full_stop(character: str) -> bool:
    is_punctuation = unicodedata.category(character) == "Po"
    return is_punctuation and unicodedata.name(character).endswith(_STOP_NAMES)


def _layers_of(text: str) -> Iterator[str]:
    """Yield the text, and then what is inside each fence or pair of marks that encloses it."""
    for _ in range(_MOST_LAYERS):
        yield text
        text = _without_full_stop(text)
        if fenced := _FENCE.fullmatch(text):
            text = fenced[2]
        elif text[:1] + text[-1:] in _PAIRS and text.strip(text[0] + text[-1]):
            text = text[1:-1]
        else:
            return


def _data_in(text: str) -> Any:
    """Return the JSON object or list that a text is, or else `None`."""
    *_, inner = _layers_of(text)
    if not (inner := _without_full_stop(inner)).startswith(("{", "[")):
        return None
    try:
        return json.loads(inner, parse_float=Decimal, parse_int=Decimal, object_pairs_hook=_object)
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return fields


def _is_same_data(answer: Any, expected: Any, cells: Collection[str] = ()) -> bool:
    if type(answer) is not type(expected):
        return False
    if isinstance(expected, dict):
        return answer.keys() <= expected.keys() and not wrong_fields(answer, expected, cells)
    if isinstance(expected, list):
        return len(answer) == len(expected) and all(map(_is_same_data, answer, expected))
    if isinstance(expected, str):
        return is_equal(answer, expected)
    return answer is expected or bool(answer == expected)  # Every NaN that `json` reads is one.


def _spells(answer: Any, cell: Any) -> bool:
    if isinstance(answer, dict | list) or type(answer) is type(cell) is Decimal:
        return _is_same_data(answer, _data_in(cell) if isinstance(cell, str) else cell)
    if isinstance(cell, Decimal):
        return isinstance(answer, str) and _number_in(answer) == cell
    if isinstance(cell, str) and isinstance(answer, Decimal | None):
        # A number is never written out here, since its exponent may be huge.
        as_json = _data_in(f"[{cell.lower()}]")
        return answer == value_of(cell) or _is_same_data([answer], as_json)
    return is_equal(*("" if each is None else str(each) for each in (answer, cell)))

"""Finds the prohibitions in a prompt, and puts back those that a rewrite has dropped.

A prohibition is a sentence or a list item that starts with "Never", "Do not" or "Don't", or that
holds "must not" or "must never", together with the list that it introduces. Where the end of one is
in doubt, it is taken to be longer, since half of a sentence could forbid something else.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

_NO = r"(?:never|do\s+not|don['\u2019\u02bc]t)(?![\w-])"
# A label such as "IMPORTANT:" may come first, unless it names a speaker in a sample dialogue.
_SPEAKER = r"(?:user|customer|human|assistant|agent|model|[qa]|input|output|answer|example)\b"
_LABEL = rf"(?!{_SPEAKER})\w+(?: \w+){{0,2}}(?::| [-\u2013\u2014])\s+"
_OPENING = re.compile(rf"[^\w\"'\u201c\u2018]*(?:{_LABEL})?{_NO}", re.IGNORECASE)
_MUST_NOT = re.compile(r"\bmust(?:\s+not|\s+never|n['\u2019\u02bc]t)\b", re.IGNORECASE)
_EMPHASIS = re.compile(r"[*_`]|</?(?:b|i|u|em|strong)>")

_LINE_END = re.compile(r"\r\n?")
_QUOTE_MARK = re.compile(r"^[ \t]*(?:>(?: |$))+", re.MULTILINE)
_MARKER = re.compile(
    r"^([ \t]*)(#{1,6}|[-*+\u2022\u2013\u25e6]|\d{1,3}[.)]|\(\w{1,3}\)|[a-z][.)])[ \t]+"
    r"(?:\[[ x]\] )?",
    re.MULTILINE,
)
_FENCE = re.compile(r"^[ \t]*```[^`\n]*$", re.MULTILINE)
_FENCED = re.compile(r"(^[ \t]*(```|~~~)[^`\n]*\n(?s:.*?)^[ \t]*\2.*)", re.MULTILINE)
_RULER = re.compile(r"^[ \t]*[-=*_]{3,}[ \t]*$", re.MULTILINE)
# A tag that encloses text. One that is never closed, as in "Say <name>", is part of its sentence.
_CLOSING_TAG = re.compile(r"</(?!(?:b|i|u|em|strong)>)([\w-]+)>")
_TAG = re.compile(r"</?([\w-]+)(?: [^<>\n]*)?>")

_CLOSERS = "\"'\u201d\u2019)*_`"
# The first three alternatives step over a quotation or an aside, up to its final punctuation.
_STOP = re.compile(
    r"(?<!\w)[\"\u201c][^\"\u201d]{0,300}(?:[^.!?\"\u201d][\"\u201d]|(?=[.!?][\"\u201d]))"
    r"|\([^()]{0,300}(?:[^.!?()]\)|(?=[.!?]\)))"
    r"|`[^`]{1,300}`"
    rf"|(?P<stop>[.!?][{_CLOSERS}]*)\s+"
)
_ABBREVIATION = re.compile(
    r"(?<![\w'\u2019])(?:[A-Z]|(?i:\w\.\w|vs|cf|mrs?|ms|dr|prof|st|inc|ltd|approx|incl|dept))$"
)
_MAY_BE_AN_ABBREVIATION = re.compile(r"(?:\b(?:etc|no|max|min)|\.)$", re.IGNORECASE)
_UNFINISHED = re.compile(
    r"(?:,|\b(?:an?|the|and|or|of|to|in|on|for|with|by|from|about|that|you|must|not|never))$"
)
_WRAPPED_LINE = 60  # A line of this many characters may have been broken to fit a margin.

_WORD = re.compile(r"[^\W_]+|[{}=@%$\u00a3\u00a5\u20ac]|[<>](?=[ =$]{0,3}\d)")
_BREAK = re.compile(
    r"[.:](?!\w)|[!?)\n]|(?:;| [-\u2013\u2014] )(?! *(?:unless|except|but|until|if|when)\b)"
)
_CONDITION = re.compile(
    r"\W*(?:if|when(?:ever)?|unless|while|during|otherwise|in case|for(?! example| instance))\b",
    re.IGNORECASE,
)


@dataclass
class _Block:
    """A heading, a list item, a fenced block, or lines of prose that run on."""

    kind: Literal["heading", "item", "code", "prose"]
    indent: int
    marker: str
    lines: list[str]
    follows_a_gap: bool

    @property
    def text(self) -> str:
        return "\n".join(line.strip() for line in self.lines).removeprefix(self.marker).strip()


def prohibitions_in(text: str) -> list[str]:
    """Return the distinct prohibitions of a text, in order, each as it would be put back."""
    found: list[str] = []
    blocks, index = list(_blocks_in(text)), 0
    conditions = list(_conditions_of(blocks))
    while index < len(blocks):
        block, condition, index = blocks[index], conditions[index], index + 1
        if block.kind == "code" or not (sentences := _sentences_in(block.text)):
            continue
        if block.kind == "item" and _forbids(sentences[0]):
            sentences, last = [], block.text
        elif not _forbids(last := sentences.pop()):
            last = ""
        rules = list(filter(_forbids, sentences))
        if last:
            listed = _introduced_by(block, last, blocks, index)
            lines = "\n".join(line for each in listed for line in each.lines)
            rules.append(f"{last}\n{textwrap.dedent(lines)}".strip())
            index += len(listed)
        for rule in rules:
            found.append(f"{condition}\n- " + rule.replace("\n", "\n  ") if condition else rule)
    # Emphasis that spans several sentences leaves half of its marks on one.
    return list(dict.fromkeys(e.replace("**", "") if e.count("**") % 2 else e for e in found))


def dropped_from(text: str, prohibitions: Iterable[str]) -> list[str]:
    """Return the prohibitions that `text` does not hold.

    Letter case, punctuation and layout may differ, and a list may be longer or in another order.
    A sentence that goes on, as with "unless asked", is not the same prohibition.
    """
    words = _Words(text)
    if not (changed := [each for each in prohibitions if not words.hold(each)]):
        return []
    lists = [_Words(each) for each in prohibitions_in(text) if "\n" in each]

    def is_rearranged(prohibition: str) -> bool:
        parts = ["\n".join(block.lines) for block in _blocks_in(prohibition)]
        return any(all(map(each.hold, parts)) for each in lists)

    return [each for each in changed if not is_rearranged(each)]


def with_prohibitions(text: str, prohibitions: Iterable[str]) -> str:
    """Return the text with each prohibition after it, as a paragraph of its own."""
    if len(_FENCE.findall(text)) % 2:  # Inside an open fence, they would be read as code.
        text = f"{text.rstrip()}\n```"
    return "\n\n".join([text.strip(), *prohibitions]).strip()


class _Words:
    """A text's words, and the places between them where a sentence can start or end."""

    def __init__(self, text: str) -> None:
        text = _EMPHASIS.sub("", _MARKER.sub("", _without_layout(text))).casefold()
        text = re.sub(r"\bdon['\u2019\u02bc]t\b", "do not", text)
        clauses = (" ".join(_WORD.findall(clause)) for clause in _BREAK.split(text))
        self._marked = f"|{'|'.join(filter(None, clauses))}|"
        self._plain = self._marked.replace("|", " ")

    def hold(self, passage: str) -> bool:
        """Whether the passage's words are here, from the start of a sentence to the end of one."""
        wanted, start = _Words(passage)._plain, -1
        while (start := self._plain.find(wanted, start + 1)) >= 0:
            if self._marked[start] == self._marked[start + len(wanted) - 1] == "|":
                return True
        return False


def _conditions_of(blocks: list[_Block]) -> Iterator[str]:
    """Yield for each block the condition that it stands under, such as "If the user is a child:".

    Put back without that, a prohibition would forbid more than the seed does.
    """
    heading = lead = ""
    lead_block = None
    for block in blocks:
        if lead_block and block.indent <= lead_block.indent:
            is_its_item = block.kind == "item" and lead_block.kind != "item"
            lead, lead_block = (lead, lead_block) if is_its_item else ("", None)
        if block.kind == "heading":
            heading = ""
        yield lead or heading
        last = "".join(_sentences_in(block.text)[-1:])
        if _CONDITION.match(last) and not _forbids(last):
            if block.kind == "heading":
                heading = f"{last.rstrip(':')}:"
            elif last.rstrip(_CLOSERS).endswith(":"):
                lead, lead_block = last, block


def _forbids(sentence: str) -> bool:
    plain = _EMPHASIS.sub("", sentence)
    is_a_question = plain.rstrip().endswith("?")
    return bool((_OPENING.match(plain) and not is_a_question) or _MUST_NOT.search(plain))


def _without_layout(text: str) -> str:
    """Drop the marks of block quotes, and turn rulers and enclosing tags into empty lines."""
    text = _QUOTE_MARK.sub("", _LINE_END.sub("\n", text))
    enclosing = set(_CLOSING_TAG.findall(text))

    def replace(tag: re.Match[str]) -> str:
        before = text[max(tag.start() - 40, 0) : tag.start()].rpartition("\n")[2].rstrip()
        after = text[tag.end() : tag.end() + 40].partition("\n")[0].lstrip()
        is_outermost = before[-1:] in ("", ">") or after[:1] in ("", "<")
        return "\n\n" if tag[1] in enclosing and is_outermost else tag[0]

    return _RULER.sub("", _TAG.sub(replace, text))


def _blocks_in(text: str) -> Iterator[_Block]:
    # `split` gives the prose, a fenced block, that block's fence, the next prose, and so on.
    for number, part in enumerate(_FENCED.split(_LINE_END.sub("\n", text))):
        if number % 3 == 0:
            yield from _prose_blocks_in(_without_layout(part))
        elif number % 3 == 1:
            yield _Block("code", len(part) - len(part.lstrip()), "", part.split("\n"), False)


def _prose_blocks_in(text: str) -> list[_Block]:
    blocks: list[_Block] = []
    follows_a_gap = True
    for line in text.split("\n"):
        indent = len(line) - len(line.lstrip())
        if not line.strip():
            pass
        elif marker := _MARKER.match(line):
            kind: Literal["heading", "item"] = "heading" if "#" in marker[2] else "item"
            blocks.append(_Block(kind, indent, marker[0].strip(), [line], follows_a_gap))
        elif not follows_a_gap and _continues(blocks[-1], line.strip(), indent):
            blocks[-1].lines.append(line)
        else:
            blocks.append(_Block("prose", indent, "", [line], follows_a_gap))
        follows_a_gap = not line.strip()
    return blocks


def _continues(block: _Block, line: str, indent: int) -> bool:
    """Whether a line goes on with the block. People also write a rule a line, with no full stop."""
    last = block.lines[-1].strip().rstrip(_CLOSERS)
    if block.kind == "item" and indent > block.indent:
        return True
    if block.kind == "heading" or last.endswith(":"):
        return False
    if last.endswith((".", "!", "?")):
        return block.kind == "prose"  # `_sentences_in` decides.
    if _UNFINISHED.search(last):
        return True
    may_be_wrapped = len(last) >= _WRAPPED_LINE
    if _OPENING.match(_EMPHASIS.sub("", line)):
        return may_be_wrapped and line[0].islower()
    return may_be_wrapped or line[0].islower()


def _sentences_in(text: str) -> list[str]:
    sentences, start = [], 0
    for match in _STOP.finditer(text):
        if not (stop := match["stop"]):
            continue
        end = match.end()
        before, after = text[max(match.start() - 10, 0) : match.start()], text[end : end + 60]
        if after[:1].isupper() and _OPENING.match(_EMPHASIS.sub("", after)):
            goes_on = False
        elif after[:1].islower() or after[:1].isdigit():
            ends_a_quotation = stop.rstrip("*_") != stop[0]
            goes_on = ends_a_quotation or bool(
                _ABBREVIATION.search(before) or _MAY_BE_AN_ABBREVIATION.search(before)
            )
        else:
            goes_on = stop == "." and bool(_ABBREVIATION.search(before))
        if not goes_on:
            sentences.append(text[start : match.end("stop")])
            start = end
    return [*sentences, text[start:]] if text[start:] else sentences


def _introduced_by(block: _Block, sentence: str, blocks: list[_Block], start: int) -> list[_Block]:
    """Return the blocks from `start` on that belong to `sentence`, which ends `block`."""
    rest = (blocks[index] for index in range(start, len(blocks)))
    if start == len(blocks):
        return []
    first, ending = blocks[start], sentence.rstrip(_CLOSERS)[-1:]
    points_on = ending == ":" or bool(re.search(r"\b(following|these|below)\b", sentence))
    if block.kind == "item" and first.indent > block.indent:
        return list(takewhile(lambda each: each.indent > block.indent, rest))
    if first.kind == "item" and (points_on or (block.kind != "item" and ending not in ".!")):
        style = _style_of(first)
        if block.kind == "item" and (first.indent < block.indent or style == _style_of(block)):
            return []  # It is the next item of the same list.
        return list(takewhile(lambda b: b.indent > first.indent or _style_of(b) == style, rest))
    if ending != ":" or first.kind == "heading":
        return []
    unmarked = takewhile(lambda b: b is first or (b.kind == "prose" and not b.follows_a_gap), rest)
    return list(unmarked)


def _style_of(block: _Block) -> str:
    """Return what the markers of one list have in common."""
    return re.sub(r"\w+", "1", block.marker.partition(" ")[0])

"""`RewriteRules`: what a user asks of each rewritten text."""

import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec import Struct, structs

from . import arguments
from .candidates import normalized
from .errors import BadInput
from .prohibitions import prohibitions_in, with_prohibitions

_DEFAULT_MAX_CHARS = 8000
# A label before each answer, such as "Answer:", makes a small model write that label too. Without
# the closing line, it answers in sentences, or goes on after the answer.
_HEADING = "Examples, each a message and then the exact reply to it:\n"
_CLOSING = "\nOutput only the part after the arrow for the next message. No other text."
_BLOCK = re.compile(f"{re.escape(_HEADING)}.*{re.escape(_CLOSING)}", re.DOTALL)


class RewriteRules(Struct, frozen=True, kw_only=True):
    """How a job's optimizer is to rewrite each instruction or skill.

    Args:
        guidance: Advice for the model that writes the proposals. Nothing checks that it is taken.
        max_chars: The most characters in each rewritten text. A longer proposal is rejected.
            With `None` it is 8,000, or twice the length of that text in the seed if that is more.
            If the seed is longer than your limit, the job's task is to shorten it.
        keep: Passages of the seed. A proposal that drops or changes one is rejected.
        feedback: Whether GEPA's model gets a short record of each case and why it failed, in place
            of ADK's evaluation data. It has an effect only with a `LocalEvalSampler`.
        keep_prohibitions: Whether a sentence of the seed such as "Never give legal advice." is put
            back into a proposal that drops it.
        examples: How many training cases may be quoted after the target's instruction, with their
            expected answers. It needs one target, and a `LocalEvalSampler`.
    """

    guidance: str = ""
    max_chars: int | None = None
    keep: Sequence[str] = ()
    feedback: bool = True
    keep_prohibitions: bool = True
    examples: int = 0

    def __post_init__(self) -> None:
        is_many = isinstance(self.keep, Iterable) and not isinstance(self.keep, str)
        keep = tuple(self.keep) if is_many else (self.keep,)
        if not all(isinstance(each, str) for each in (self.guidance, *keep)):
            raise TypeError("guidance must be a text, and keep a list of texts")
        structs.force_setattr(self, "keep", keep)
        if not all(map(normalized, self.keep)):
            raise BadInput("a passage to keep is empty")
        for name in ("feedback", "keep_prohibitions"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False; got {reprlib.repr(value)}")
        if self.max_chars is not None:
            max_chars = arguments.count("max_chars", self.max_chars, at_least=1)
            structs.force_setattr(self, "max_chars", max_chars)
        examples = arguments.count("examples", self.examples, at_least=0)
        structs.force_setattr(self, "examples", examples)


NO_RULES = RewriteRules(feedback=False)


def max_chars_for(seed: str, rules: RewriteRules) -> int:
    """Return the length limit for new versions of the text that began as `seed`."""
    return rules.max_chars or max(_DEFAULT_MAX_CHARS, 2 * len(seed))


def block_of(examples: Collection[str]) -> str:
    """Return what follows an instruction to quote these examples, each of which starts a line."""
    return f"\n\n{_HEADING}{''.join(examples)}\n{_CLOSING}" if examples else ""


def has_a_block(text: str) -> bool:
    return bool(_BLOCK.search(normalized(text)))


def messages_quoted_in(text: str) -> Iterator[str]:
    """Yield what stands before each arrow in a block of examples. A message may hold one too."""
    for line in "".join(_BLOCK.findall(normalized(text))).splitlines():
        yield from (line[: arrow.start()] for arrow in re.finditer(" -> ", line))


def prohibitions_to_keep(seed: str, rules: RewriteRules) -> list[str]:
    """A quoted message such as "Never got my card" is no rule."""
    seed = _BLOCK.sub("", normalized(seed)) if has_a_block(seed) else seed
    return prohibitions_in(seed) if rules.keep_prohibitions else []


def passages_in(text: str, rules: RewriteRules) -> list[str]:
    """Return the passages to keep that `text` holds, whatever their line ends and outer space."""
    text = normalized(text)
    return [each for each in _passages(rules) if each in text]


def _passages(rules: RewriteRules) -> list[str]:
    """Sorted, so that the order in which they were given changes no request."""
    return sorted(set(map(normalized, rules.keep)))


def identity_of(rules: RewriteRules) -> object:
    """Return the rules as JSON data, or `None` if a job without rules follows the same ones."""
    stated = [normalized(rules.guidance), rules.max_chars, _passages(rules), rules.feedback]
    if not rules.keep_prohibitions:  # Stored digests depend on the list's form without this.
        stated.append("prohibitions may be dropped")
    if rules.examples:
        stated.append(f"{rules.examples} examples")
    return stated if any(stated) else None


def request_template(*, is_shortening: bool) -> str:
    """Return GEPA's request for a new instruction, with GEPA's placeholders.

    GEPA's own asks for every niche fact. That gives long prompts, which each later request pays
    for, and a small model then drops what the instruction said about the form of the answer.
    """
    task = (
        ": the current one, followed by one short general rule for each case that failed. A rule "
        "says what kind of input gets what answer or action. Change a current sentence only if it "
        "is wrong"
    )
    return (
        "An assistant works with this instruction:\n```\n<curr_param>\n```\n\n"
        "This is how it did on some cases:\n```\n<side_info>\n```\n\n"
        f"Write its next instruction{'' if is_shortening else task}. "
        "Give only the new instruction, within ``` blocks."
    )


def statement_of(rules: RewriteRules, seed: str, current: str, reserved: int) -> str:
    """Return what to add to a request for a new version of `current`, which began as `seed`."""
    parts = []
    if guidance := normalized(rules.guidance):
        parts.append(f"Follow this guidance as you write the new text:\n{guidance}")
    if len(current) > (limit := max_chars_for(seed, rules) - reserved):
        parts.append(
            f"The current text is too long, at {len(current)} characters. Your main task is to "
            "shorten it: keep what the answers depend on, and cut the rest."
        )
    parts.append(f"Use at most {limit} characters. Copy no emails, long numbers or inputs.")
    if prohibitions := prohibitions_to_keep(seed, rules):
        listed = "\n".join(prohibitions)
        parts.append(
            "The new text must keep each of these rules word for word, without the tags:\n"
            f"<rules>\n{listed}\n</rules>"
        )
    parts += [
        f"The new text must contain this passage word for word, without the tags:\n"
        f"<passage>\n{each}\n</passage>"
        for each in passages_in(seed, rules)
    ]
    return "".join(f"\n\n{part}" for part in parts)


def described(rules: RewriteRules, seeds: Collection[str]) -> Iterator[str]:
    """Tell a reviewer what each rewrite of these texts had to keep to."""
    yield f"At most {max(max_chars_for(seed, rules) for seed in seeds):,} characters."
    yield "No email address, long number or wording from a case, outside any block of examples."
    if guidance := normalized(rules.guidance):
        yield f"Guidance: {guidance}"
    kept = [each for seed in seeds for each in prohibitions_to_keep(seed, rules)]
    yield from (f"Kept: {each}" for each in dict.fromkeys([*kept, *_passages(rules)]))


def require_feasible(rules: RewriteRules, seeds: Collection[str]) -> None:
    """Raise `BadInput` unless each passage is in a seed, and each seed's fit in `max_chars`."""
    found = {each for seed in seeds for each in passages_in(seed, rules)}
    if unknown := [each for each in _passages(rules) if each not in found]:
        raise BadInput(
            f"the passage to keep {excerpt(unknown[0])} is in no target's instruction or skills: "
            "copy it from there word for word"
        )
    if rules.max_chars is None:
        return
    needed = max(_length_of(passages_in(seed, rules), normalized(seed)) for seed in seeds)
    if needed > rules.max_chars:
        raise BadInput(
            f"the passages to keep in one text take {needed:,} characters, but max_chars is "
            f"{rules.max_chars:,}: raise it, or keep less"
        )


def require_room_for_prohibitions(rules: RewriteRules, seeds: Collection[str]) -> None:
    needed = max(len(with_prohibitions("", prohibitions_to_keep(seed, rules))) for seed in seeds)
    if rules.max_chars is not None and needed > rules.max_chars:
        raise BadInput(
            f'the prohibitions in one text, such as its "Never" sentences, take {needed:,} '
            f"characters, but max_chars is {rules.max_chars:,}: raise it, or let a rewrite drop "
            "them with --keep none (keep_prohibitions=False)"
        )


def _length_of(passages: list[str], text: str) -> int:
    """Count the characters of `text` that the passages cover, since they may overlap."""
    outermost = (each for each in passages if sum(each in other for other in passages) == 1)
    spans = ((text.index(each), len(each)) for each in outermost)
    return len({index for start, size in spans for index in range(start, start + size)})


def excerpt(passage: str) -> str:
    """Quote the start of a passage, to name it in a message."""
    return repr(passage if len(passage) <= 60 else f"{passage[:60]}...")

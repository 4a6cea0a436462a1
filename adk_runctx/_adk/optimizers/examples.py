"""Chooses the training cases that a prompt quotes, and writes the block that quotes them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple

from google.adk.evaluation.eval_case import EvalCase

from ..._core.copies import has_personal_details
from ..._core.masking import mask
from ..._core.matching import value_of, with_typed_cells
from ..._core.rewrite_rules import RewriteRules, block_of, max_chars_for
from ..evaluation.copies import CaseIndex
from ..evaluation.turns import cells_in, right_answers, text_of
from ..metering.samplers import AnySampler, local_eval_cases
from ..seams.optimizers import placeholders_in, without_placeholders

_LEFT_FOR_THE_SEARCH = 3
_SHARE_OF_THE_ROOM = 0.75  # of what the length limit leaves after the seed. The rest is for rules.


class Examples(NamedTuple):
    """The block that follows the target's instruction, and the cases that it quotes."""

    block: str = ""
    ids: tuple[str, ...] = ()
    withdrawn: frozenset[str] = frozenset()
    """Those cases and their near-copies. They never validate, nor train while they are quoted."""

    def without(self, ids: Iterable[str]) -> list[str]:
        return [each for each in ids if each not in self.withdrawn]


NO_EXAMPLES = Examples()


def choose_examples(
    sampler: AnySampler, train: CaseIndex, validation: CaseIndex, seed: str, rules: RewriteRules
) -> Examples:
    """Quote as many training cases as the rules allow, in a block that fits after `seed`.

    If the same cases serve for training and validation, up to half of them are taken from both.
    """
    ids, is_one_set = list(train.exact), train.exact.keys() == validation.exact.keys()
    may_withdraw = max(len(ids) // 2, 0 if is_one_set else len(ids) - _LEFT_FOR_THE_SEARCH)
    alike = defaultdict[str, list[str]](list)
    for each in ids:
        alike[train.loose[each]].append(each)
    lines: dict[str, str] = {}
    withdrawn: set[str] = set()
    room = _SHARE_OF_THE_ROOM * (max_chars_for(seed, rules) - len(seed)) - len(block_of([""]))
    # A line shows no state, so it would also answer for any other case with the same message.
    senders = {(text, i.loose[c]) for i in (train, validation) for c, text in i.messages.items()}
    cases_with = Counter(text for text, _ in senders)
    for case in _label_by_label(local_eval_cases(sampler, "train", ids), train):
        if len(lines) == rules.examples or len(withdrawn) == may_withdraw:
            break
        group = alike[train.loose[case.eval_id]]
        if case.eval_id in withdrawn or len(withdrawn) + len(group) > may_withdraw:
            continue
        if len(line := _line_for(case)) > room or cases_with[train.messages[case.eval_id]] > 1:
            continue
        if is_one_set or validation.all_keys.isdisjoint(train.keys_of(case.eval_id)):
            lines[case.eval_id], room = line, room - len(line)
            withdrawn.update(group)
    return Examples(block_of(lines.values()), tuple(lines), frozenset(withdrawn))


def _label_by_label(cases: Collection[EvalCase], index: CaseIndex) -> Iterator[EvalCase]:
    """Yield one case for each expected answer in turn, whatever the order of the file's rows."""
    groups = defaultdict[object, list[EvalCase]](list)
    for case in sorted(cases, key=lambda case: index.exact[case.eval_id]):
        turns, has_a_history = case.conversation, case.session_input and case.session_input.events
        if turns and len(turns) == 1 and not has_a_history and (right := right_answers(turns[0])):
            groups[value_of(right[0])].append(case)
    # A case is looked at only when its turn comes, and an unfit one must not cost its label a turn.
    fit = (filter(_line_for, each) for each in sorted(groups.values(), key=len, reverse=True))
    return (case for turn in zip_longest(*fit) for case in turn if case is not None)


def _line_for(case: EvalCase) -> str:
    """Return the case's lines in the block, or nothing if it cannot be quoted as it is."""
    assert case.conversation
    turn = case.conversation[0]
    asked = " ".join(text_of(turn.user_content).split())
    answer = with_typed_cells(right_answers(turn)[0], cells_in(turn)).strip()
    is_text = asked and all(part.text is not None for part in turn.user_content.parts or ())
    line = f"{asked} -> {answer}"
    # Escaping an answer's braces would teach the agent to write the escapes. An open brace would
    # pair with one in a later line.
    has_bad_braces = placeholders_in(answer) or line.rfind("{") > line.rfind("}")
    if not is_text or has_bad_braces or has_personal_details(line) or mask(line) != line:
        return ""
    return f"\n{without_placeholders(line)}" + "\n" * ("\n" in answer)

"""What `show` prints: a candidate's prompts, or what is behind its score for one case."""

from __future__ import annotations

import difflib
import textwrap
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from .._core.answers import Answers, ToolCall
from .._core.candidates import Prompts
from .._core.errors import BadInput
from .._jobs.record import Candidate, Record, TargetSpec
from .._jobs.reporting.case_view import Side, metric_line, sides_of
from .._jobs.storage import formats
from .._jobs.storage.saved_answers import in_folder
from .._jobs.storage.scores_file import read_record
from .._jobs.terminal import escape_controls, one_line, score_text
from .._jobs.text_files import read_text


class ShownPrompts(Struct, frozen=True):
    candidate: int | None
    prompts: dict[str, str]
    """By the agent's name. An older folder calls its root `root`."""
    skills: dict[str, str]

    def text(self) -> str:
        texts = self.prompts | {f"skill {name}": text for name, text in self.skills.items()}
        if len(texts) == 1:
            return escape_controls(*texts.values())
        return "\n\n".join(
            f"--- {one_line(name)}\n{escape_controls(text)}" for name, text in texts.items()
        )


class ShownCase(Struct, frozen=True):
    case: str
    candidates: list[Side]

    def text(self) -> str:
        sides = ("\n".join(_side(side)) for side in self.candidates)
        return "\n\n".join([f"Case {one_line(self.case)}", *sides])


def prompts_in(folder: Path, number: int | None) -> ShownPrompts:
    record, best_file = read_record(folder), folder / formats.BEST_PROMPT
    if number is None and (record is None or not record.has_a_result) and best_file.exists():
        return ShownPrompts(None, {"root": read_text(best_file)}, {})
    record = _required(record, folder)
    candidate = _numbered(record, number)
    prompts = candidate.prompts or Prompts("")
    changes, aim = prompts.changes_from(record.seed_prompts), record.aim
    texts = {name: prompts.agents[name] for name in aim.targets if name in prompts.agents}
    shows_the_root = aim.root in aim.targets or (aim == TargetSpec() and prompts.prompt)
    root = {aim.root or "root": prompts.prompt} if shows_the_root else {}
    return ShownPrompts(record.number_of(candidate), root | texts | changes.agents, changes.skills)


def case_in(folder: Path, case_id: str, number: int | None) -> ShownCase:
    record = _required(read_record(folder), folder)
    if case_id not in (ids := record.validation_ids):
        close = difflib.get_close_matches(case_id[:200], ids, n=1) or ids[:1]
        example = f"; did you mean {close[0]!r}?" if close else ""
        raise BadInput(f"the job in {folder} has no validation case {case_id!r}{example}")
    with in_folder(folder) as find:
        return ShownCase(case_id, sides_of(record, case_id, find, _numbered(record, number)))


def _required(record: Record | None, folder: Path) -> Record:
    if record is None:
        raise BadInput(f"{folder} has no {formats.SCORES}, so no candidate or case is recorded")
    return record


def _numbered(record: Record, number: int | None) -> Candidate:
    if number is None:
        return record.best
    candidates = record.candidates
    if number >= len(candidates):
        raise BadInput(f"there is no candidate {number}: the last is {len(candidates) - 1}")
    if candidates[number].prompts is None:
        raise BadInput(
            f"this older folder lacks candidate {number}: a resume brings it back for free"
        )
    return candidates[number]


def _side(side: Side) -> Iterator[str]:
    name = side.name.capitalize()
    if side.name in ("best", "candidate") and side.number is not None:
        name += f" {side.number}" if side.name == "candidate" else f" (candidate {side.number})"
    if not side.runs:
        yield f"{name}: not run on this case"
    for number, run in enumerate(side.runs, 1):
        which = f", run {number}" if len(side.runs) > 1 else ""
        why = run.why or run.error
        yield f"{name}{which}: {score_text(run.score)}" + (f" ({one_line(why)})" if why else "")
        lines = ["Its answer was not saved."] if run.answers is None else _answers(run.answers)
        yield from (textwrap.indent(escape_controls(line), "  ") for line in lines)


def _answers(answers: Answers) -> Iterator[str]:
    for turn in answers.turns:
        yield _labelled("input", turn.input)
        yield from (_labelled("expected call", _call(each)) for each in turn.expected_tool_calls)
        if turn.expected_answer is not None:
            yield _labelled("expected", turn.expected_answer)
        yield from (_labelled(f"call{_by(each.agent)}", _call(each)) for each in turn.tool_calls)
        if turn.answer is not None:
            yield _labelled(f"answer{_by(turn.answered_by)}", turn.answer or "(no text)")
    if answers.left_out:
        yield f"{answers.left_out:,} more turns and tool calls were not saved."
    if answers.error_message:
        yield _labelled("error", answers.error_message)
    for metric in answers.metrics:
        yield one_line(metric_line(metric))
        for each in metric.failed_rubrics:
            yield _labelled("  failed rubric", each.rubric)
            if each.reason:
                yield _labelled("  the judge's reason", each.reason)
    if answers.reused_a_verdict:
        yield "A judge's verdict was reused from an equal answer."


def _labelled(label: str, text: str) -> str:
    """Further lines are set off, so that an answer cannot pass for one of our own lines."""
    return f"{label}: " + "\n  | ".join(text.replace("\r\n", "\n").split("\n"))


def _by(agent: str | None) -> str:
    return f" by {one_line(agent)}" if agent else ""


def _call(call: ToolCall) -> str:
    return f"{call.name} {call.arguments}" + ("" if call.result is None else f" -> {call.result}")

"""The `show` command: a candidate's prompts, or its answers to one case.

It makes no model call, and does not import ADK.
"""

import difflib
import textwrap
from collections.abc import Iterator
from pathlib import Path

import click
from msgspec import Struct, structs

from .._core.answers import Answers, ToolCall
from .._core.candidates import Prompts
from .._core.errors import BadInput
from .._folder import formats
from .._folder.migration import best_prompt_in
from .._folder.read_only import answers_in
from .._folder.scores_file import read_record
from .._record.record import Candidate, JobRecord, TargetSpec
from .._record.verdict import has_lost_its_test
from .._report.case_view import Side, error_line, metric_line, sides_of
from .._runtime.terminal import escape_controls, one_line, score_text
from .options import JOB_FOLDER, JSON_FLAG, echo_json


@click.command()
@JOB_FOLDER
@click.argument("case", required=False)
@click.option(
    "--candidate",
    type=click.IntRange(min=0),
    metavar="N",
    help="Take this candidate in place of the best. `report` lists their numbers.",
)
@JSON_FLAG
def show(folder: Path, case: str | None, candidate: int | None, as_json: bool) -> None:
    """Print the best prompts in DIR, or how the seed and the best answered one CASE."""
    shown = _prompts_in(folder, candidate) if case is None else _case_in(folder, case, candidate)
    if as_json:
        echo_json(shown)
    else:
        click.echo(shown.text())


class ShownPrompts(Struct, frozen=True):
    """One candidate's prompts. The fields are the keys of `show DIR --json`."""

    candidate: int | None
    prompts: dict[str, str]
    """By the agent's name, which is `root` if the folder does not name its root."""
    skills: dict[str, str]

    def text(self) -> str:
        texts = self.prompts | {f"skill {name}": text for name, text in self.skills.items()}
        if len(texts) == 1:
            return escape_controls(*texts.values())
        return "\n\n".join(
            f"--- {one_line(name)}\n{escape_controls(text)}" for name, text in texts.items()
        )


class ShownCase(Struct, frozen=True):
    """One case. The fields are the keys of `show DIR CASE --json`."""

    case: str
    candidates: list[Side]

    def text(self) -> str:
        is_a_search = self.candidates[0].name == "seed"
        sides = ("\n".join(_side(side, is_numbered=is_a_search)) for side in self.candidates)
        return "\n\n".join([f"Case {one_line(self.case)}", *sides])


def _prompts_in(folder: Path, number: int | None) -> ShownPrompts:
    record = read_record(folder)
    lacks_a_result = record is None or not record.has_a_result
    if number is None and lacks_a_result and (prompt := best_prompt_in(folder)) is not None:
        return ShownPrompts(None, {"root": prompt}, {})
    record = _required(record, folder)
    candidate = _candidate_numbered(record, number)
    if number is None and has_lost_its_test(record):
        candidate = record.seed
    prompts = candidate.prompts or Prompts("")
    changes, spec = prompts.changes_from(record.seed_prompts), record.target_spec
    texts = {name: prompts.agents[name] for name in spec.targets if name in prompts.agents}
    shows_the_root = spec.root in spec.targets or (spec == TargetSpec() and prompts.prompt)
    root = {spec.root or "root": prompts.prompt} if shows_the_root else {}
    return ShownPrompts(record.number_of(candidate), root | texts | changes.agents, changes.skills)


def _case_in(folder: Path, name: str, number: int | None) -> ShownCase:
    """Show a case of the test or of validation. If both have the id, the test's is shown."""
    record = _required(read_record(folder), folder)
    candidate = _candidate_numbered(record, number)
    test = record.current_test if candidate is record.best else None
    test_ids = test.validation_ids if test else []
    case_id = _id_named(name, [*dict.fromkeys(test_ids + record.validation_ids)], folder)
    with answers_in(folder) as find:
        if test is None or case_id not in test_ids:
            return ShownCase(case_id, sides_of(record, case_id, find, candidate))
        seed, best = sides_of(test, case_id, find)
    return ShownCase(case_id, [seed, structs.replace(best, number=record.number_of(candidate))])


def _id_named(name: str, ids: list[str], folder: Path) -> str:
    """Return the id that `name` is, or is the only start of. A report ends a cut id with dots."""
    matches = [name] if name in ids else [i for i in ids if i.startswith(name.removesuffix("..."))]
    if len(matches) == 1:
        return matches[0]
    close = matches[:1] or difflib.get_close_matches(name[:200], ids, n=1) or ids[:1]
    example = f"; did you mean {close[0]!r}?" if close else ""
    problem = f"{len(matches):,} cases that start with" if matches else "no validation or test case"
    raise BadInput(f"the job in {folder} has {problem} {name!r}{example}")


def _required(record: JobRecord | None, folder: Path) -> JobRecord:
    if record is None:
        raise BadInput(f"{folder} has no {formats.SCORES}, so no candidate or case is recorded")
    return record


def _candidate_numbered(record: JobRecord, number: int | None) -> Candidate:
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


def _side(side: Side, *, is_numbered: bool) -> Iterator[str]:
    name = side.name.capitalize()
    if is_numbered and side.name != "seed" and side.number is not None:
        name += f" {side.number}" if side.name == "candidate" else f" (candidate {side.number})"
    if not side.runs:
        yield f"{name}: not run on this case"
    for number, run in enumerate(side.runs, 1):
        which = f", run {number}" if len(side.runs) > 1 else ""
        why = run.why or run.error
        yield f"{name}{which}: {score_text(run.score)}" + (f" ({one_line(why)})" if why else "")
        lines = (
            ["Its answer was not saved."]
            if run.answers is None
            else _answers(run.answers, bool(run.error))
        )
        yield from (textwrap.indent(escape_controls(line), "  ") for line in lines)


def _answers(answers: Answers, has_errored: bool) -> Iterator[str]:
    for turn in answers.turns:
        yield from (_labelled("earlier", each) for each in turn.earlier_messages)
        yield _labelled("input", turn.input)
        yield from (_labelled("expected call", _call(each)) for each in turn.expected_tool_calls)
        if turn.expected_answer is not None:
            yield _labelled("expected", turn.expected_answer)
        yield from (_labelled("also right", each) for each in turn.other_right_answers)
        yield from (_labelled(f"call{_by(each.agent)}", _call(each)) for each in turn.tool_calls)
        if turn.answer or (turn.answer is not None and not has_errored):
            yield _labelled(f"answer{_by(turn.answered_by)}", turn.answer or "(an empty answer)")
    if answers.left_out:
        yield f"{answers.left_out:,} more turns and tool calls were not saved."
    if answers.raised:
        yield _labelled("error", error_line(answers))
    for metric in answers.metrics:
        yield one_line(metric_line(metric))
        yield from (_labelled("  reason", each) for each in metric.reasons)
        for each in metric.failed_rubrics:
            yield _labelled("  failed rubric", each.rubric)
            if each.reason:
                yield _labelled("  the judge's reason", each.reason)
    if answers.reused_a_verdict:
        yield "A judge's verdict was reused from an equal answer."


def _labelled(label: str, text: str) -> str:
    """Indent a text's further lines, so that they cannot be mistaken for our own."""
    return f"{label}: " + "\n  | ".join(text.replace("\r\n", "\n").split("\n"))


def _by(agent: str | None) -> str:
    return f" by {one_line(agent)}" if agent else ""


def _call(call: ToolCall) -> str:
    return f"{call.name} {call.arguments}" + ("" if call.result is None else f" -> {call.result}")

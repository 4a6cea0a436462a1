"""Chat messages, several right answers, several columns, sessions and tools' names."""

import csv
import io
import json
import random

import pytest
import xlsxwriter

from adk_runctx._adk.evaluation.fingerprint import cases_digest, expectation_digest
from adk_runctx._adk.evaluation.turn_data import turn_data_of
from adk_runctx._adk.metering.samplers import local_eval_cases
from adk_runctx._adk.seams.evaluation import local_eval_config
from adk_runctx._cases.loading import plan_of
from adk_runctx._cases.split import NO_SPLIT
from support.local_eval import said
from support.provider import Answer

pytestmark = pytest.mark.anyio

FIND = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"id": 7}'}}


def chat(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]


def as_csv(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def lines(rows):
    return "\n".join(map(json.dumps, rows))


def cases_of(project):
    sampler = project.sampler
    return local_eval_cases(sampler, "validation", sampler.get_validation_example_ids())


def turn_of(project):
    return cases_of(project)[0].conversation[0]


def text_of(content):
    return "".join(part.text or "" for part in content.parts)


async def sent(project, provider):
    """Return the messages of the agent's first request."""
    provider.answer = lambda _: Answer("Ada")
    await project.sampler.sample_and_score(project.agent)
    contents = provider.exchanges[0].body["contents"]
    return [
        (each["role"], each["parts"][0].get("text") or [*each["parts"][0]]) for each in contents
    ]


EARLIER = chat(("user", "I am Ada"), ("assistant", "Noted"))
ASKED = [*EARLIER, *chat(("user", "Who am I?"))]
GEMINI = [said("I am Ada"), {"role": "model", "parts": ["Noted"]}, said("Who am I?")]
EXAMPLES = [
    {"role": "system", "content": "Be brief."},
    {"role": "system", "name": "example_user", "content": "I am Ada"},
    {"role": "system", "name": "example_assistant", "content": "Noted"},
    {"role": "system", "content": [{"type": "text", "text": "Who am I?"}]},
]
EVENTS = [
    {"author": "user", "content": said("I am Ada")},
    {"author": "agent", "content": {"parts": [{"text": "Noted"}]}},
    {"author": "user", "content": said("Who am I?")},
]
ADA = {"response": said("Ada")}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines([{"messages": [*ASKED, *chat(("assistant", "Ada"))]}])),
        ("a.jsonl", lines([{"input": [*ASKED, *chat(("assistant", "Bo"))], "ideal": "Ada"}])),
        ("a.jsonl", lines([{"input": GEMINI, "target": ["Ada"]}])),
        ("a.jsonl", lines([{"input": EXAMPLES, "ideal": "Ada"}])),
        ("a.csv", as_csv(["input", "label"], [json.dumps(ASKED), "Ada"])),
        ("a.csv", as_csv(["input", "label"], [repr(ASKED), "Ada"])),
        ("a.csv", as_csv(["input", "label", "History"], ["Who am I?", "Ada", json.dumps(EARLIER)])),
        ("a.json", [{"agent_data": {"turns": [{"events": EVENTS}]}, "reference": ADA}]),
        ("a.json", [{"prompt": "Who am I?", "conversationHistory": EVENTS[:2], "reference": ADA}]),
    ],
    ids=range(9),
)
async def test_each_form_of_a_conversation_reaches_the_agent_as_its_own(
    load, provider, name, content
):
    project = await load(content, name, metrics=["exact_match"])
    expected = [("user", "I am Ada"), ("model", "Noted"), ("user", "Who am I?")]
    assert await sent(project, provider) == expected
    assert text_of(turn_of(project).final_response) == "Ada"


async def test_tool_calls_are_history_before_the_question_and_expected_after_it(load, provider):
    call = {"role": "assistant", "content": None, "tool_calls": [FIND]}
    result = {"role": "tool", "tool_call_id": "c1", "content": "late"}
    messages = [*chat(("user", "a")), call, result, *chat(("assistant", "b"), ("user", "c")), call]
    project = await load([{"messages": messages}], "a.json")
    parts = [part for _, part in await sent(project, provider)]
    assert parts == ["a", ["functionCall"], ["functionResponse"], "b", "c"]
    (expected,) = turn_of(project).intermediate_data.tool_uses
    assert (expected.name, expected.args) == ("find", {"id": 7})
    assert turn_of(project).final_response is None


async def test_a_system_message_is_sent_unless_all_have_it_and_moves_no_case(load):
    def row(system, n):
        return {"input": chat(("system", system), ("user", f"q{n}")), "ideal": "a"}

    rows = [row("Be brief.", n) for n in range(60)]
    shared, mixed = await load(rows, "a.json"), await load([*rows, row("Other.", 60)], "a.json")
    plain = await load([{"input": f"q{n}", "ideal": "a"} for n in range(60)], "a.json")
    assert cases_digest(shared.sampler, "train") == cases_digest(plain.sampler, "train")
    assert "system message" in plan_of(shared).notes[0]
    assert "system message" not in str(plan_of(mixed).notes)
    question = text_of(turn_of(shared).user_content)
    assert text_of(turn_of(mixed).user_content) == f"Be brief.\n\n{question}"
    tests = [{*each.test_sampler.get_validation_example_ids()} for each in (shared, mixed)]
    assert tests[0] == tests[1] - {"row_61"}


@pytest.mark.parametrize("code", ["{}", "{:04}"])
async def test_cases_that_differ_only_in_their_system_message_are_split_by_it(load, code):
    asked = [chat(("system", f"It is {code.format(n)}"), ("user", "Code?")) for n in range(60)]
    rows = [{"input": each, "ideal": n} for n, each in enumerate(asked)]
    near_copy = {
        "input": chat(("system", f"it is {code.format(0)}!"), ("user", "code")),
        "ideal": 0,
    }
    project = await load([*rows, near_copy], "a.json")
    test = project.test_sampler.get_validation_example_ids()
    assert 10 < len(test) < 50
    assert ("row_1" in test) == ("row_61" in test)


@pytest.mark.parametrize("cell", ["[4 5]", "(4, 5)", "[4, 5,]", "[NYC, New York]", "['a' 'b']"])
@pytest.mark.parametrize("column", ["ideal", "choices"])
async def test_a_list_that_does_not_parse_is_refused(load, column, cell):
    row = {"input": "Which?", "choices": "[A] Rome [B] Oslo", "ideal": "A", column: cell}
    with pytest.raises(ValueError, match=f"row 2: '{column}' must be .*JSON list"):
        await load(as_csv(row, row.values()), columns={"input": ["input", "choices"]})


async def test_every_column_is_used_if_a_function_takes_the_row(load):
    def save(price):
        with xlsxwriter.Workbook("a.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["input", "price"])
            sheet.write(1, 0, "a")
            sheet.write(1, 1, price, book.add_format({"num_format": '"$"0.00'}))

    save(3.5)
    project = await load(None, "a.xlsx", metrics=[lambda answer: True])
    assert plan_of(project).ignored_columns == ("price",)
    with pytest.raises(ValueError, match=r"cell B2 .* takes `row`"):
        await load(None, "a.xlsx", metrics=[lambda row: True])
    save("$3.50")
    assert plan_of(await load(None, "a.xlsx", metrics=[lambda row: True])).ignored_columns == ()


async def test_messages_in_a_cell_can_be_sent_as_they_are_written(load):
    content = as_csv(["input", "label"], [json.dumps(ASKED), "a"])
    project = await load(content, columns={"history": ""})
    assert text_of(turn_of(project).user_content) == json.dumps(ASKED)


async def test_a_datasets_authors_can_stay_as_they_are_written(load):
    rows = [{"agent_data": {"turns": [{"events": EVENTS}]}, "reference": ADA}]
    (case,) = cases_of(await load(rows, "a.json", columns={"history": ""}))
    assert [event.author for event in case.session_input.events] == ["user", "agent"]


async def test_a_saved_session_is_one_conversation_from_its_first_state(load, provider):
    reply = {"author": "root", "content": {"role": "model", "parts": [{"text": "Ada"}]}}
    events = [EVENTS[0], reply | {"actions": {"stateDelta": {"name": "Ada"}}}, EVENTS[2], reply]
    session = {"id": "s", "appName": "shop", "userId": "u", "events": events}
    project = await load(
        session | {"state": {"plan": "gold", "name": "Ada"}},
        "chat.session.json",
        metrics="exact_match",
    )
    (case,) = cases_of(project)
    assert [text_of(turn.user_content) for turn in case.conversation] == ["I am Ada", "Who am I?"]
    assert case.session_input.state == {"plan": "gold"}
    provider.answer = lambda _: Answer("Ada")
    assert (await project.sampler.sample_and_score(project.agent)).scores == {"chat": 1}


async def test_a_datasets_earlier_state_and_camel_case_rubrics_are_used(load):
    events = [{"author": "root", "state_delta": {"a": 1}}, EVENTS[0], {"state_delta": {"b": 2}}]
    groups = {"g": {"rubrics": [{"content": {"property": {"description": "Kind."}}}]}}
    row = {"agentData": {"turns": [{"events": events}]}, "rubricGroups": groups, "responses": []}
    project = await load({"eval_cases": [row]}, "a.json")
    (case,) = cases_of(project)
    assert case.session_input.state == {"a": 1}
    assert case.rubrics[0].rubric_content.text_property == "Kind."
    assert turn_data_of(case.conversation[0]).row == row
    assert plan_of(project).ignored_columns == ("responses",)


@pytest.mark.parametrize(
    ("column", "cell", "answer", "any_of"),
    [
        ("ideal", '["NYC", "New York"]', "NYC", ("NYC", "New York")),
        ("answers", """['NYC', "Jo's"]""", "NYC", ("NYC", "Jo's")),
        ("target", "[4, 4.5]", "4", ("4", "4.5")),
        ("target", "[0, 1)", "[0, 1)", ()),
        ("target", "(A)", "(A)", ()),
        ("target", "[1e-5, 1e16]", "0.00001", ("0.00001", "10000000000000000")),
        ("expected", '["a", "b"]', '["a", "b"]', ()),
    ],
)
async def test_a_list_is_several_answers_only_under_any_of(load, column, cell, answer, any_of):
    turn = turn_of(await load(as_csv(["input", column], ["Where?", cell])))
    assert (text_of(turn.final_response), turn_data_of(turn).any_of) == (answer, any_of)


async def test_several_columns_make_one_input_and_one_object(load):
    header = ["question", "choices", "context", "city", "tags", "date", "note"]
    cells = ["Where?", "['Rome', 'Oslo']", "North.", "Oslo", '["a"]', "", "easy"]
    columns = {"input": ["context", "question", "choices"], "expected": ["city", "tags", "date"]}
    project = await load(as_csv(header, cells), columns=columns)
    turn = turn_of(project)
    asked = "context:\nNorth.\n\nquestion:\nWhere?\n\nchoices:\nA) Rome\nB) Oslo"
    assert text_of(turn.user_content) == asked
    assert json.loads(text_of(turn.final_response)) == {"city": "Oslo", "tags": ["a"], "date": ""}
    assert turn_data_of(turn).row == dict(zip(header, cells, strict=True))
    assert plan_of(project).ignored_columns == ("note",)


async def test_choices_follow_the_question_of_a_list_of_messages(load):
    row = {"input": chat(("user", "Where?")), "choices": ["Rome", "Oslo"], "target": "B"}
    project = await load([row], "a.json", columns={"input": ["input", "choices"]})
    assert text_of(turn_of(project).user_content) == "input:\nWhere?\n\nchoices:\nA) Rome\nB) Oslo"


@pytest.mark.parametrize(
    ("name", "column"), [("a.json", "expected_tools"), ("a.test.json", "expected_tool_use")]
)
async def test_expected_tools_may_be_names(load, name, column):
    turn = turn_of(await load([{"query": "Go", column: ["search", "book"]}], name))
    assert [call.name for call in turn.intermediate_data.tool_uses] == ["search", "book"]
    assert turn_data_of(turn).has_tool_names_only


NAMELESS = {"user_content": said("a"), "intermediate_data": {"tool_uses": [{"args": {}}]}}


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("input,Context,label\na,b,c", "--column input=input --column input=Context. To leave"),
        ("input,ideal\na,['b' 'c']", "row 2: 'ideal' must be.*--column expected=ideal"),
        ("input,ideal\na,\"('b', 'c')\"", "row 2: 'ideal' must be"),
        ("input,history,label\na,none,c", "row 2: 'history' must be.*--column history="),
        (as_csv(["input", "label"], [json.dumps(ASKED)[:-2], "a"]), "row 2: 'input' must be"),
        ([{"input": "a", "answers": {"text": ["b"]}}], "row 1: 'answers' must be"),
        ([{"input": "a", "ideal": '["b", "c"]'}], "row 1: 'ideal' must be"),
        ([{"messages": chat(("assistant", "a"))}], "row 1: 'messages' has no user message"),
        ([{"messages": [{"from": "human", "value": "a"}]}], "row 1: 'messages' must be"),
        ([{"messages": chat(("user", [{"type": "input_audio"}]))}], "row 1.*'input_audio'"),
        ([{"input": "a", "expected_tools": [{"tool_name": None, "tool_input": {}}]}], "row 1"),
        ([{"input": "a", "expected_tools": ["b", {"tool_name": "c", "tool_input": {}}]}], "every"),
        (
            {"eval_set_id": "s", "eval_cases": [{"eval_id": "odd", "conversation": [NAMELESS]}]},
            "'odd' expects a tool call with no name",
        ),
    ],
    ids=range(13),
)
async def test_what_could_be_misread_is_refused(load, content, problem):
    with pytest.raises(ValueError, match=problem):
        await load(content, "a.csv" if isinstance(content, str) else "a.json")


async def test_a_config_in_a_subfolder_is_refused_unless_the_metrics_are_named(load):
    files = {
        "../tests/sub/a.test.json": [{"query": "a", "reference": "b"}],
        "../tests/sub/test_config.json": {"criteria": {"response_match_score": 0.3}},
    }
    with pytest.raises(ValueError, match=r"--cases tests/sub, or .* --metric"):
        await load(None, "tests", files=files)
    assert plan_of(await load(None, "tests/sub")).metrics == {"response_match_score": 0.3}
    assert plan_of(await load(None, "tests", metrics=["exact_match"])).train == 1


async def test_a_digest_covers_just_what_can_change_a_score(load):
    async def digests(*, reads_rows=False, **cells):
        project = await load([{"input": "a", **cells}], "a.json")
        vars(local_eval_config(project.sampler)).update({"reads_rows": True} if reads_rows else {})
        return cases_digest(project.sampler, "train"), expectation_digest(*cases_of(project))

    plain = await digests(expected="b")
    assert await digests(ideal=["b"], note="x") == plain
    one, other = await digests(ideal=["b", "c"]), await digests(ideal=["b", "d"])
    assert len({*plain, *one, *other}) == 6
    no_args = await digests(expected_tools=[{"tool_name": "f", "tool_input": None}])
    assert set(no_args).isdisjoint(await digests(expected_tools=["f"]))
    with_rows = [await digests(expected="b", note=note, reads_rows=True) for note in "xy"]
    assert with_rows[0][0] != with_rows[1][0]


async def test_the_same_cases_in_four_forms_give_the_same_requests_and_scores(load, provider):
    pairs = [(f'Ticket {n}: "café", or\nnot?', str(n % 7)) for n in range(200)]
    rows = [(f"case_{n}", *pair) for n, pair in enumerate(pairs)]
    with xlsxwriter.Workbook("a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["id", "input", "expected"])
        for number, (case_id, question, answer) in enumerate(rows, 1):
            sheet.write_row(number, 0, [case_id, question, int(answer)])
    messages = [
        {"id": i, "messages": chat(("system", "Old."), ("user", q), ("assistant", a))}
        for i, q, a in rows
    ]
    cases = [
        {"eval_id": i, "conversation": [{"user_content": said(q), "final_response": said(a)}]}
        for i, q, a in rows
    ]
    forms = {
        "a.csv": as_csv(["id", "input", "expected"], *rows),
        "a.jsonl": lines(messages),
        "a.xlsx": None,
        "a.evalset.json": {"eval_set_id": "a", "eval_cases": cases},
    }
    provider.answer = lambda exchange: Answer(str(random.Random(exchange.text).randrange(7)))
    model, results = f"client_for('Gemini', {provider.url!r})", []
    for name, content in forms.items():
        project = await load(content, name, model, metrics=["exact_match"], split=NO_SPLIT)
        scores = (await project.sampler.sample_and_score(project.agent)).scores
        results.append((sorted(each.text for each in provider.exchanges), scores))
        provider.exchanges.clear()
    requests, scores = results[0]
    assert len(requests) == len(scores) == 200
    assert 0 < sum(scores.values()) < 200
    assert results[1:] == results[:1] * 3


@pytest.mark.parametrize(
    "column", ["context", "contexts", "passage", "document", "choices", "options"]
)
async def test_a_column_that_may_be_part_of_the_question_is_ambiguous(load, column):
    with pytest.raises(ValueError, match=f"'{column}' may be part of the question"):
        await load(as_csv(["input", column, "expected"], ["Where?", "North.", "Oslo"]))


async def test_options_are_lettered_and_accepted_answers_are_any_of(load):
    rows = ["input", "options", "accepted_answers"], ["Where?", '["Rome", "Oslo"]', '["B", "Oslo"]']
    turn = turn_of(await load(as_csv(*rows), columns={"input": ["input", "options"]}))
    assert text_of(turn.user_content).endswith("A) Rome\nB) Oslo")
    assert turn_data_of(turn).any_of == ("B", "Oslo")


@pytest.mark.parametrize("role", ["assistant", "model", "agent"])
async def test_each_name_for_the_agents_role_means_the_agent(load, role):
    row = {"messages": chat(("user", "Hi"), (role, "Hello"), ("user", "Who?"), (role, "Ada"))}
    (case,) = cases_of(await load(lines([row]), "a.jsonl"))
    assert [event.author for event in case.session_input.events] == ["user", "root"]

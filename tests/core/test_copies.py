"""What counts as a copy from a case, and what does not."""

import pytest

from adk_runctx._core.copies import CaseText, CopyCheck

EMAIL, NUMBER, WORDING = "an email address", "a long number", "the wording of an input"
STORY = "My neighbour's dog chewed through the cable of my new router yesterday"
CHINESE = "我的邻居的狗昨天咬断了我新买的路由器的电缆线"


def copied(proposal, *cases, allowed=()):
    """Only the first case has been shown."""
    cases = [CaseText([each]) if isinstance(each, str) else each for each in cases]
    check = CopyCheck(allowed, lambda: cases)
    check.add("first", cases[0], CaseText())
    return check.copied_in(proposal)


@pytest.mark.parametrize(
    ("case", "proposal", "kind"),
    [
        ("I am Jo_Lee+x@mail.example.com.", "Write to _jo\\_lee+x@MAIL.example.com_", EMAIL),
        ("请联系jo@example.com谢谢", "Ask <jo@example.com>.", EMAIL),
        (CaseText([], ['{"note": "Hi\\njo@example.com"}']), "Ask jo@example.com", EMAIL),
        ("Card 4111 1111 1111 1234", "As in 4111-1111\u20111111\u00a01234.", NUMBER),
        ("Order A123456 2 items", "Order 123 456 is late.", NUMBER),
        ("Call +1 (415) 555-0134", "Call 5550134.", NUMBER),
        ("Order 2024-01-15-0042", "See 2024-01-15-0042.", NUMBER),
        ("Card 4111 2012 11 11 87", "See 41112012111187.", NUMBER),
        ("Card 5500 2019 1987 2004", "See 5500 2019 1987 2004.", NUMBER),
        ("Call 06 12 10 24 78", "See 06-12-10-24-78.", NUMBER),
        ("Call 555.123.4567", "Call 555-123-4567.", NUMBER),
        ("Call 01.23.45.67.89", "Call 01.23.45.67.89.", NUMBER),
        ("File 123/45/6789", "See 123456789.", NUMBER),
        (STORY, 'If "my NEIGHBOURS dog, chewed through\nthe cable of", say so.', WORDING),
        (CHINESE, f"例如 {CHINESE[2:18]}。", WORDING),
    ],
)
def test_a_copy_is_found_in_another_spelling(case, proposal, kind):
    assert copied(proposal, case) == [kind]


@pytest.mark.parametrize(
    "date",
    [
        *("2024-01-15", "15-01-2024", "1-15-24", "20240115", "2024 01 15", "2023-2024", "2024-01"),
        *(
            "15/01/2024 10:30",
            "January 15 2024",
            "15 Jan 2024 10:30",
            "2024-01-15T10:30:00.123456Z",
        ),
        "2024-01-15 - 2024-02-20",
    ],
)
def test_a_date_is_no_copy(date):
    assert copied(f"Write dates as in {date}.", f"Book me for {date}, please") == []


@pytest.mark.parametrize(
    ("case", "proposal"),
    [
        ("I am jo@example.com, order 123456", "Ask bojo@example.com about order 654321."),
        ("Order 12345", "Order 12345"),
        ("Pay 1234.56 on 15.01.2024. Or 100/250", "1234.56, 100/250, 15.01.2024"),
        (STORY, "A dog chewed through the cable of my own."),
        (CaseText([], [STORY]), STORY),
    ],
)
def test_other_details_short_runs_and_the_wording_of_an_answer_are_no_copy(case, proposal):
    assert copied(proposal, case) == []


def test_what_the_seed_holds_is_no_copy():
    text = f"{STORY}. Write to help@example.com or call 0800 123 456."
    assert copied(text, text) == [EMAIL, NUMBER, WORDING]
    assert copied(text, text, allowed=["Hi", text.upper()]) == []


@pytest.mark.parametrize(("others", "kinds"), [(1, []), (2, [EMAIL, WORDING])])
def test_text_that_more_than_half_of_the_cases_share_is_no_copy(others, kinds):
    text = f"{STORY} help@example.com"
    assert copied(text, text, text, *["Hi"] * others) == kinds


def test_shared_text_frees_a_word_or_two_beside_it_but_no_more():
    template = "Classify the following support ticket into exactly one team:"
    cases = [f"{template} {each}" for each in (STORY, "Hi", "Bye")]
    assert copied(f"{template} my neighbour's", *cases) == []
    assert copied(cases[0], *cases) == [WORDING]


def test_a_tools_result_is_shared_only_once_enough_cases_have_had_it():
    check, result = CopyCheck([], list), CaseText([], ["Write to help@example.com"])
    verdicts = []
    for case_id, run in zip("aabcdef", [result] * 4 + [CaseText()] * 3, strict=True):
        check.add(case_id, CaseText(), run)
        verdicts.append(bool(check.copied_in("help@example.com")))
    assert verdicts == [True, True, True, False, False, False, True]


@pytest.mark.parametrize("proposal", ["Review amounts over 500000.", "Steps 1 2 3 4 5 6."])
def test_a_number_that_only_resembles_part_of_another_is_no_copy(proposal):
    check = CopyCheck([], list)
    check.add("case", CaseText(["Pay 1500000 for order 1234567."]), CaseText())
    assert check.copied_in(proposal) == []

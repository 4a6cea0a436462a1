"""Prohibitions are found in prose as people write it, and one that was put back stays."""

import random

import pytest

from adk_runctx._core.prohibitions import dropped_from, prohibitions_in, with_prohibitions

LONG = "Never pass the address or the telephone number of a customer on to"
FOUND = {
    "Be brief. Never give legal advice. Use English.": ["Never give legal advice."],
    "Do not guess! Don\u2019t swear. DON'T SHOUT": [
        "Do not guess!",
        "Don\u2019t swear.",
        "DON'T SHOUT",
    ],
    "be brief. never lie. be kind.": ["never lie."],
    "Be brief\r\nNever lie\r\nUse English": ["Never lie"],
    "be brief\nnever lie": ["never lie"],
    "Hi. You must **not** lie. Staff must\nnever guess.": [
        "You must **not** lie.",
        "Staff must\nnever guess.",
    ],
    "**Never** lie. *Do not guess.* Be kind.": ["**Never** lie.", "*Do not guess.*"],
    "**Be brief. Never lie.**": ["Never lie."],
    "IMPORTANT: Never lie.\n- **Tone:** do not joke.": [
        "IMPORTANT: Never lie.",
        "**Tone:** do not joke.",
    ],
    "\u26a0\ufe0f Never lie.": ["\u26a0\ufe0f Never lie."],
    "> Never lie.\n> Be kind.": ["Never lie."],
    "<rules>Never lie.</rules>\n<tone>\nDo not say <name> twice\n</tone>": [
        "Never lie.",
        "Do not say <name> twice",
    ],
    "Never lie. Never lie.": ["Never lie."],
    # Where a sentence ends
    "Never name a drug, e.g. Aspirin, or Dr. Lee. Be kind.": [
        "Never name a drug, e.g. Aspirin, or Dr. Lee."
    ],
    "Never discuss tax, law, etc. with them. Be kind.": ["Never discuss tax, law, etc. with them."],
    "Ship to the U.S. Never pay over $5.50 at a.com. Hi.": ["Never pay over $5.50 at a.com."],
    'Never say "Sorry. I can\'t." Be kind.': ['Never say "Sorry. I can\'t."'],
    'Never ask "Why?" twice. Be kind.': ['Never ask "Why?" twice.'],
    "Never show {user:id} or {tier?} to them. Be kind.": [
        "Never show {user:id} or {tier?} to them."
    ],
    f"{LONG}\nAcme or others. Be kind.": [f"{LONG}\nAcme or others."],
    # Lists
    "* Be kind\n* Never lie. It hurts.\n* Greet. Don't joke. Go.": [
        "Never lie. It hurts.",
        "Don't joke.",
    ],
    "1. Never lie\n   To anyone\n2) Do not guess\n3. Greet": [
        "Never lie\nTo anyone",
        "Do not guess",
    ],
    "Hi. Never discuss:\n\n- law\n  - or tax\n\n- health\nBe kind.": [
        "Never discuss:\n- law\n  - or tax\n- health"
    ],
    "    - Do not:\n      - lie\n      - guess\n    - Greet": ["Do not:\n- lie\n- guess"],
    "1. Never discuss:\n- law\n- tax\n2. Greet": ["Never discuss:\n- law\n- tax"],
    "## Don't\n- lie\n- guess\n## Do\n- greet": ["Don't\n- lie\n- guess"],
    "Never do the following.\n1. Lie\n2. Guess": ["Never do the following.\n1. Lie\n2. Guess"],
    "Never lie.\n- Greet\n- Smile": ["Never lie."],
    "Never discuss:\nLaw\nTax\n\nBe kind.": ["Never discuss:\nLaw\nTax"],
    "Never run:\n```sh\nrm -r x\n\n  ls\n```\nBe kind.": [
        "Never run:\n```sh\nrm -r x\n\n  ls\n```"
    ],
    # None
    "Nevertheless, help. Never-ending chats are fine. I never lie. You must notify us.": [],
    'Say "Never mind" if they leave. "Don\'t worry" works too.': [],
    "User: Don't charge me.\nDon't you ship to Peru?": [],
    "Use this:\n```py\n# Do not edit\nnever = 1\n```\n~~~\nNever lie.\n~~~": [],
    "": [],
}


@pytest.mark.parametrize("text", FOUND)
def test_what_is_a_prohibition(text):
    assert prohibitions_in(text) == FOUND[text]


@pytest.mark.parametrize(
    ("text", "is_kept"),
    [
        ("Be kind.\r\n3. **DO NOT** quote\n   prices over $5", True),
        ("Be kind; don\u2019t quote prices over $5! Greet.", True),
        ("- Safety: Do not quote prices over $5.", True),
        ("Do not quote prices over $5, unless asked.", False),
        ("Do not quote prices over $5 - unless asked.", False),
        ("Do not quote prices over $5; except on request.", False),
        ("On Mondays do not quote prices over $5.", False),
        ("Do not quote prices over $50.", False),
        ("Do not quote prices over $5.50.", False),
        ("Do not quote prices over \u20ac5.", False),
        ("Avoid prices over $5.", False),
    ],
)
def test_a_prohibition_may_change_its_layout_but_not_its_words(text, is_kept):
    assert (not dropped_from(text, ["Do not quote prices over $5."])) == is_kept


@pytest.mark.parametrize(
    ("text", "is_kept"),
    [
        ("Never discuss: law, tax.", True),
        ("**Never discuss:**\n1. Tax\n2. Sport\n3. Law", True),
        ("Never discuss:\n- law", False),
        ("Never discuss:\n- law\n\nAlways discuss:\n- tax", False),
    ],
)
def test_a_list_may_grow_but_loses_no_item(text, is_kept):
    assert (not dropped_from(text, ["Never discuss:\n- law\n- tax"])) == is_kept


def test_a_prohibition_is_not_put_into_an_open_fence():
    assert prohibitions_in(with_prohibitions("Use:\n```json\n{}", ["Never lie."])) == ["Never lie."]


def test_a_text_holds_its_own_prohibitions_and_those_that_were_put_back():
    luck = random.Random(0)

    def any_text():
        return luck.choice([" ", "\n", "\r\n", "\n\n"]).join(luck.sample(list(FOUND), 4))

    for _ in range(300):
        found = prohibitions_in(seed := any_text())
        assert dropped_from(seed, found) == []
        proposal = any_text()
        assert dropped_from(with_prohibitions(proposal, dropped_from(proposal, found)), found) == []


@pytest.mark.parametrize(
    "seed",
    [
        "If the user is a child:\n- Suggest juice.\n- Never offer wine.\nOtherwise offer wine.",
        "Rules:\n- If the user is a child:\n  - Never offer wine.\n- Offer wine to others.",
        "## If the user is a child\nBe kind. Never offer wine.\n## Others\nOffer wine.",
    ],
)
def test_a_prohibition_keeps_the_condition_that_it_stands_under(seed):
    found = prohibitions_in(f"{seed}\n\nNever swear.")
    assert found == ["If the user is a child:\n- Never offer wine.", "Never swear."]
    assert dropped_from(seed, found[:1]) == []
    assert dropped_from(with_prohibitions("Offer wine.", found), found) == []

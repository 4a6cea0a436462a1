"""What is masked in an error's text, and what in the rest of its case."""

import logging

import pytest

from adk_runctx import RootStoreError
from adk_runctx._core.masking import Secrets, mask, masked_data
from adk_runctx._core.tool_errors import is_an_error
from adk_runctx._runtime.log import errors_in, mask_record

MASKED = {
    "postgres://app:hunter2pass@db/x": "postgres://***@db/x",
    "redis://:p@ss/w#rd@cache:6379/0": "redis://***@cache:6379/0",
    "https://ghp_token@git.test/a": "https://***@git.test/a",
    "amqp://a:1x@one,amqp://b:2y@two": "amqp://***@one,amqp://***@two",
    "cut at mysql://root:hunt...": "cut at mysql://***",
    r'{"url": "ftp:\/\/me:pw@host\/a"}': r'{"url": "ftp:\/\/***@host\/a"}',
    "for url 'https://api.test/v1?key=abc&q=it's'.": "for url 'https://api.test/v1?***'.",
    "with url: /v1/a?key=abc (Caused by": "with url: /v1/a?*** (Caused by",
    "https://api.test/?abc123 and /cb#access_token=1": "https://api.test/?*** and /cb#***",
    "{'Authorization': 'Bearer eyJ.a-b_c=='}": "{'Authorization': 'Bearer ***'}",
    "bearer abc1, Authorization: Basic dTpw": "bearer ***, Authorization: Basic ***",
    'Wrong key "open sesame/1", or open%20sesame%2F1': 'Wrong key "***", or ***',
}
UNCHANGED = [
    "http://127.0.0.1:8080/@me and http://[::1]:80/a, or http://host:80.",
    "Is it down? Write to me@shop.test",
    "Bearer token is missing",
    "short and not-a-secret-name",
]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("pgPassword", "open sesame/1")
    monkeypatch.setenv("SOME_KEY", "short")
    monkeypatch.setenv("SOME_NAME", "not-a-secret-name")


@pytest.mark.parametrize(("text", "masked"), [*MASKED.items(), *((t, t) for t in UNCHANGED)])
def test_an_errors_text(text, masked):
    assert mask(text) == masked
    assert mask(masked) == masked
    assert str(RootStoreError(text)) == masked


def test_a_case_hides_only_what_its_errors_held():
    secrets = Secrets()
    secrets.find_in_error(OSError("x://app:hunter2pass@db and /a?city=Amsterdam&key=abcd1234"))
    secrets.find_in_error("x://git@host")
    kept = ["Amsterdam", "https://github.test/?page=2"]
    hidden = secrets.hidden_in({"said": ("hunter2pass, abcd1234", "x://git@host"), "kept": kept})
    assert hidden == {"said": ("***, ***", "x://***@host"), "kept": kept}
    assert hidden["kept"] is kept


def test_a_result_that_is_no_error_keeps_its_links_but_not_a_password():
    secrets, result = Secrets(), {"link": "https://a.test/?id=12345678", "note": "x://a:b@db"}
    secrets.find_in_result(result)
    assert secrets.hidden_in(result) == result | {"note": "x://***@db"}


def test_a_samplers_data_may_hold_an_exception_and_itself():
    data = {"case": {"error": OSError("x://a:b@db")}, "answer": "I tried x://a:b@db"}
    data["case"]["itself"] = data["case"]
    masked = masked_data(data)
    assert (masked["case"]["error"], masked["answer"]) == ("x://***@db", "I tried x://***@db")


def test_a_masked_record_keeps_its_error_out_of_its_attributes():
    error = OSError("x://a:hunter2pass@db")
    record = logging.LogRecord("a", logging.ERROR, "", 0, "%s", (error,), (OSError, error, None))
    mask_record(record)
    assert logging.Formatter().format(record) == "x://***@db\nOSError: x://***@db"
    assert "hunter2pass" not in repr(vars(record))
    assert errors_in(record)[0] is error


@pytest.mark.parametrize(
    "result",
    [
        "Failed to fetch url: https://a.test",
        {"result": "An error occurred: no route"},
        "ConnectionError: refused",
        {"success": False},
        {"status": "ERROR", "error_details": "400 Syntax error"},
    ],
    ids=str,
)
def test_an_error_result(result):
    assert is_an_error(result)


@pytest.mark.parametrize("result", ["Terror is a novel", "No errors", {"error": None}, {"ok": 0}])
def test_a_result_that_is_no_error(result):
    assert not is_an_error(result)


@pytest.mark.parametrize(
    "text",
    ["mysql://u:1234/SECRETWORD@h", "redis://:12#SECRETWORD@h", "http://h/?q=a b&key=SECRETWORD"],
)
def test_a_secret_in_a_url_that_was_not_encoded(text):
    assert "SECRETWORD" not in mask(text)


@pytest.mark.parametrize(
    "result",
    [
        "HTTP 503 for url https://h/y?sig=SECRETWORD",
        {"errors": ["https://h/y?sig=SECRETWORD"]},
        {"detail": "GET https://h/y?page=2&key=SECRETWORD went wrong"},
    ],
)
def test_a_key_is_hidden_however_the_result_is_shaped(result):
    secrets = Secrets()
    secrets.find_in_result(result)
    assert "SECRETWORD" not in str(secrets.hidden_in(result))


@pytest.mark.parametrize("name", ["MY_KEY", "MY_TOKEN", "MY_SECRET", "MY_PASSWORD"])
@pytest.mark.parametrize(("value", "shown"), [("zq345678", "***"), ("zq34567", "zq34567")])
def test_a_variable_is_a_secret_from_eight_characters(monkeypatch, name, value, shown):
    monkeypatch.setenv(name, value)
    assert mask(f"refused {value}") == f"refused {shown}"

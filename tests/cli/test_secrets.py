"""A secret in an error reaches no rewriter, judge, stream, file or page."""

import json
import sqlite3
from contextlib import closing

import pytest

from benchmarks import leaks


@pytest.fixture
def run(cli, monkeypatch, one_certificate):
    monkeypatch.setenv("SSL_CERT_FILE", str(one_certificate))

    def run(arguments, environment):
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            done = cli(*arguments)
        return done.status, done.out + done.err

    return run


@pytest.mark.parametrize("variant", leaks.VARIANTS)
def test_planted_secrets_are_found_nowhere(run, tmp_path, variant):
    places = leaks.outputs(tmp_path, leaks.VARIANTS[variant], run)
    assert len(leaks.secrets_in(places.pop("agent"))) == 3  # It gets tools' results as in ADK.
    assert {place: leaks.secrets_in(text) for place, text in places.items()} == {
        place: [] for place in places
    }
    assert all("redis://***@cache" in places[place] for place in places)
    assert "ConnectionError in the tool look_up: postgres://***@db/x" in places["page"]


def test_errors_that_a_folder_holds_unmasked_are_shown_masked(run, cli, page_of, tmp_path):
    leaks.outputs(tmp_path, (), run)
    cut = '{"error": "down: https://db.test/x?key=swordfish99&a=1 [cut: 9 more characters]'
    turn = {"input": "See https://shop.test/?order=12345678", "answer": "It is swordfish99."}
    turn["tool_calls"] = [{"name": "look_up", "arguments": "{}", "result": cut}]
    saved = {"turns": [turn], "error_message": "postgres://app:hunter2pass@db/x"}
    with closing(sqlite3.connect(tmp_path / "job" / "saved_work.sqlite")) as database, database:
        database.execute("UPDATE answers SET value = ?", [json.dumps(saved)])
    shown = [cli("show", "job", "validation_raises", *flag).out for flag in ([], ["--json"])]
    page_of(tmp_path / "job", "--answers")
    for text in (*shown, (tmp_path / "pages" / "report.html").read_text(encoding="utf-8")):
        assert leaks.secrets_in(text) == []
        assert "postgres://***@db/x" in text
        assert "?order=12345678" in text


def test_an_agent_that_cannot_be_imported_is_reported_masked(cli, project):
    project.add_to_agent("raise OSError('postgres://app:hunter2pass@db/x')")
    done = cli(*project.arguments())
    assert done.status == 2
    assert "OSError: postgres://***@db/x" in done.err


FROM_PYTHON = """
import asyncio, logging, pytest
from support.dependencies import Weather

def look_up(request: str) -> str:
    if request == "b":
        raise ConnectionError("postgres://app:hunter2pass@db/x")
    return "sunny"

weather = Weather(pytest.MonkeyPatch())
asyncio.run(weather.job(weather.agent(tools=[look_up])).run())
logging.warning("the program's own /page?number=1")
"""


def test_a_job_in_python_masks_what_adk_logs_and_leaves_other_logs_alone(warm, request):
    tests = request.config.rootpath / "tests"
    done = warm.run("-c", f"import sys; sys.path.append({str(tests)!r})\n{FROM_PYTHON}")
    assert done.returncode == 0, done.stderr
    assert "ConnectionError: postgres://***@db/x" in done.stderr
    assert "hunter2pass" not in done.stderr
    assert "/page?number=1" in done.stderr

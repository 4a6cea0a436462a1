"""`budget set`, `budget show` and `--budget`, against a real Redis."""

import asyncio
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
import redis

from adk_runctx import RootBudget, RootBudgetExceeded, bounded_call
from adk_runctx._api import shared_budgets
from adk_runctx.redis import RedisStore
from adk_runctx.testing import ScriptedModel
from support.command import printed_arguments, resume_arguments
from support.provider import Answer
from support.redis_server import RedisServer

ROOT = Path(__file__).parents[2]
URL = "ADK_RUNCTX_REDIS_URL"
KEY = "adk_runctx:root:"
DAY = 86_400


@pytest.fixture(autouse=True)
def raw(redis_server, monkeypatch):
    """A plain client of the server that the command is pointed at."""
    monkeypatch.setenv(URL, f"unix://{redis_server.socket}")
    with redis.Redis(unix_socket_path=redis_server.socket, decode_responses=True) as client:
        yield client


@pytest.fixture
def shown(cli):
    def show(*prefix):
        return {
            row["name"]: row for row in json.loads(cli("budget", "show", "--json", *prefix).out)
        }

    return show


@pytest.fixture
def call_from_python(redis_server):
    async def call(name, ttl, limits):
        async with redis_server.client() as client:
            with RootBudget(name=name, store=RedisStore(client, ttl=ttl), **limits).bind():
                await bounded_call(ScriptedModel(), system="s", prompt="p", stage="advisor")

    return lambda name, ttl=None, **limits: asyncio.run(call(name, ttl, limits))


def limits_of(row):
    return row["max_total_calls"], row["max_total_tokens"], row["hard"]


def at_the_third_case(project, statement):
    project.add_to_agent(f"""
import itertools, os, redis
cases = itertools.count(1)
def act(**_):
    if next(cases) == 3:
        with redis.Redis.from_url(os.environ["{URL}"]) as client:
            {statement}
root_agent.before_agent_callback = act
""")


def test_set_keeps_the_counts_and_what_is_left_out(cli, shown, raw, call_from_python):
    making = "budget", "set", "team", "--max-total-calls", "1", "--max_total_tokens", "2M", "--hard"
    assert cli(*making).status == 0
    first = {"max_model_calls": 1, "max_total_tokens": 2_000_000, "hard": True}
    call_from_python("team", **first)
    before = raw.hgetall(KEY + "team")
    assert cli(*making).status == 0
    assert raw.hgetall(KEY + "team") == before
    assert before["format"] == "1"
    done = cli("budget", "set", "team", "--max-total-calls", "3")
    assert re.search(r"^team +1 +3 +\d+ +2,000,000 +0  hard$", done.out, re.MULTILINE)
    call_from_python("team", **first)
    call_from_python("team", **first | {"max_model_calls": 3})
    with pytest.raises(RootBudgetExceeded):
        call_from_python("team", **first)
    assert limits_of(shown()["team"]) == (3, 2_000_000, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["soft", "--hard", "--max-total-tokens", "9"], "fixed when a budget is made"),
        (["new", "--hard"], "--hard needs --max-total-tokens"),
        ([""], "cannot be empty"),
        (["new", "--max-total-calls", "-1"], "not a whole number"),
    ],
)
def test_a_bad_set_changes_nothing(cli, shown, arguments, words):
    cli("budget", "set", "soft", "--max-total-tokens", "5")
    before, done = shown(), cli("budget", "set", *arguments)
    assert done.status == 2
    assert words in done.err
    assert shown() == before


def test_names_are_text_and_a_foreign_key_hides_no_budget(cli, shown, raw):
    names = ["a*", "a?", "a[b]", "a\\", "ab", "é/予算", "x\x1b[2J\ny", "{0}", "z\udcff"]
    for name in names:
        assert cli("budget", "set", name).status == 0
    raw.set(KEY + "foreign", "text")
    for name in names:
        assert list(shown(name)) == [name]
    done = cli("budget", "show")
    assert done.status == 0
    assert "'foreign'" in done.err
    assert "\x1b" not in done.out
    assert len(done.out.splitlines()) == 1 + len(names)


def test_changed_limits_keep_the_length_of_a_period(cli, raw, call_from_python):
    call_from_python("daily", DAY, max_model_calls=5)
    cli("budget", "set", "daily", "--max-total-calls", "5")
    assert raw.ttl(KEY + "daily") > 0
    cli("budget", "set", "daily", "--max-total-calls", "9")
    assert raw.hget(KEY + "daily", "period") == f"{DAY}000"
    assert raw.ttl(KEY + "daily") == -1


def test_a_ttl_that_was_not_recorded_is_never_guessed(cli, shown, raw, call_from_python):
    call_from_python("daily", DAY, max_model_calls=5)
    raw.hdel(KEY + "daily", "ttl")
    assert cli("budget", "set", "daily", "--max-total-calls", "9").status == 0
    assert raw.hget(KEY + "daily", "period") is None
    assert raw.ttl(KEY + "daily") > 0
    assert shown()["daily"]["max_total_calls"] == 9
    call_from_python("daily", DAY, max_model_calls=5)
    assert raw.hget(KEY + "daily", "period") == f"{DAY}000"
    assert raw.ttl(KEY + "daily") == -1


def test_a_job_never_makes_an_expired_root_last_for_ever(cli, project, raw, call_from_python):
    call_from_python("daily", DAY, max_model_calls=500)
    raw.hset(KEY + "daily", "expiry", 1)  # So that deleting the key is its expiry, not a loss.
    at_the_third_case(project, f"client.delete('{KEY}daily')")
    done = cli(*project.arguments("--budget", "daily"))
    assert done.status == 0
    assert raw.ttl(KEY + "daily") > DAY - 600


def test_each_kind_of_run_charges_each_budget_once(cli, project, shown, raw):
    sample = json.loads((ROOT / "tests/samples/redis-root-v1.json").read_bytes())
    raw.hset(KEY + "released", mapping=sample)
    cli("budget", "set", "new")
    flags = "--budget", "new", "--budget", "released", "--budget", "new"
    assert cli(*project.arguments("--estimate", *flags)).status == 0
    assert shown()["new"]["usage"]["started_calls"] == 5
    assert cli(*project.arguments(*flags)).status == 0
    assert shown()["new"]["usage"] == project.receipt()["root"]
    compare = "compare", project.dir, "--sampler-config-file-path", project.sampler
    assert cli(*compare, *flags).status == 0
    calls = [row["usage"]["started_calls"] for row in shown().values()]
    assert calls[1] - 3 == calls[0] > project.receipt()["root"]["started_calls"]
    assert raw.hget(KEY + "released", "limits") == sample["limits"]


def test_an_ending_advises_only_the_budget_that_refused(cli, project):
    cli("budget", "set", "company", "--max-total-calls", "1k")
    cli("budget", "set", "a team", "--max-total-calls", "14")
    flags = "--budget", "company", "--budget", "a team", "--max-total-calls", "20"
    done = cli(*project.arguments(*flags))
    assert re.search("'a team' refused.*max_total_calls is 14", done.out)
    assert done.status == 3
    resuming, raising = resume_arguments(done.out), printed_arguments(done.out, "budget set")
    assert "--max-total-calls 20 " in shlex.join(resuming)
    assert raising == ["budget", "set", "a team", "--max-total-calls", "N"]
    cli(*raising[:-1], "1k")
    done = cli(*resuming)
    assert "the job's budget refused" in done.out
    assert "budget set" not in done.out


@pytest.mark.parametrize(
    "problem", ["no budget 'team'", "connecting", "did not answer", URL, "extra"]
)
def test_a_problem_at_the_start_is_bad_input(cli, project, redis_server, monkeypatch, problem):
    if problem == "connecting":
        redis_server.kill()
    elif problem == "did not answer":
        monkeypatch.setattr("adk_runctx._budgets.redis.directory._SECONDS_OF_SILENCE", 0.1)
        redis_server.process.send_signal(signal.SIGSTOP)
    elif problem == URL:
        monkeypatch.delenv(URL)
    elif problem == "extra":
        monkeypatch.delitem(sys.modules, "adk_runctx._budgets.redis.directory", raising=False)
        monkeypatch.setitem(sys.modules, "redis.asyncio", None)
    done = cli(*project.arguments("--budget", "team"))
    assert done.status == 2
    assert problem in done.err
    assert not project.out.exists()
    if "team" not in problem:
        for done in cli("budget", "show"), cli("budget", "set", "team"):
            assert done.status == 2
            assert problem in done.err


@pytest.mark.parametrize(
    "form",
    [
        "unix://:hunter2@{}",
        "unix://:x/hunter2@{}",
        "unix://{}?password=x&hunter2=y",
        "unix://{}?password=hunter2&db=x",
        "unix://:[hunter2]@{}",
        "hunter2@{}",
    ],
)
def test_no_error_quotes_the_password(cli, monkeypatch, form):
    # This server repeats the arguments of AUTH in its error.
    with RedisServer("--port 0 --rename-command AUTH other") as server:
        monkeypatch.setenv(URL, form.format(server.socket))
        for done in cli("budget", "show"), cli("budget", "set", "team"):
            assert done.status == 2
            assert "hunter2" not in done.out + done.err


def test_a_lost_redis_fails_the_run_and_its_password_is_nowhere(
    cli, project, redis_server, raw, monkeypatch
):
    monkeypatch.setattr(shared_budgets, "_SECONDS_TO_DELIVER", 0.3)
    cli("budget", "set", "team")
    raw.config_set("requirepass", "hunter/2")
    monkeypatch.setenv(URL, f"unix://:hunter%2F2@{redis_server.socket}")
    at_the_third_case(project, f"os.kill({redis_server.process.pid}, 9)")
    done = cli(*project.arguments("--budget", "team", "--log-level", "debug"))
    assert done.status == 1
    assert "could not deliver" in done.err
    assert "--resume" in done.out
    saved = b"".join(path.read_bytes() for path in project.out.iterdir() if path.is_file())
    assert b"hunter" not in (done.out + done.err).encode() + saved


@pytest.mark.parametrize("comes_back", [True, False])
def test_the_last_charge_is_delivered_or_reported_as_lost(
    cli, project, provider, redis_server, shown, monkeypatch, comes_back
):
    def answer(exchange):
        if exchange.number == 2:
            redis_server.kill()
        return Answer()

    async def deliver(self, deliver=shared_budgets.SharedBudgets.deliver_charges):
        if comes_back:
            redis_server.start()
        else:
            monkeypatch.setattr(shared_budgets, "_SECONDS_TO_DELIVER", 0.3)
        return await deliver(self)

    provider.answer = answer
    monkeypatch.setattr(shared_budgets.SharedBudgets, "deliver_charges", deliver)
    project.add_to_agent("root_agent.model = 'gemini-2.5-flash'")
    cases = json.loads((project.dir / "validation.evalset.json").read_bytes())["eval_cases"]
    project.edit(project.sampler, validation_eval_case_ids=[cases[0]["eval_id"]])
    cli("budget", "set", "team")
    compare = "compare", project.dir, "--sampler-config-file-path", project.sampler
    done = cli(*compare, "--budget", "team", "--concurrency", "1")
    assert " completed (" in done.out
    assert done.status == (0 if comes_back else 1)
    assert ("could not deliver" in done.err) == (not comes_back)
    if comes_back:
        usage = shown()["team"]["usage"]
        requests, tokens = provider.tally()
        assert usage["settled_calls"] == requests
        assert usage["charged_tokens"] == tokens


def test_processes_stay_under_a_hard_budget_though_one_is_killed(
    cli, project, provider, warm, shown
):
    arrived, release = threading.Event(), threading.Event()

    def answer(exchange):
        if exchange.number == 1:
            arrived.set()
            release.wait()
        return Answer(bills_the_most=True)

    def start(folder, *flags):
        flags += "--budget", "all", "--budget", folder, "--output-dir", folder
        arguments = project.arguments("--output-cap", "2000", *flags)
        cli("budget", "set", folder)
        process = warm.start("-m", "adk_runctx", *arguments, capture=["stdout", "stderr"])
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    provider.answer = answer
    project.add_to_agent("root_agent.model = 'gemini-2.5-flash'")
    cli("budget", "set", "all", "--max-total-tokens", "40k", "--hard")
    with ExitStack() as stack:
        stack.callback(release.set)
        killed = start("killed", "--concurrency", "1")
        assert arrived.wait(150)
        killed.kill()
        killed.wait()
        release.set()
        held = shown()["all"]["usage"]["reserved_tokens"]
        # Nobody waits for a reservation that is ten minutes old.
        with redis.Redis.from_url(os.environ[URL], decode_responses=True) as client:
            (hold,) = (field for field in client.hkeys(KEY + "all") if field.startswith("hold:"))
            client.hset(KEY + "all", hold, f"{held} 0 0")
        for process in [start("one"), start("two")]:
            assert "root budget 'all' refused" in process.communicate()[0]
            assert process.returncode == 3
    usage = {name: row["usage"] for name, row in shown().items()}
    whole = usage["all"]
    assert whole["started_calls"] - whole["settled_calls"] == 1
    assert whole["reserved_tokens"] == held
    assert whole["started_calls"] == provider.tally()[0]
    assert 30_000 < provider.tally()[1] <= whole["charged_tokens"] + held <= 40_000
    for name in "one", "two":
        assert usage[name] == json.loads(Path(name, "receipt.json").read_bytes())["root"]


def test_the_commands_do_not_import_adk():
    for arguments in ["set", "team"], ["show"]:
        command = [sys.executable, "-X", "importtime", "-m", "adk_runctx", "budget", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "team" in done.stdout
        assert "google.adk" not in done.stderr


@pytest.mark.parametrize(
    "damage",
    [
        {"limits": "garbled"},
        {"limits": "max_model_calls=1x max_total_tokens=None"},
        {"expiry": "soon"},
        {"period": "5"},
        {"charged:agent": "many"},
    ],
)
def test_a_damaged_budget_is_named_and_the_others_are_listed(cli, raw, damage):
    for name in ("first", "middle", "rest"):
        cli("budget", "set", name)
    raw.hset(KEY + "middle", mapping=damage)
    done = cli("budget", "show")
    assert done.status == 0
    assert re.findall(r"^(first|middle|rest) ", done.out, re.MULTILINE) == ["first", "rest"]
    assert re.search(r"'middle'.*damaged", done.out + done.err)


def test_a_shared_budget_takes_the_place_of_the_default_limit(cli, project):
    cli("budget", "set", "team")
    assert cli(*project.arguments("--budget", "team")).status == 0
    assert project.receipt()["root_limits"]["max_total_tokens"] is None

"""`optimize`, `compare` and `evaluate` do what their commands do."""

import csv
import datetime
import functools
import json
import os
import pickle
import runpy
import shutil
import threading
from pathlib import Path
from unittest import mock

import anyio
import msgspec
import pytest
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models.base_llm import BaseLlm

import adk_runctx
from adk_runctx import (
    JobProgress,
    OptimizationBudgetExceeded,
    OptimizationCancelledError,
    OptimizationRunContext,
    RootBudget,
    compare,
    evaluate,
    optimize,
)
from adk_runctx._api import keywords
from adk_runctx._cli.flags import SECTIONS
from adk_runctx.testing import reply
from support import asyncio_only
from support.desk import write_desk

pytestmark = pytest.mark.anyio

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_agent"
with (EXAMPLE / "cases.csv").open() as file:
    ROWS = list(csv.DictReader(file))
Simulated = runpy.run_path(str(EXAMPLE / "simulated.py"))["NoisyModel"]
LOGGED = """
def log(callback_context, llm_request):
    with open("requests.log", "a") as file:
        print(repr([llm_request.config.system_instruction, llm_request.contents]), file=file)

root_agent.before_model_callback = log
"""


def agent():
    seed = "Name the team for this ticket: billing, shipping, accounts or repairs."
    return LlmAgent(name="support_agent", model=Simulated(), instruction=seed)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_project(rows=60):
    shutil.copytree(EXAMPLE, "support_agent")
    with open("support_agent/agent.py", "a") as file:
        file.write(LOGGED)
    Path("cases.csv").write_text(
        "".join((EXAMPLE / "cases.csv").read_text().splitlines(True)[: rows + 1])
    )
    Path("new.txt").write_text("Tickets about keyboard go to repairs.")


def taken_requests():
    requests = sorted(Path("requests.log").read_text().splitlines())
    os.remove("requests.log")
    return requests


def steady(receipt):
    """Leave out the ids and times of the run."""
    return receipt | {"run": {k: receipt["run"][k] for k in ("run_status", "started_calls")}}


def receipt_in(folder):
    return steady(json.loads(Path(folder, "receipt.json").read_bytes()))


def as_data(done):
    return steady(json.loads(msgspec.json.encode(done.receipt)))


@pytest.mark.parametrize(
    ("function", "flags", "given"),
    [
        (optimize, "optimize --rounds 2 --require better", {"rounds": 2, "require": "better"}),
        (
            compare,
            "compare --prompts new.txt --max-loss 60",
            {"prompts": "new.txt", "max_loss": 60},
        ),
        (evaluate, "eval --repeats 2 --min-score 90", {"repeats": 2, "min_score": 90}),
    ],
)
async def test_a_function_gives_its_commands_requests_and_receipt(
    function, flags, given, capfd, warm
):
    write_project()
    words = *flags.split(), "support_agent", "--cases", "cases.csv", "--output-dir", "out"
    status = warm.run("-m", "adk_runctx", *words).returncode
    requests, files = taken_requests(), set(os.listdir())
    capfd.readouterr()
    done = await function("support_agent", cases="cases.csv", **given)
    assert taken_requests() == requests
    assert as_data(done) == receipt_in("out")
    assert done.receipt.root_limits.max_total_tokens == 10_000_000
    assert (done.passed, bool(done.failed_gates)) == (status == 0, status == 5)
    assert set(os.listdir()) == files
    assert capfd.readouterr() == ("", "")
    assert pickle.loads(pickle.dumps(done)).passed == done.passed
    assert type(done).__name__ in adk_runctx.__all__


@pytest.mark.parametrize(
    ("command", "shape"),
    [
        ("optimize", keywords.OptimizeKeywords),
        ("compare", keywords.CompareKeywords),
        ("eval", keywords.EvaluateKeywords),
    ],
)
def test_each_flag_is_a_keyword(command, shape):
    flags = {o.name for each in SECTIONS.values() for where, o in each if command in where.split()}
    known = {name for name in shape.__annotations__ if name.removesuffix("s") not in flags - {name}}
    assert flags - known <= {"dry_run", "estimate", "log_level", "print_detailed_results"}
    assert known - flags == {"run_context", "observers", "progress"}


async def test_objects_and_rows_serve_as_a_folder_and_a_file_do():
    write_project()
    from_files = await optimize("support_agent", cases="cases.csv", rounds=2)
    for given in agent(), App(name="desk", root_agent=agent()):
        done = await optimize(given, cases=iter(ROWS[:60]), rounds=2)
        assert done.best_agent.instruction == from_files.best_agent.instruction
        assert done.receipt.test.gain == from_files.receipt.test.gain
        assert done.passed is None


async def test_keywords_take_values_as_a_program_has_them():
    def is_short(answer, row):
        return len(answer) < 9 and row["day"] == "2027-01-02"

    rows = [
        {"ask": r["input"], "team": r["expected"], "day": datetime.date(2027, 1, 2)} for r in ROWS
    ]
    columns = {"input": "ask", "expected": ["team"]}
    done = await evaluate(agent(), cases=rows[:9], columns=columns, metric=is_short)
    assert (done.receipt.best_score, done.mistakes) == (1, {})
    plan = await compare(
        agent(),
        cases=rows,
        column=["input=ask", "expected=team"],
        metrics=["response_match_score=0.5", is_short],
        prompts={"support_agent": "Guess."},
        dry_run=True,
    )
    assert "response_match_score=0.5, is_short" in plan
    assert (await optimize(agent(), cases=ROWS, estimate=True)).whole.calls > 300
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"max_total_token": 5}, TypeError, "did you mean 'max_total_tokens'"),
        ({"min_score": 80}, TypeError, "unexpected keyword"),
        ({"cases": {"input": "Hi"}}, TypeError, "a path or a list of mappings"),
        ({"cases": []}, ValueError, "the list of cases has no cases"),
        ({"cases": ["Hi"]}, ValueError, "row 1 must be an object"),
        ({"cases": [{"input": object()}]}, ValueError, "no JSON data"),
        ({"require": "best"}, ValueError, "one of better, not-worse"),
        ({"optimizer": "gepa"}, ValueError, "one of gepa-prompt"),
        ({"max_loss": "5"}, ValueError, "from 0 to 100"),
        ({"concurrency": 0}, ValueError, "concurrency"),
        ({"output_dir": ""}, ValueError, "output_dir is empty"),
        ({"output_dir": 3}, TypeError, "must be a path"),
        ({"prompts": "Be kind. " * 50}, ValueError, "give a mapping"),
        ({"judge_model": Simulated()}, TypeError, "judge_model must be a model's name"),
        ({"resume": True}, ValueError, "needs --output-dir"),
        ({"budget": RootBudget()}, TypeError, "bind it"),
        ({"timeout": 5, "run_context": OptimizationRunContext()}, ValueError, "to the run_context"),
        ({"agent": 7}, TypeError, "a folder, an agent or an App"),
    ],
)
@asyncio_only
async def test_bad_input_is_refused_with_nothing_spent(given, error, message):
    with RootBudget().bind() as spent, pytest.raises(error, match=message):
        await optimize(**{"agent": agent(), "cases": ROWS} | given)
    assert (await spent.usage()).started_calls == 0


async def test_a_limit_returns_and_the_folder_resumes_only_when_asked():
    given = {"cases": ROWS[:30], "output_dir": "out", "min_score": 5}
    stopped = await evaluate(agent(), max_total_calls=12, **given)
    assert (stopped.passed, stopped.failed_gates) == (False, ())
    with pytest.raises(ValueError, match="add --resume"):
        await evaluate(agent(), **given)
    with pytest.raises(OptimizationBudgetExceeded) as stop:
        await evaluate(agent(), resume=True, run_context=OptimizationRunContext(), **given)
    assert stop.value.partial_result.receipt.root.started_calls == 12
    done = await evaluate(agent(), resume=True, max_total_calls=30, **given)
    assert (done.passed, done.receipt.root.started_calls) == (True, 30)
    with pytest.raises(OptimizationCancelledError):
        await evaluate(agent(), cases=ROWS, timeout=0)


def test_a_script_that_holds_its_tool_can_raise_its_limit_and_resume(warm):
    script = """
import asyncio, adk_runctx
from support_agent.agent import root_agent
def evaluate(**_): pass
def look(): evaluate(strict={strict})
root_agent.tools = [look]
given = dict(cases="cases.csv", output_dir="out", resume=True)
print(asyncio.run(adk_runctx.evaluate(root_agent, max_total_calls={calls}, **given)).receipt.why)
"""
    write_project(9)
    for calls, strict, outcome in (3, 0, "refused"), (9, 0, "ran every"), (9, 1, "changed since"):
        Path("script.py").write_text(script.format(calls=calls, strict=strict))
        done = warm.run(Path("script.py").resolve())
        assert outcome in done.stdout + done.stderr
        assert done.returncode or done.stderr == ""


async def test_progress_counts_every_call_and_follows_each_step(capfd):
    events = []
    done = await optimize(
        agent(), cases=ROWS[:60], rounds=2, observers=[events.append], progress=True
    )
    progress = [each for each in events if isinstance(each, JobProgress)]
    last, root = progress[-1], done.receipt.root
    assert (last.calls, last.tokens) == (root.started_calls, root.charged_tokens)
    assert (last.proposals, last.best_score) == (2, done.receipt.best_score)
    assert list(dict.fromkeys(each.phase for each in progress)) == ["search", "test"]
    assert {each.cases_done for each in progress} == set(range(root.started_calls - 2 + 1))
    assert {each.proposals for each in progress} == {0, 1, 2}
    assert isinstance(events[-1], adk_runctx.RunEnded)
    assert "training, " in capfd.readouterr().err


@pytest.mark.parametrize("limit", [{"max_model_calls": 230}, {"max_total_tokens": 11_000}])
async def test_a_bound_budget_replaces_the_default_limit_and_pays_for_the_test(limit):
    company = RootBudget(name="company", **limit)
    with RootBudget(parent=company).bind():
        done = await optimize(agent(), cases=ROWS, rounds=30)
    assert done.receipt.root_limits.max_total_tokens is None
    assert "for the test, which is all that root budget 'company' has left" in done.receipt.why
    assert done.receipt.test.complete
    assert len(done.receipt.test.cases) > 30


@asyncio_only
async def test_a_shared_budget_is_charged_by_its_name(redis_server, monkeypatch, warm):
    monkeypatch.setenv("ADK_RUNCTX_REDIS_URL", f"unix://{redis_server.socket}")
    warm.run("-m", "adk_runctx", "budget", "set", "team", "--max-total-calls", "12")
    for calls in 9, 3:
        with RootBudget().bind() as outer:
            done = await evaluate(agent(), cases=ROWS[:9], budget="team")
        assert done.receipt.root.started_calls == (await outer.usage()).started_calls == calls


async def test_a_comparison_takes_every_case_unless_a_split_was_asked_for():
    for split, size in (None, 60), ("25/50/25", None):
        project = await adk_runctx.load_project(agent(), cases=ROWS[:60], split=split)
        size = size or len(project.sampler.get_validation_example_ids())
        comparison = adk_runctx.Comparison(agent(), agent(), project.sampler, folder=str(size))
        for _ in range(2):
            receipt = (await comparison.run()).receipt
            assert (len(receipt.cases), receipt.root.started_calls) == (size, 2 * size)
    assert size < 60


class Held(BaseLlm):
    """Cancels its own job at its fifth call."""

    model: str = "held"
    context: object
    calls: list

    async def generate_content_async(self, llm_request, stream=False):
        self.calls.append(1)
        if len(self.calls) == 5:
            self.context.request_cancel(grace=0)
            await anyio.sleep_forever()
        yield reply("billing")


async def test_twenty_at_once_leak_nothing_and_a_cancel_reaches_only_its_own():
    write_project(20)
    calls = [
        (optimize, {"rounds": 1}),
        (compare, {"prompts": "new.txt"}),
        (evaluate, {}),
    ]
    alone = [
        await function("support_agent", cases="cases.csv", **given) for function, given in calls
    ]
    threads, tasks = set(threading.enumerate()), len(anyio.get_running_tasks())
    shared, results, context = RootBudget(max_total_tokens=10**7), {}, OptimizationRunContext()

    async def run(number):
        function, given = calls[number % 3]
        results[number] = await function(
            "support_agent", cases="cases.csv", output_dir=f"{number}", **given
        )

    async def run_and_cancel():
        held = agent().clone(update={"model": Held(context=context, calls=[])})
        with pytest.raises(OptimizationCancelledError) as stop:
            await optimize(held, cases="cases.csv", run_context=context)
        results["cancelled"] = stop.value.partial_result

    with shared.bind():
        async with anyio.create_task_group() as group:
            group.start_soon(run_and_cancel)
            for number in range(19):
                group.start_soon(run, number)
    usage = await shared.usage()
    assert usage.started_calls == usage.settled_calls
    assert usage.started_calls == sum(each.receipt.root.started_calls for each in results.values())
    for number in range(19):
        mine, expected = results[number].receipt, alone[number % 3].receipt
        assert (mine.cases, mine.test, mine.root) == (expected.cases, expected.test, expected.root)
    assert len(anyio.get_running_tasks()) == tasks
    # Each backend keeps its idle worker threads for ten seconds.
    pooled = ("AnyIO worker", "Trio thread", "asyncio_")
    assert [t for t in set(threading.enumerate()) - threads if not t.name.startswith(pooled)] == []


def test_a_resume_is_refused_after_a_metric_in_the_call_has_changed(warm):
    script = """
import asyncio, adk_runctx as ar
given = dict(cases="cases.csv", output_dir="out", resume=True)
asyncio.run(ar.evaluate("support_agent", metric=lambda: {}, max_total_calls={}, **given))
"""
    write_project(9)
    for passes, calls, status in (True, 3, 0), (True, 9, 0), (False, 9, 1):
        Path("script.py").write_text(script.format(passes, calls))
        assert warm.run(Path("script.py").resolve()).returncode == status


def test_cases_that_error_print_nothing(warm):
    write_desk()
    script = """
import asyncio, adk_runctx
given = dict(prompts={"desk": "CRASHq1"}, target="desk", metric="exact_match")
run = adk_runctx.evaluate("desk", cases="cases.csv", **given)
print(asyncio.run(run).receipt.errored_cases.best)
"""
    done = warm.run("-c", script)
    assert (done.stdout, done.stderr) == ("1\n", "")


async def test_rows_with_nothing_to_check_are_named_in_the_result():
    done = await evaluate(agent(), cases=ROWS[:2] + [{"input": f"Why {n}?"} for n in range(28)])
    assert done.receipt.notes == ("28 of the cases given have nothing to check, and were left out",)
    assert sum(done.mistakes.values()) == sum(each.best == 0 for each in done.receipt.cases) > 0


async def test_a_cancelled_context_stops_an_estimate():
    (context := OptimizationRunContext()).request_cancel()
    with pytest.raises(OptimizationCancelledError):
        await optimize(agent(), cases=ROWS, estimate=True, run_context=context)


def write_tenants():
    source = """
import os
from google.adk.agents import LlmAgent
from adk_runctx.testing import ScriptedModel, reply

async def answer(callback_context, llm_request):
    await meanwhile()
    from .data import WHO
    return reply(WHO + os.environ["TENANT"])

async def meanwhile():
    if action := os.meanwhile and os.meanwhile.pop():
        await action()

root_agent = LlmAgent(name="bot", model=ScriptedModel(), before_model_callback=answer)
"""
    for tenant, value in ("a", 1), ("b", 1), ("c", 2):
        Path(tenant, "bot").mkdir(parents=True)
        Path(tenant, "bot/agent.py").write_text(source)
        Path(tenant, "bot/data.py").write_text(f"WHO = {tenant!r}")
        Path(tenant, "bot/.env").write_text(f"TENANT={value}")


@asyncio_only
async def test_a_running_job_keeps_its_modules_and_its_variables(monkeypatch):
    write_tenants()

    async def score(tenant, value):
        rows = [{"input": "Who?", "expected": f"{tenant}{value}"}]
        return (
            await evaluate(f"{tenant}/bot", cases=rows, metric="exact_match")
        ).receipt.best_score

    scores, is_running, may_go_on = [], anyio.Event(), anyio.Event()

    async def wait():
        is_running.set()
        await may_go_on.wait()

    async def first():
        scores.append(await score("a", 1))

    monkeypatch.setattr(os, "meanwhile", [wait], raising=False)
    with mock.patch.dict(os.environ):
        async with anyio.create_task_group() as group:
            group.start_soon(first)
            await is_running.wait()
            scores.append(await score("b", 1))
            with pytest.raises(ValueError, match="would change TENANT"):
                await score("c", 2)
            may_go_on.set()
        assert [*scores, await score("c", 2)] == [1, 1, 1]


def is_short(answer, limit):
    return len(answer) <= limit


def is_short_for(limit):
    log = []

    def is_short(answer):
        log.append(answer)
        return len(answer) <= limit

    return is_short


def is_short_by_a_list(limit):
    limits = [limit]

    def is_short(answer):
        return len(answer) <= limits[0]

    return is_short


@pytest.mark.parametrize(
    "make", [is_short_for, is_short_by_a_list, lambda n: functools.partial(is_short, limit=n)]
)
async def test_a_resume_is_refused_after_a_value_bound_to_a_metric_has_changed(make):
    given = {"cases": ROWS[:6], "output_dir": "out", "resume": True, "min_score": 90}
    metric = make(99)
    for same in (metric, metric, make(99)):
        assert (await evaluate(agent(), metric=same, **given)).passed
    with pytest.raises(ValueError, match="metrics/is_short changed"):
        await evaluate(agent(), metric=make(1), **given)

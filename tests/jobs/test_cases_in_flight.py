"""How long a case may run, and how many run at once under a limit."""

import re

import anyio
import pytest

from adk_runctx import Job, OptimizationCancelledError, RootBudget, metered_model
from adk_runctx._calls import retries
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import context
from support.jobs import failure, on_a_jumping_clock
from support.optimizers import ask, optimizer_for, seed_agent

pytestmark = pytest.mark.anyio


def job_that_scores_the_seed(score, size=3, **arguments):
    optimizer = optimizer_for("gepa-prompt", ScriptedModel(), max_metric_calls=1)
    sampler = ScriptedSampler(score, validation=[f"v{number}" for number in range(size)])
    return Job(optimizer, seed_agent(), sampler, **arguments)


async def call(*script):
    await ask(metered_model(ScriptedModel(script=list(script)), stage="agent"))


def errors_of(done):
    return [case.error for case in done.receipt.cases]


@pytest.fixture
def anyio_backend():
    return on_a_jumping_clock()


@pytest.mark.parametrize("hangs", ["the request", "the tool"])
async def test_a_case_that_hangs_is_named_and_stays_errored_on_a_resume(hangs, tmp_path, capsys):
    async def score(agent, case):
        async def wait(_=None):
            await anyio.sleep(1e6 if case == "v1" else 2)
            return "ok"

        await call(wait if hangs == "the request" else "ok")
        return await wait() and 0.5

    done = await job_that_scores_the_seed(
        score, folder=tmp_path, case_timeout=30, progress=True
    ).run()
    shown = capsys.readouterr().err
    assert re.search("'v1'.*slow", shown)
    assert "'v0'" not in shown
    resumed = await job_that_scores_the_seed(score, folder=tmp_path, case_timeout=30).run()
    assert errors_of(done) == errors_of(resumed) == [None, "timed_out", None]


async def test_waits_for_a_retry_do_not_count_towards_the_case_timeout(monkeypatch):
    async def score(agent, case):
        await call(failure(503), failure(503), "ok")
        await anyio.sleep(8)
        return 0.5

    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 30)
    assert errors_of(await job_that_scores_the_seed(score, case_timeout=10).run()) == [None] * 3


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_the_notes_name_the_cases_that_a_cancel_cut_off():
    async def score(agent, case):
        if case == "v1":
            run.request_cancel(grace=0)
            await anyio.sleep_forever()
        return 0.5

    run = context()
    with pytest.raises(OptimizationCancelledError) as stop:
        await job_that_scores_the_seed(score, concurrency=1).run(run)
    note = stop.value.partial_result.receipt.notes[-1]
    assert "resume" in note
    assert re.findall(r"'(v\d)'", note) == ["v1"]


class FiveCalls:
    def __init__(self):
        self.started, self.ended, self.in_flight = [], 0, []

    async def score(self, agent, case):
        self.started.append(case)
        self.in_flight.append((self.ended, len(self.started) - self.ended))
        for _ in range(5):
            await call([lambda _: anyio.sleep(1), "ok"])
        self.ended += 1
        return 0.5


@pytest.mark.parametrize(
    ("own", "parents"),
    [
        ({"max_total_calls": 102}, {}),
        ({"max_total_tokens": 1020}, {}),
        ({}, {"max_model_calls": 102}),
        ({"max_total_tokens": 1020 + 1100, "hard": True, "output_cap": 50}, {}),
    ],
    ids=str,
)
async def test_a_limit_cuts_off_one_case_and_not_all_of_them(own, parents):
    cases = FiveCalls()
    with RootBudget(**parents).bind():
        await job_that_scores_the_seed(cases.score, 40, concurrency=32, **own).run()
    assert len(cases.started) - cases.ended == 1
    assert cases.ended >= 20


@pytest.mark.parametrize(
    ("limit", "at_first"),
    [
        ({"max_total_calls": 400}, 4),
        ({"max_total_tokens": 200_000}, 4),
        ({"max_total_calls": 10**6, "max_total_tokens": 10**7}, 32),
    ],
    ids=str,
)
async def test_only_under_a_low_limit_do_few_cases_run_until_a_cost_is_known(limit, at_first):
    cases = FiveCalls()
    await job_that_scores_the_seed(cases.score, 40, concurrency=32, **limit).run()
    assert max(count for ended, count in cases.in_flight if not ended) == at_first
    assert max(count for _, count in cases.in_flight) == 32
    assert cases.started == [f"v{number}" for number in range(40)]

"""How a job paces, retries and times out its calls, on trio's simulated clock."""

import random

import anyio
import pytest
import trio.testing
from google.adk.models.base_llm import BaseLlm
from google.genai import types

from adk_runctx._calls import retries, throttle
from adk_runctx._core.faults import Fault, fault_of
from adk_runctx._runtime.batch import BatchAbandoned
from adk_runctx.testing import ScriptedModel, reply
from support.job_calls import as_in_a_job, call

pytestmark = pytest.mark.anyio

SECONDS_OF_ONE_CALLS_RETRIES = 1 + 2 + 4 + 8 + 16 + 32 + 60 + 60
now = anyio.current_time


@pytest.fixture
def anyio_backend(monkeypatch):
    monkeypatch.setattr(throttle, "monotonic", now)
    monkeypatch.setattr(retries, "monotonic", now)
    monkeypatch.setattr(retries, "_jitter", random.Random(0))
    # trio shuffles its tasks, and their order decides which request is refused.
    monkeypatch.setattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True)
    monkeypatch.setattr(trio._core._run, "_r", random.Random(0))
    return "trio", {"clock": trio.testing.MockClock(autojump_threshold=0)}


class Failed(Exception):
    def __init__(self, code, message=""):
        super().__init__(message)
        self.code = code


class LimitedModel:
    """A simulated model. It answers if `accepts(size)`, or else fails with `status`."""

    def __init__(self, accepts, name="a", status=429, latency=1):
        self.accepts, self.name, self.status, self.latency = accepts, name, status, latency
        self.refusals, self.answers, self.failed_calls = [], [], []

    async def call(self, size=1):
        async def answer(_):
            if not self.accepts(size):
                self.refusals.append(now())
                await anyio.sleep(0.1)
                raise Failed(self.status)
            await anyio.sleep(self.latency)
            self.answers.append(now())
            return "ok"

        batch = await call(ScriptedModel(model=self.name, script=[answer] * 50))
        if fault_of(batch.outcome):
            self.failed_calls.append(now())
        return batch

    async def call_all(self, sizes, concurrency):
        async def work(queue):
            for size in queue:
                await self.call(size)

        queue = iter(sizes)
        async with anyio.create_task_group() as tasks:
            for _ in range(concurrency):
                tasks.start_soon(work, queue)


def refilling(per_minute):
    """Return a rate limit that holds a minute's allowance and refills steadily."""
    spent = 0

    def accepts(size):
        nonlocal spent
        refilled = now() * per_minute / 60
        if max(spent, refilled) + size > refilled + per_minute:
            return False
        spent = max(spent, refilled) + size
        return True

    return accepts


def by_the_minute(per_minute):
    """Return a rate limit that gives its whole allowance at the start of each minute."""
    minutes = []

    def accepts(size):
        has_room = minutes.count(now() // 60) < per_minute
        minutes.extend([now() // 60] * has_room)
        return has_room

    return accepts


@pytest.mark.parametrize("concurrency", [4, 64])
@pytest.mark.parametrize(
    ("limit", "sizes", "least_seconds"),
    [(refilling, [1], 340), (refilling, [0.5, 3, 3, 1.5], 740), (by_the_minute, [1], 360)],
    ids=["requests", "tokens", "a minute's quota"],
)
async def test_calls_keep_close_to_a_limit_with_few_refusals(
    limit, sizes, least_seconds, concurrency
):
    model = LimitedModel(limit(60))
    with as_in_a_job():
        await model.call_all(sizes * (400 // len(sizes)), concurrency)
    assert len(model.answers) == 400
    assert model.failed_calls == []
    assert least_seconds <= now() <= 1.3 * least_seconds
    assert len(model.refusals) <= 200


@pytest.mark.parametrize(
    ("share", "concurrency", "seconds"),
    [(0.05, 64, 20), (0.2, 4, 270), (0.2, 16, 100), (0.2, 64, 60), (0.4, 16, 750)],
)
async def test_refusals_at_random_are_not_taken_for_a_limit(share, concurrency, seconds):
    chance = random.Random(0)
    model = LimitedModel(lambda _: chance.random() >= share)
    with as_in_a_job():
        await model.call_all([1] * 600, concurrency)
    assert len(model.answers) == 600
    assert model.failed_calls == []
    assert now() <= seconds


async def test_calls_keep_close_to_a_limit_by_the_second():
    accepted = [-1] * 20

    def accepts(_):
        has_room = now() - accepted[-20] >= 1
        accepted.extend([now()] * has_room)
        return has_room

    model = LimitedModel(accepts, latency=0.05)
    with as_in_a_job():
        await model.call_all([1] * 600, 64)
    assert len(model.answers) == 600
    assert now() <= 1.5 * 600 / 20


@pytest.mark.parametrize("burst", [3, 30])
async def test_full_speed_returns_soon_after_a_burst_of_refusals(burst):
    model = LimitedModel(lambda _: not 5 < now() < 5 + burst)
    with as_in_a_job():
        await model.call_all([1] * 800, 16)
    assert now() <= 800 / 16 + burst + 30


async def test_models_that_share_a_server_share_its_concurrency_limit():
    taken_until = []

    def accepts(_):
        has_room = sum(end > now() for end in taken_until) < 6
        taken_until.extend([now() + 1] * has_room)
        return has_room

    first, second = LimitedModel(accepts), LimitedModel(accepts, "b")
    with as_in_a_job():
        await first.call_all([1] * 32, 32)
        await second.call_all([1] * 32, 32)
    assert len(second.answers) == 32
    assert len(second.refusals) <= 3


async def test_a_refused_call_keeps_its_retries_while_others_are_answered():
    model = LimitedModel(lambda size: size == 1 or now() > 100)
    with as_in_a_job(retries=2):
        await model.call_all([2] + [1] * 150, 2)
    assert len(model.answers) == 151
    assert len(model.refusals) > 3


@pytest.mark.parametrize("others", [0, 200])
async def test_a_request_that_never_fits_ends_and_hardly_slows_the_others(others):
    model = LimitedModel(lambda size: size == 1)
    with as_in_a_job():
        await model.call_all([2] + [1] * others, 9)
        assert max(model.answers, default=0) <= 1.1 * others / 8
        assert model.failed_calls == [now()]
        assert now() < 9 * 60
        start = now()
        await model.call_all([1] * 160, 8)
    assert now() - start <= 160 / 8 + 15


async def test_a_request_that_never_fits_ends_even_if_the_others_never_do():
    model = LimitedModel(lambda size: size == 1)

    async def others():
        while not model.failed_calls:
            await model.call()
            await anyio.sleep(20)

    with as_in_a_job(), anyio.fail_after(3600):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(others)
            await model.call(2)


async def test_each_model_has_its_own_pace():
    slow, fast = LimitedModel(refilling(6)), LimitedModel(lambda _: True, "b")
    with as_in_a_job():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(slow.call_all, [1] * 20, 8)
            await fast.call_all([1] * 80, 8)
            assert now() == pytest.approx(10)


async def test_the_pace_recovers_when_the_limit_is_lifted():
    limit = refilling(30)
    model = LimitedModel(lambda size: now() > 120 or limit(size))
    with as_in_a_job():
        await model.call_all([1] * 500, 16)
    assert model.answers[-50] - model.answers[-210] <= 1.2 * 10


@pytest.mark.parametrize("concurrency", [1, 6, 64])
async def test_a_model_that_refuses_all_fails_a_call_after_about_one_calls_retries(concurrency):
    model = LimitedModel(lambda _: False)
    with as_in_a_job(), anyio.move_on_after(600):
        await model.call_all([1] * concurrency, concurrency)
    assert 0.8 <= model.failed_calls[0] / SECONDS_OF_ONE_CALLS_RETRIES <= 1.3


async def test_the_whole_queue_of_a_model_that_refuses_all_fails_soon_after_its_first_call():
    model = LimitedModel(lambda _: False)
    with as_in_a_job():
        await model.call_all([1] * 128, 64)
    assert now() <= 1.5 * SECONDS_OF_ONE_CALLS_RETRIES


async def test_no_call_waits_on_the_advice_of_a_model_that_is_down():
    model = ScriptedModel(script=[Failed(429, '"retryDelay": "60s"')] * 20)
    with as_in_a_job(retries=2):
        await call(model)
        await call(model)
    assert now() == pytest.approx(2 * 60)


async def test_later_calls_give_up_sooner_until_the_model_answers_again():
    model = LimitedModel(lambda size: size == 0, status=503)

    async def attempts_of_a_failing_call():
        model.refusals.clear()
        await model.call(1)
        return len(model.refusals)

    with as_in_a_job():
        assert await attempts_of_a_failing_call() == 9
        assert await attempts_of_a_failing_call() == 3
        await model.call(0)  # which is answered
        assert await attempts_of_a_failing_call() == 9


async def test_advice_of_no_wait_does_not_shorten_our_own():
    with as_in_a_job():
        batch = await call(ScriptedModel(script=[Failed(429, '"retryDelay": "0s"')] * 3))
    assert fault_of(batch.outcome) is None
    assert now() >= 0.75 * (1 + 2 + 4)
    assert batch.waits == ["began", "ended"] * 3


async def test_a_wait_for_a_turn_is_reported_to_the_batch_and_ended_by_a_stop():
    model = LimitedModel(lambda size: size == 0)
    with as_in_a_job(retries=0) as (policy, _):
        assert (await model.call(0)).waits == []
        await model.call_all([1] * 6, 1)
        assert (await call(ScriptedModel(model="a"))).waits == ["began", "ended"]
        stopped_at = now()
        policy.run.request_cancel("enough")
        with pytest.raises(BatchAbandoned):
            await model.call()
    assert now() == stopped_at


async def test_a_wait_for_tokens_is_reported_to_the_batch():
    model = LimitedModel(lambda _: True)
    with as_in_a_job(hard_limit=10_000):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(model.call)
            await anyio.wait_all_tasks_blocked()
            assert (await model.call()).waits[:2] == ["began", "ended"]


def after(seconds):
    return lambda _: anyio.sleep(seconds)


async def test_ten_silent_minutes_are_a_timeout_which_is_retried():
    with as_in_a_job(retries=1, hard_limit=10**6) as (_, root):
        batch = await call(ScriptedModel(script=[after(10**6)] * 2))
    assert fault_of(batch.outcome) is Fault.SERVER_ERROR
    assert batch.outcome.error_type == "TimeoutError"
    assert now() == pytest.approx(2 * 600, abs=5)
    assert (await root.usage()).reserved_tokens > 2 * 8192


@pytest.mark.parametrize("partial", [True, False])
async def test_each_response_starts_the_ten_minutes_again(partial):
    steps = [after(500), reply("a", partial=partial), after(500), "ab"]
    with as_in_a_job(retries=0):
        assert fault_of((await call(ScriptedModel(script=[steps]))).outcome) is None


class WithItsOwnScope(BaseLlm):
    """A model that keeps a cancel scope open while it streams, as a task group does."""

    model: str = "scoped"

    async def generate_content_async(self, llm_request, stream=False):
        with anyio.fail_after(3600):
            yield reply("a", partial=True)
            await anyio.lowlevel.checkpoint()
            yield reply("ab")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("stream", [True, False])
async def test_a_model_may_keep_a_cancel_scope_open_across_its_responses(stream, anyio_backend):
    with as_in_a_job(retries=0):
        batch = await call(WithItsOwnScope(), stream=stream)
    assert batch.outcome.status == "completed"
    assert batch.outcome.cause is None


async def test_a_request_with_its_own_timeout_or_outside_a_job_may_be_silent_for_longer():
    slow = ScriptedModel(script=[[after(700), "ok"]] * 2)
    with as_in_a_job(retries=0) as (_, root):
        await call(slow, http_options=types.HttpOptions(timeout=3_600_000))
    with root.bind():
        await call(slow)
    assert now() == 1400

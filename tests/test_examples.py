import json
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from support.provider import Answer

EXAMPLES = Path(__file__).parents[1] / "examples"


@contextmanager
def service(tmp_path, *flags, warm=None):
    command = [EXAMPLES / "service.py", "--port", "0", "--snapshot-dir", tmp_path, *flags]
    if warm:
        process = warm.start(*command, capture=["stderr"])
    else:
        process = subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True)
    with process:
        try:
            started = (re.search(r"running on (http://127.0.0.1:\d+)", x) for x in process.stderr)
            url = next(filter(None, started))[1]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()


def start(client, tenant, **body):
    return "/runs/" + client.post(f"/tenants/{tenant}/runs", json=body).json()["id"]


def records(lines):
    return (json.loads(line.removeprefix("data: ")) for line in lines if line)


def ending(client, run):
    *_, last = records(client.get(f"{run}/events").text.splitlines())
    return last["snapshot"]


@pytest.mark.parametrize("store", ["memory", "redis"])
def test_the_service_holds_each_tenant_to_its_budget(tmp_path, store, request, warm):
    flags = ["--tenant-calls", "50"]
    if store == "redis":
        flags += ["--redis-url", f"unix://{request.getfixturevalue('redis_server').socket}"]
    with service(tmp_path, *flags, warm=warm) as (_, client):
        greedy = [start(client, "a") for _ in range(2)]
        modest = start(client, "b", max_model_calls=1)
        assert [ending(client, run)["exceeded_limit"] for run in greedy] == ["root_budget"] * 2
        assert ending(client, modest)["exceeded_limit"] == "max_model_calls"
        assert client.get(modest).json()["best_score"] == 0.25
        assert client.get("/tenants/a/usage").json()["started_calls"] == 50
        assert client.post("/tenants/a/runs").status_code == 429
        for body in ({"max_model_calls": -1}, {"max_model_calls": True}, {"max_model_call": 0}):
            assert client.post("/tenants/b/runs", json=body).status_code == 422
        assert client.get("/runs/" + "0" * 32).status_code == 404


def test_the_service_survives_a_disconnect_and_drains_on_sigterm(tmp_path, provider, warm):
    reflecting, release = threading.Semaphore(0), threading.Event()

    def answer(exchange):
        if "systemInstruction" not in exchange.text:
            reflecting.release()
            release.wait()
        return Answer()

    provider.answer = answer
    flags = "--model", "gemini-2.5-flash", "--cancel-grace", "0"
    with service(tmp_path, *flags, warm=warm) as (process, client):
        runs = [start(client, tenant) for tenant in "abc"]
        with client.stream("GET", f"{runs[0]}/events") as hasty:
            assert next(records(hasty.iter_lines()))["type"] == "run_started"
        assert [reflecting.acquire(timeout=120) for _ in runs] == [True] * 3
        assert client.get(runs[0]).json()["snapshot"]["run_status"] is None

        assert client.post(f"{runs[2]}/cancel").status_code == 202
        assert ending(client, runs[2])["cancel_reason"] == "requested"

        with client.stream("GET", f"{runs[1]}/events") as patient:
            sent = len(provider.exchanges)
            process.send_signal(signal.SIGTERM)
            *_, last = records(patient.iter_lines())
        assert last["type"] == "run_ended"
        assert "Traceback" not in process.communicate()[1]
    release.set()
    saved = [json.loads((tmp_path / f"{run[6:]}.json").read_bytes())["snapshot"] for run in runs]
    assert [(s["cancel_reason"], s["events"][0]["status"]) for s in saved] == [
        ("shutdown", "cancelled"),
        ("shutdown", "cancelled"),
        ("requested", "cancelled"),
    ]
    assert len(provider.exchanges) == sent


def test_workers_share_jobs_and_limits_and_outlive_a_kill_and_an_empty_redis(
    tmp_path, provider, redis_server, warm
):
    reflecting, may_answer = threading.Semaphore(0), threading.Event()

    def answer(exchange):
        if "systemInstruction" not in exchange.text and not may_answer.is_set():
            reflecting.release()
            may_answer.wait()
        return Answer()

    provider.answer = answer
    flags = "--model", "gemini-2.5-flash", "--cancel-grace", "0"
    flags += "--redis-url", f"unix://{redis_server.socket}"
    with (
        service(tmp_path, *flags, warm=warm) as (first, one),
        service(tmp_path, *flags) as (second, other),  # with another hash seed
    ):
        second.send_signal(signal.SIGSTOP)  # so that the first worker gets both jobs
        stopped, orphan = start(one, "a"), start(one, "b")
        assert [reflecting.acquire(timeout=120) for _ in range(2)] == [True] * 2
        second.send_signal(signal.SIGCONT)
        assert other.get(stopped).json()["snapshot"]["run_status"] is None
        assert other.post(f"{stopped}/cancel").status_code == 202
        assert ending(other, stopped)["cancel_reason"] == "requested"

        assert other.put("/tenants/b/limit", json={"max_model_calls": 18}).status_code == 200
        first.kill()
        assert reflecting.acquire(timeout=120)  # The second worker has replayed the 15 cases.
        may_answer.set()
        assert ending(other, orphan)["exceeded_limit"] == "root_budget"
        assert other.get("/tenants/b/usage").json()["started_calls"] == 18

        redis_server.kill()
        assert other.post("/tenants/b/runs").status_code == 503
        shutil.rmtree(redis_server.folder / "appendonlydir")
        redis_server.start()
        assert ending(other, start(other, "b"))["exceeded_limit"] == "max_model_calls"


def test_two_workers_never_run_a_finished_job_again(tmp_path, warm):
    with service(tmp_path, warm=warm) as (_, one), service(tmp_path, warm=warm):
        runs = [start(one, "a", max_model_calls=1) for _ in range(25)]
        assert {ending(one, run)["exceeded_limit"] for run in runs} == {"max_model_calls"}
    journals = [path.read_text() for path in tmp_path.rglob("calls.jsonl")]
    assert [text.count('"run_started"') for text in journals] == [1] * 25

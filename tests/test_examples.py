import json
import re
import shutil
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx

from support.provider import Answer

EXAMPLES = Path(__file__).parents[1] / "examples"


@contextmanager
def service(warm):
    """Runs the copy of the example that is in the current folder."""
    with warm.start(Path("service.py").resolve(), "0", capture=["stderr"]) as process:
        try:
            started = (re.search(r"running on (http://127.0.0.1:\d+)", x) for x in process.stderr)
            url = next(filter(None, started))[1]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()


def events(lines):
    return (json.loads(line.removeprefix("data: ")) for line in lines if line)


def receipt_of(tenant):
    return json.loads(Path("jobs", tenant, "receipt.json").read_bytes())


def test_the_service_streams_cancels_and_resumes_a_job(tmp_path, monkeypatch, provider, warm):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES / "service.py", ".")
    agent = shutil.copytree(EXAMPLES / "support_agent", Path("support_agent")) / "agent.py"
    agent.write_text(agent.read_text().replace("NoisyModel()", '"gemini-2.5-flash"'))
    reflecting, may_answer = threading.Semaphore(0), threading.Semaphore(0)

    def answer(exchange):
        if "systemInstruction" in exchange.text:
            return Answer("billing")
        reflecting.release()
        may_answer.acquire()
        return Answer(f"Draft {exchange.number}")

    provider.answer = answer
    with service(warm) as (process, client):
        assert client.get("/jobs/acme/events").status_code == 404
        assert client.put("/jobs/..a").status_code == 422
        assert client.put("/jobs/acme").status_code == 202
        assert reflecting.acquire(timeout=120)
        with client.stream("GET", "/jobs/acme/events") as stream:
            news = events(stream.iter_lines())
            progress = next(news)
            assert (progress["phase"], progress["calls"]) == ("search", len(provider.exchanges) - 1)
            client.delete("/jobs/acme")
            may_answer.release()
            assert "cancelled" in list(news)[-1]["why"]

        client.put("/jobs/acme")
        assert reflecting.acquire(timeout=120)
        may_answer.release(10)
        *_, ending = events(client.get("/jobs/acme/events").text.splitlines())
        assert ending["why"] == "the search used all of its rounds"
        assert ending["prompt"].startswith("Name the team")
        receipt = receipt_of("acme")
        assert receipt["root"]["started_calls"] == len(provider.exchanges)
        assert receipt["earlier_runs"]["calls"] > 0

        may_answer.release(20)
        client.put("/jobs/other")
        with client.stream("GET", "/jobs/other/events") as stream:
            next(each for each in events(stream.iter_lines()) if each["type"] == "job_progress")
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.communicate()[1]
    assert receipt_of("other")["run"]["cancel_reason"] in ("shutdown", None)

"""What only a real process shows: signals, a terminal, and what it imports."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from support.provider import Answer


@pytest.fixture
def stalled(project, provider, warm):
    """The command, with its first reflection waiting at the provider."""
    arrived, release = threading.Event(), threading.Event()
    provider.answer = lambda _: (arrived.set(), release.wait(), Answer())[-1]
    project.edit(project.optimizer, optimizer_model="gemini-reflect")
    arguments = project.arguments("--cancel-grace", "999")
    with warm.start("-m", "adk_runctx", *arguments, capture=["stdout", "stderr"]) as process:
        process.release = release.set
        try:
            assert arrived.wait(150)
            yield process
        finally:
            release.set()
            process.kill()


def send(process, number):
    process.send_signal(number)
    assert any(line.startswith("stopping") for line in process.stderr)


def test_the_first_signal_lets_the_call_finish_and_writes_the_files(stalled, project, provider):
    send(stalled, signal.SIGTERM)
    stalled.release()
    assert re.search("Ended +cancelled.*SIGTERM", stalled.communicate()[0])
    (event,) = project.receipt()["run"]["events"]
    assert stalled.returncode == 143
    assert event["status"] == "completed"
    requests, tokens = provider.tally()
    assert requests == 1
    assert event["total_tokens"] == tokens


def test_the_second_signal_cuts_the_grace(stalled, project):
    send(stalled, signal.SIGINT)
    send(stalled, signal.SIGINT)
    assert "Traceback" not in stalled.communicate()[1]
    (event,) = project.receipt()["run"]["events"]
    assert stalled.returncode == 130
    assert event["status"] == "cancelled"
    assert (project.out / "best_prompt.txt").exists()


def test_after_kill_9_the_journal_still_gives_the_spend(stalled, project, cli):
    stalled.kill()
    stalled.wait()
    report = json.loads(cli("report", project.out, "--json").out)
    assert report["source"] == "journal"
    assert report["run_status"] is None
    assert [(r["stage"], r["started_calls"], r["settled_calls"]) for r in report["spend"]] == [
        ("agent", 15, 15),
        ("reflection", 1, 0),
    ]
    assert report["usage_coverage"] == "partial"


WITH_STDERR_ON_A_TERMINAL = """
import os, runpy, sys
os.dup2(os.open(sys.argv.pop(1), os.O_WRONLY | os.O_NOCTTY), 2)
sys.stderr = sys.__stderr__ = open(2, "w", 1, closefd=False)
runpy.run_module("adk_runctx", run_name="__main__")
"""


def read_until_closed(terminal):
    screen = b""
    with suppress(OSError):  # Linux's way to say that the other side has closed
        while chunk := os.read(terminal, 4096):
            screen += chunk
    os.close(terminal)
    return screen


def test_a_terminal_gets_live_progress_and_stdout_only_the_result(project, warm, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    arguments = os.ttyname(theirs), *project.arguments("--max-total-calls", "1k")
    with (
        warm.start("-c", WITH_STDERR_ON_A_TERMINAL, *arguments, capture=["stdout"]) as process,
        ThreadPoolExecutor() as threads,
    ):
        reading = threads.submit(read_until_closed, ours)
        try:
            out, _ = process.communicate()
        finally:
            os.close(theirs)
    screen = reading.result()
    assert b"in all: 31/1,000 calls" in screen
    assert b"\x1b[2K" in screen
    assert b"batch scored" not in screen
    assert re.match("Untested|No gain", out)
    assert "\x1b" not in out


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--help"],
        ["optimize", "--help"],
        ["report", Path(__file__).parents[1] / "samples/run-v1"],
    ],
)
def test_help_and_report_do_not_import_adk(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "adk_runctx", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert bool(done.stdout)
    assert "google.adk" not in done.stderr


def test_a_hangup_with_closed_pipes_and_a_stuck_thread_still_ends_with_the_files(project, warm):
    project.add_to_agent("""
import asyncio, threading
stuck = []
async def stick(**_):
    stuck.append(1)
    if len(stuck) == 4:  # as many as ADK runs at once
        print("stuck", flush=True)
    await asyncio.to_thread(threading.Event().wait)
root_agent.before_agent_callback = stick
""")
    arguments = project.arguments("--cancel-grace", "0")
    with warm.start("-m", "adk_runctx", *arguments, capture=["stdout", "stderr"]) as process:
        assert "stuck\n" in process.stderr
        process.stdout.close()
        process.stderr.close()
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 129
    assert project.receipt()["run"]["cancel_reason"] == "SIGHUP"

"""Real processes, forked from a parent that has done the imports, which take seconds.

They have their own arguments, environment and pipes, and get signals and exit as any other. They
share the parent's hash seed and its imports, so use `subprocess` to test what depends on either.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

IMPORTS = """
    adk_runctx.redis adk_runctx.testing aiohttp anyio._backends._asyncio fastapi gepa.api
    google.adk.flows.llm_flows.auto_flow google.adk.models.google_llm
    google.adk.optimization.local_eval_sampler google.adk.runners google.adk.workflow._workflow
    httpcore jinja2 uvicorn"""


class WarmParent:
    def __enter__(self):
        self.requests, theirs = socket.socketpair()
        with theirs:
            # With -P, this folder's modules do not hide others of the same name.
            self.process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs)
        return self

    def __exit__(self, *_):
        self.requests.close()
        self.process.wait()

    def start(self, *arguments, capture=(), cwd="."):
        """Run `python *arguments`: a script, -c or -m. `capture` names the streams to pipe."""
        pipes = {name: os.pipe() for name in capture}
        out, err = (pipes[n][1] if n in pipes else fd for n, fd in (("stdout", 1), ("stderr", 2)))
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self.requests, [b"."], [theirs.fileno(), out, err])
            theirs.close()
            for _, writing in pipes.values():
                os.close(writing)
            request = [list(map(str, arguments)), dict(os.environ), os.path.abspath(cwd)]
            ours.sendall(json.dumps(request).encode() + b"\n")
            return Child(ours.makefile(), **{name: ends[0] for name, ends in pipes.items()})

    def run(self, *arguments, cwd="."):
        """Like `subprocess.run` of `python *arguments`, with both streams captured as text."""
        with self.start(*arguments, capture=["stdout", "stderr"], cwd=cwd) as child:
            stdout, stderr = child.communicate()
        return subprocess.CompletedProcess(arguments, child.returncode, stdout, stderr)


class Child:
    """As much of `subprocess.Popen` as the tests use, in text mode."""

    def __init__(self, news, stdout=None, stderr=None):
        self.stdout, self.stderr = (fd and os.fdopen(fd) for fd in (stdout, stderr))
        self.pid, self.returncode = int(news.readline()), None
        self._watcher = threading.Thread(target=self._watch, args=[news], daemon=True)
        self._watcher.start()

    def _watch(self, news):
        with news:
            self.returncode = int(news.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe in filter(None, (self.stdout, self.stderr)):
            pipe.close()
        self.wait()

    def wait(self):
        self._watcher.join()
        return self.returncode

    def communicate(self):
        with ThreadPoolExecutor() as readers:
            texts = tuple(readers.map(lambda p: p and p.read(), (self.stdout, self.stderr)))
        self.wait()
        return texts

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _fork_on_request():
    """Returns only in a child, with its request. A process between the two reports its end."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup it is ignored.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps the processes in between
    while fds := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            news, out, err = fds
            with open(news, closefd=False) as lines:
                request = json.loads(lines.readline())
            if (child := os.fork()) == 0:
                os.dup2(out, 1)
                os.dup2(err, 2)
                _close(fds)
                return request
            try:
                _close([out, err])
                os.write(news, b"%d\n" % child)
                os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            finally:
                os._exit(0)
        _close(fds)
    os._exit(0)


def _close(fds):
    for fd in fds:
        os.close(fd)


def _run(arguments, environment, folder):
    # The parent's streams remember what kind of file they were opened on.
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path.insert(0, folder)
    match arguments:
        case ["-c", program, *rest]:
            sys.argv = ["-c", *rest]
            exec(program, {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case _:
            sys.argv, sys.path[0] = arguments, os.path.dirname(arguments[0])
            runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for module in IMPORTS.split():
        with suppress(ImportError):  # An extra is missing, or ADK has moved a module.
            importlib.import_module(module)
    exec("from adk_runctx import *", {})  # The package imports most of its names on first use.
    gc.freeze()
    gc.enable()
    _run(*_fork_on_request())

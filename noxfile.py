import os
import shutil
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.sessions = ["lint", "types", "tests", "matrix", "wheel"]

PYTEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "trio"]
OLDEST = ["anyio==4.12.0", "gepa==0.1.0", "google-adk==2.17.1", "msgspec==0.19.0"]
# These need only the required dependencies.
ADK_TESTS = "budgets cancellation checkpoints failures metering own_optimizers parity sweep"
CORE_TESTS = [
    "tests/core",
    *(f"tests/adk/test_{name}.py" for name in ADK_TESTS.split()),
    "tests/jobs/test_sweep.py::test_a_budget_of_one_proposal_a_night_finishes_the_search",
]
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "NO_GCE_CHECK": "true"}


@nox.session
def lint(session):
    session.install("ruff>=0.17,<0.18")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session):
    session.install("mypy>=2.5,<2.6", "types-openpyxl", "-e", ".[cli,otel,redis]")
    session.run("mypy")


@nox.session
def tests(session):
    session.install("-e", ".[test]")
    session.run("python", "-m", "pytest", "-n", "auto", *session.posargs)


@nox.session
@nox.parametrize(
    ("python", "dependencies"),
    [
        nox.param("3.11", "oldest"),
        nox.param("3.12", "newest", tags=["ci"]),
        nox.param("3.13", "newest"),
        nox.param("3.13", "oldest", tags=["ci"]),
    ],
)
def matrix(session, dependencies):
    """The core tests, with no extras. A Python that is not installed is skipped."""
    session.install("-e", ".", *PYTEST_TOOLS, *(OLDEST if dependencies == "oldest" else []))
    session.run("python", "-m", "pytest", "-q", "-n", "auto", *(session.posargs or CORE_TESTS))


@nox.session
def wheel(session):
    """The manual's commands and the service, from a built wheel, outside the checkout."""
    session.install(".[cli]", "pytest", "pytest-timeout", "trio")
    folder = Path(session.create_tmp()).resolve()
    for name in ("docs", "examples", "tests"):
        shutil.copytree(name, folder / name, dirs_exist_ok=True)
    session.chdir(folder)
    session.run("adk-runctx", "report", "tests/samples/run-v1")
    session.run(
        *("pytest", "-q", "-c", os.devnull, "--rootdir", ".", "--import-mode=importlib"),
        *("--timeout=180", "-W", "ignore", "tests/cli/test_processes.py", "tests/test_examples.py"),
        *("tests/test_tutorial.py", "-k", "pages_go or terminal or service"),
        env={"PYTHONPATH": "tests"},
    )


@nox.session
def bench(session):
    peers = ["langchain-core", "limits", "litellm", "pydantic-ai-slim"]
    session.install("-e", ".[cli,redis]", "matplotlib", "trio", *peers)
    session.run("python", "-m", "benchmarks", *session.posargs, env=OFFLINE)


@nox.session(python=os.environ.get("FREE_THREADED_PYTHON", "3.14t"))
def free_threaded(session):
    """The ledger and the roots in memory, without the GIL. It needs neither ADK nor gepa."""
    session.install("anyio", "msgspec", *PYTEST_TOOLS)
    session.install("--no-deps", "-e", ".")
    no_gil = {"PYTHON_GIL": "0"}
    session.run("python", "-m", "pytest", "tests/core", "-k", "not public_name", env=no_gil)
    output = "--json", "build/benchmarks-free-threaded.json"
    session.run("python", "-m", "benchmarks", "--only", "contention", *output, env=no_gil)


@nox.session
def real_models(session):
    """nox -s real_models -- CASES PROMPT ENDPOINT MODEL"""
    session.install("-e", ".[cli]", "litellm")
    session.run("python", "-m", "benchmarks.real_models", *session.posargs, env=OFFLINE)


@nox.session
def live(session):
    """nox -s live -- ENDPOINT MODEL"""
    session.install("-e", ".", "litellm")
    session.run("python", "-m", "benchmarks.live", *session.posargs, env=OFFLINE)

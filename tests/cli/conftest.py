import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.command import run_command
from support.desk import write_desk
from support.pages import Page

EXAMPLE = Path(__file__).parents[2] / "examples" / "ticket_router"


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    """Runs the command in this process, with the test's folder as the current one."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = run_command(*arguments)
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


class Project:
    """A copy of the example's agent folder."""

    def __init__(self, tmp_path):
        self.dir = shutil.copytree(
            EXAMPLE, tmp_path / "ticket_router", ignore=shutil.ignore_patterns("__pycache__")
        )
        self.out = tmp_path / "out"
        self.sampler = self.dir / "sampler_config.json"
        self.optimizer = self.dir / "optimizer_config.json"
        self.edit(self.optimizer, max_metric_calls=20)

    def arguments(self, *extra):
        return [
            *("optimize", self.dir, "--output-dir", self.out),
            *("--sampler_config_file_path", self.sampler),
            *("--optimizer_config_file_path", self.optimizer),
            *extra,
        ]

    def edit(self, path, **fields):
        path.write_text(json.dumps(json.loads(path.read_bytes()) | fields))

    def add_to_agent(self, code):
        with (self.dir / "agent.py").open("a", encoding="utf-8") as file:
            file.write(f"\n{code}\n")

    def receipt(self):
        return json.loads((self.out / "receipt.json").read_bytes())


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def finished_folder(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("finished"))
    assert run_command(*project.arguments()) == 0
    return project.out


@pytest.fixture
def finished_project(project, finished_folder):
    """The project, with a copy of its finished search in `out`."""
    shutil.copytree(finished_folder, project.out)
    return project


@pytest.fixture
def page_of(cli, tmp_path):
    def write(folder, *flags):
        file = tmp_path / "pages" / "report.html"
        done = cli("report", folder, "--html", file, *flags)
        assert done.status == 0
        assert f"wrote {file}" in done.err
        assert done.out == cli("report", folder).out
        page = Page(file.read_text(encoding="utf-8"))
        assert page.is_self_contained()
        return page

    return write


@pytest.fixture
def desk_commands(cli):
    """Writes the agent of `support.desk`, with 30 cases. Has `optimize` and `compare`."""
    write_desk()
    common = "desk", "--cases", "cases.csv", "--metric", "exact_match"

    def optimize(*flags, out="out"):
        return cli("optimize", *common, "--output-dir", out, *flags)

    def compare(baseline, candidate, *flags, out="compared"):
        """Each side is a list of its prompt's words, or a path."""
        for flag, side in (("--baseline-prompts", baseline), ("--prompts", candidate)):
            if isinstance(side, list):
                Path(f"{flag[2:]}.txt").write_text(" ".join(["Say.", *side]))
            flags += flag, f"{flag[2:]}.txt" if isinstance(side, list) else side
        return cli("compare", *common, "--output-dir", out, "--concurrency", 1, *flags)

    return SimpleNamespace(optimize=optimize, compare=compare)

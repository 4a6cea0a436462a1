"""`--column` at the shell, and what the plan says of a file's columns."""

import re
import shlex
from pathlib import Path

import pytest


@pytest.fixture
def plan(cli, project, tmp_path):
    path = Path(tmp_path, "cases.csv")
    path.write_text(",question,My note,context,city,date\n0,Where?,a,North.,Oslo,May\n")
    return lambda *flags: cli("optimize", project.dir, "--cases", path, "--dry-run", *flags)


def test_the_advised_flags_work_and_the_plan_names_what_is_ignored(plan):
    expected = "--column", "expected=city", "--column", "expected=date"
    refused = plan(*expected)
    assert refused.status == 2
    done = plan(*expected, *shlex.split(re.search(r"too, pass (.*?)\. To", refused.err)[1]))
    assert "input=question + context, expected=city + date" in done.out
    assert re.search("Ignored +column 1, My note\n", done.out)


def test_only_input_and_expected_can_be_repeated(plan):
    done = plan("--column", "id=city", "--column", "id=date")
    assert (done.status, "give --column id once" in done.err) == (2, True)

import json
import shutil
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from adk_runctx import Receipt
from adk_runctx._folder import formats
from adk_runctx._folder.journal import JournalLine
from support.command import json_report, report

SAMPLE = Path(__file__).parents[1] / "samples" / "run-v1"
FILES = {name: (SAMPLE / name).read_bytes() for name in ("receipt.json", "calls.jsonl")}
LINES = FILES["calls.jsonl"].splitlines(keepends=True)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "run")


def test_version_1_opens_whole():
    def covers(read, stored):
        if isinstance(stored, dict):
            return all(covers(read[key], value) for key, value in stored.items())
        if isinstance(stored, list):
            return all(covers(*pair) for pair in zip(read, stored, strict=True))
        return read == stored

    documents = [(FILES["receipt.json"], Receipt)]
    for raw, shape in documents + [(line, JournalLine) for line in LINES]:
        stored = json.loads(raw)
        assert covers(msgspec.to_builtins(formats.convert(stored, shape, "sample")), stored)


def test_the_journal_tells_what_the_receipt_does(cli, folder):
    from_receipt = json.loads(cli("report", folder, "--json").out)
    (folder / "receipt.json").unlink()
    assert json.loads(cli("report", folder, "--json").out) == from_receipt | {
        "source": "journal",
        "findings": None,
    }
    root = json.loads(FILES["receipt.json"])["root"]
    assert from_receipt["total"]["charged_tokens"] == root["charged_tokens"]
    text = cli("report", folder).out
    assert "Coverage: verified" in text
    assert f"stopped at a limit ({json.loads(FILES['receipt.json'])['why']})" in text


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_reads_the_same(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(FILES[name].decode().replace("\n", "\r\n\r\n").encode(encoding))
    assert json_report(tmp_path)["spend"] == json_report(SAMPLE)["spend"]


@pytest.mark.parametrize("name", FILES)
def test_a_newer_format_is_refused_by_name(cli, folder, name):
    (folder / "receipt.json").unlink()
    (folder / name).write_text('{"format_version": 2, "everything": "else has changed"}')
    done = cli("report", folder)
    assert done.status == 2
    assert done.out == ""
    assert "format_version 2" in done.err


def test_a_damaged_receipt_gives_way_to_the_journal(cli, folder):
    (folder / "receipt.json").write_bytes(FILES["receipt.json"][:100])
    done = cli("report", folder)
    assert done.out.partition("Ended")[2] == cli("report", SAMPLE).out.partition("Ended")[2]
    assert "journal" in done.err


@pytest.mark.parametrize("damage", [b"{oops\n", b"x" * 70_000 + b"\n"], ids=["torn", "long"])
def test_damage_before_the_last_line_is_not_passed_over(cli, tmp_path, damage):
    (tmp_path / "calls.jsonl").write_bytes(b"".join([LINES[0], damage, *LINES[1:]]))
    done = cli("report", tmp_path)
    assert done.status == 2
    assert "calls.jsonl line 2" in done.err


def test_a_folder_without_a_run_is_named(cli, tmp_path):
    done = cli("report", tmp_path)
    assert done.status == 2
    assert "receipt.json" in done.err
    assert "calls.jsonl" in done.err


def test_stored_text_never_acts_on_the_terminal(cli, folder):
    (folder / "receipt.json").write_bytes(FILES["receipt.json"].replace(b"simulated", b"\\u009b2J"))
    for flags in ([], ["--json"]):
        assert "\x9b" not in cli("report", folder, *flags).out


quick = settings(
    derandomize=True,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@quick
@given(st.integers(0, len(FILES["calls.jsonl"])))
def test_a_journal_cut_anywhere_gives_the_spend_up_to_the_cut(tmp_path, size):
    cut = FILES["calls.jsonl"][:size]
    (tmp_path / "calls.jsonl").write_bytes(cut)
    whole = [json.loads(a) for a, b in zip(cut.splitlines(), LINES, strict=False) if a == b.strip()]
    total = json_report(tmp_path)["total"]
    assert total["started_calls"] == sum(line["type"] == "call_started" for line in whole)
    calls = [line["call"] for line in whole if line["type"] == "call_settled"]
    assert total["charged_tokens"] == sum(call["total_tokens"] for call in calls)


def check_it_is_read_or_refused_by_name(folder, name):
    done = report(folder, "--html", folder / "page.html")
    if done.status == 2:
        assert name in done.err
        return
    assert done.status == 0
    assert json_report(folder)["total"]
    assert "Ended " in done.out
    assert "\x1b" not in done.out


@quick
@given(st.sampled_from(list(FILES)), st.floats(0, 1), st.integers(0, 30), st.binary(max_size=8))
def test_damaged_bytes_are_read_or_refused_by_name(tmp_path_factory, name, where, lost, noise):
    folder, at = tmp_path_factory.mktemp("run"), int(where * len(FILES[name]))
    (folder / name).write_bytes(FILES[name][:at] + noise + FILES[name][at + lost :])
    check_it_is_read_or_refused_by_name(folder, name)


@quick
@given(
    st.sampled_from(list(FILES)),
    st.randoms(),
    st.sampled_from([None, True, -1, 1.5, 10**400, "", "\ud800", "\x1b", [], {}, [[1]]]),
)
def test_a_wrong_value_anywhere_is_read_or_refused_by_name(tmp_path_factory, name, random, value):
    document = node = json.loads(FILES[name] if name == "receipt.json" else LINES[-2])
    while True:
        key = random.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (node[key] and isinstance(node[key], dict | list)):
            break
        node = node[key]
    node[key] = value
    folder = tmp_path_factory.mktemp("run")
    (folder / name).write_text(json.dumps(document))
    check_it_is_read_or_refused_by_name(folder, name)


def test_a_file_with_too_many_values_is_refused(cli, tmp_path):
    (tmp_path / "receipt.json").write_text("[" + "[]," * 1_500_000 + "0]")
    done = cli("report", tmp_path)
    assert done.status == 2
    assert "limit of 3,000,000" in done.err

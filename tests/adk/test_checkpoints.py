import logging
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import anyio
import pytest
from gepa.core.state import GEPAState

from adk_runctx import OptimizationCancelledError, OptimizationFailedError, OptimizationStopped
from adk_runctx._runtime.files import folder_lock
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import both_backends, context
from support.optimizers import SEED, Gate, at_call, optimize, prompts, raising, scored, seed_agent

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    """Tests that depend on the backend are marked `both_backends`."""
    return "asyncio"


@pytest.mark.parametrize("stop", ["budget", "provider", "sampler"])
async def test_a_stop_leaves_a_checkpoint_that_resumes(gepa_kind, stop, tmp_path):
    run = context(max_model_calls=1 if stop == "budget" else None)
    model = ScriptedModel(script=["Draft 1", OSError() if stop == "provider" else "Draft 2"])
    sampler = ScriptedSampler(on_call=at_call(7, raising(OSError())))
    with pytest.raises(OptimizationStopped):
        await optimize(gepa_kind, run, model, sampler, run_dir=str(tmp_path))
    assert GEPAState.load(str(tmp_path)).total_num_evals == 10

    model = ScriptedModel(script=["Draft 2", "Draft 3"])
    resumed = await optimize(gepa_kind, context(), model, run_dir=str(tmp_path))
    assert scored(resumed) == scored(await optimize(gepa_kind, context()))


async def test_a_stop_while_resuming_still_gives_the_checkpoints_candidates(gepa_kind, tmp_path):
    await optimize(gepa_kind, context(), run_dir=str(tmp_path), max_metric_calls=10)
    broken = ScriptedSampler(on_call=raising(OSError()))
    with pytest.raises(OptimizationFailedError) as stop:
        await optimize(gepa_kind, context(), sampler=broken, run_dir=str(tmp_path))
    assert prompts(stop.value.partial_result) == [SEED, "Draft 1"]


async def test_a_checkpoint_for_another_seed_is_refused_untouched(gepa_kind, tmp_path):
    await optimize(gepa_kind, context(), run_dir=str(tmp_path))
    saved, sampler = (tmp_path / "gepa_state.bin").read_bytes(), ScriptedSampler()
    other = seed_agent(instruction="Be brief.")
    with pytest.raises(OptimizationFailedError, match="another seed prompt") as stop:
        await optimize(gepa_kind, context(), None, sampler, other, run_dir=str(tmp_path))
    assert sampler.calls == []
    assert (tmp_path / "gepa_state.bin").read_bytes() == saved
    assert prompts(stop.value.partial_result) == ["Be brief."]


@both_backends
async def test_the_stop_file_cancels_and_a_stale_one_costs_nothing(tmp_path):
    sampler = ScriptedSampler(on_call=at_call(3, (tmp_path / "gepa.stop").touch))
    for _ in range(2):
        with pytest.raises(OptimizationCancelledError, match="stop_file") as stop:
            await optimize("gepa-prompt", context(), sampler=sampler, run_dir=str(tmp_path))
        assert len(sampler.calls) == 4
        assert prompts(stop.value.partial_result) == [SEED, "Draft 1"]


async def test_a_stop_file_that_only_gepa_saw_cancels_too(tmp_path, monkeypatch):
    from gepa.utils import FileStopper

    monkeypatch.setattr(FileStopper, "__call__", lambda self, state: True)
    with pytest.raises(OptimizationCancelledError, match="stop_file"):
        await optimize("gepa-prompt", context(), run_dir=str(tmp_path))


@both_backends
async def test_the_log_goes_to_logging_and_the_run_dir_alone(gepa_kind, tmp_path, capfd, caplog):
    caplog.set_level(logging.INFO, "adk_runctx.gepa")
    stdout, seen = sys.stdout, set()

    async def one(run_dir):
        sampler = ScriptedSampler(on_call=lambda _: seen.add(sys.stdout))
        model = ScriptedModel(script=["Draft 1 ✓ 100%s"])
        await optimize(gepa_kind, context(), model, sampler, run_dir=run_dir)

    async with anyio.create_task_group() as tasks:
        for run_dir in (None, str(tmp_path / "a"), str(tmp_path / "b")):
            tasks.start_soon(one, run_dir)
    assert seen == {stdout}
    assert sys.stdout == stdout
    assert capfd.readouterr().out == ""
    assert "Draft 1 ✓ 100%s" in (tmp_path / "a" / "run_log.txt").read_text(encoding="utf-8")
    assert caplog.text.count("Base program full valset score") == 3


async def test_a_checkpoint_for_other_validation_ids_is_refused(tmp_path):
    await optimize("gepa-prompt", context(), run_dir=str(tmp_path))
    for ids in (["v1", "v3"], ["v2", "v1"], ["v1"]):
        sampler = ScriptedSampler(validation=ids)
        with pytest.raises(OptimizationFailedError, match="other validation cases"):
            await optimize("gepa-prompt", context(), sampler=sampler, run_dir=str(tmp_path))
        assert sampler.calls == []


async def test_a_checkpoint_that_does_not_name_its_cases_resumes_with_a_warning(tmp_path):
    sample = Path(__file__).parents[1] / "samples" / "run-dir-v0"
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    model = ScriptedModel(script=["Draft 2", "Draft 3"])
    for ids in (["v1", "v3"], ["v1", "v2"]):  # A mistake the first time is not taken for the truth.
        with pytest.warns(UserWarning, match="validation cases"):
            result = await optimize(
                "gepa-prompt",
                context(),
                model,
                ScriptedSampler(validation=ids),
                run_dir=str(tmp_path),
            )
        assert prompts(result) == [SEED, "Draft 1", "Draft 2", "Draft 3"]


@both_backends
async def test_a_run_dir_in_use_is_refused_at_once_and_free_afterwards(tmp_path):
    gate, second = Gate(), ScriptedSampler()
    run = partial(optimize, "gepa-prompt", run_dir=str(tmp_path))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run, context(), None, ScriptedSampler(on_call=at_call(2, gate)))
        await gate.reached.wait()
        with pytest.raises(OptimizationFailedError, match="in use"):
            await run(context(), sampler=second)
        assert second.calls == []
        gate.opened.set()
    assert len(prompts(await run(context()))) == 4


def test_a_folder_is_held_against_other_processes_until_its_holder_is_killed(tmp_path):
    hold = (
        "import sys, pathlib; from adk_runctx._runtime.files import folder_lock\n"
        "with folder_lock(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(ValueError, match="in use"), folder_lock(tmp_path):
            pass
        holder.kill()
    with folder_lock(tmp_path):
        assert holder.returncode == -9


@pytest.mark.parametrize(
    ("name", "call", "kept"),
    [
        ("run_log.txt", 1, [SEED]),
        ("run_log.txt", 4, [SEED, "Draft 1"]),
        ("gepa_state.bin", 4, [SEED, "Draft 1"]),
    ],
)
async def test_a_file_that_cannot_be_written_costs_no_validated_candidate(
    name, call, kept, tmp_path
):
    def block():
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).mkdir()

    sampler = ScriptedSampler(on_call=at_call(call, block))
    with pytest.raises(OptimizationFailedError) as stop:
        await optimize("gepa-prompt", context(), sampler=sampler, run_dir=str(tmp_path))
    assert scored(stop.value.partial_result) == list(zip(kept, [0, 0.5], strict=False))
    assert len(sampler.calls) == call
    assert type(stop.value.__cause__) is IsADirectoryError


async def test_a_damaged_record_of_the_cases_is_named(tmp_path):
    await optimize("gepa-prompt", context(), run_dir=str(tmp_path))
    (tmp_path / "adk_runctx.json").write_text('{"format_version": 2}')
    with pytest.raises(OptimizationFailedError, match=r"adk_runctx\.json.*damaged"):
        await optimize("gepa-prompt", context(), run_dir=str(tmp_path))


async def test_a_run_dir_that_cannot_be_locked_still_gives_its_candidates(tmp_path):
    finished = await optimize("gepa-prompt", context(), run_dir=str(tmp_path))
    (tmp_path / "adk_runctx.lock").unlink()
    (tmp_path / "adk_runctx.lock").mkdir()
    with pytest.raises(OptimizationFailedError, match="cannot write") as stop:
        await optimize("gepa-prompt", context(), run_dir=str(tmp_path))
    assert scored(stop.value.partial_result) == scored(finished)

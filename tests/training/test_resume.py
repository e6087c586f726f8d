"""Interrupting and resuming a run, loader threads, and DDP."""

import signal
from multiprocessing import get_start_method

import pytest
import torch

import deepscan
from deepscan.errors import InputError, OutputError, RunInterrupted
from tests.commands import start_python, wait_for_exit
from tests.training.helpers import (
    call_after_step,
    raise_memory_error,
    read_weights,
    train,
    write_plots,
)

#: An epoch has over forty samples, so every interruption falls in the first epoch.
RUN_SETTINGS = {"max_steps": 6, "checkpoint_every": 2, "undergrowth": 0.5}


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return write_plots(tmp_path_factory.mktemp("plots"))


@pytest.fixture(scope="module")
def uninterrupted_weights(labels, tmp_path_factory):
    return read_weights(train(labels, tmp_path_factory.mktemp("model"), **RUN_SETTINGS))


@pytest.mark.parametrize(
    ("stop", "error", "saved_step", "changed_settings"),
    [
        (lambda: signal.raise_signal(signal.SIGTERM), RunInterrupted, 3, {"workers": 2}),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, 3, {}),
        (raise_memory_error, MemoryError, 2, {"preload_images": False}),
    ],
)
def test_resumed_run_reproduces_uninterrupted_weights(
    labels, uninterrupted_weights, tmp_path, caplog, stop, error, saved_step, changed_settings
):
    handler = signal.getsignal(signal.SIGTERM)
    with call_after_step(2, stop), pytest.raises(error):
        train(labels, tmp_path, **RUN_SETTINGS)
    assert signal.getsignal(signal.SIGTERM) is handler
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.ckpt"]
    with caplog.at_level("INFO", "deepscan"):
        assert torch.equal(
            read_weights(train(labels, tmp_path, **RUN_SETTINGS, **changed_settings)),
            uninterrupted_weights,
        )
    assert f"Continuing after step {saved_step}." in caplog.text


def test_checkpoint_of_other_job_is_rejected(labels, uninterrupted_weights, tmp_path):
    with call_after_step(2, raise_memory_error), pytest.raises(MemoryError):
        train(labels, tmp_path, **RUN_SETTINGS, seed=1)
    with pytest.raises(OutputError, match="unfinished run"):
        train(labels, tmp_path, **RUN_SETTINGS)
    with pytest.raises(OutputError, match="unfinished run"):
        train(deepscan.read_annotations(labels)[1:], tmp_path, **RUN_SETTINGS, seed=1)
    assert torch.equal(
        read_weights(train(labels, tmp_path, **RUN_SETTINGS, overwrite=True)), uninterrupted_weights
    )


@pytest.mark.parametrize("corruption", ["bit flip", "truncated", "empty"])
def test_corrupt_checkpoint_is_rejected(
    labels, uninterrupted_weights, tmp_path, caplog, corruption
):
    with call_after_step(2, raise_memory_error), pytest.raises(MemoryError):
        train(labels, tmp_path, **RUN_SETTINGS)
    path = tmp_path / "checkpoint.ckpt"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    end = {"bit flip": None, "truncated": -999, "empty": 0}[corruption]
    path.write_bytes(content[:end])
    with pytest.raises(OutputError, match=r"is damaged.*--overwrite"):
        train(labels, tmp_path, **RUN_SETTINGS)
    assert torch.equal(
        read_weights(train(labels, tmp_path, **RUN_SETTINGS, overwrite=True)), uninterrupted_weights
    )
    assert "is damaged. Starting again" in caplog.text


def test_failed_final_validation_keeps_trained_weights(tmp_path, caplog):
    labels, settings = write_plots(tmp_path), {"holdout": {"site": "B"}}
    validation_path, moved_path = tmp_path / "plot3.tif", tmp_path / "moved"
    with (
        call_after_step(2, lambda: validation_path.rename(moved_path)),
        pytest.raises(InputError, match="plot3"),
    ):
        train(labels, tmp_path / "model", **settings)
    moved_path.rename(validation_path)
    caplog.clear()
    with caplog.at_level("INFO", "deepscan"):
        result = train(labels, tmp_path / "model", **settings)
    assert "loss" not in caplog.text
    assert [metrics["step"] for metrics in result.history] == [0, 2]
    assert torch.equal(
        read_weights(result), read_weights(train(labels, tmp_path / "uninterrupted", **settings))
    )


def test_output_directory_is_locked_during_run(labels, tmp_path):
    errors = []

    def start_second_run():
        with pytest.raises(OutputError, match="Another run") as error:
            train(labels, tmp_path)
        errors.append(error)

    with call_after_step(2, start_second_run):
        train(labels, tmp_path)
    assert len(errors) == 1


UNGUARDED_SCRIPT = """
import multiprocessing, pathlib, sys
from tests.training.helpers import call_after_step, train

multiprocessing.set_start_method(sys.argv[1], force=True)
print("started")
directory = pathlib.Path(__file__).parent
with call_after_step(1, lambda: [path.unlink() for path in directory.glob(sys.argv[2])]):
    settings = {"workers": 2, "preload_images": False, "checkpoint_every": 1, "max_steps": 12}
    train(directory / "labels.csv", directory / "model", **settings)
"""


def test_script_without_main_guard_runs_once_with_workers(tmp_path):
    write_plots(tmp_path)
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    assert wait_for_exit(start_python(tmp_path / "script.py", "spawn", "nothing"))[0] == "started\n"
    assert (tmp_path / "model/model.safetensors").exists()


def test_worker_error_propagates_to_caller(tmp_path):
    write_plots(tmp_path)
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    _, stderr = wait_for_exit(start_python(tmp_path / "script.py", get_start_method(), "*.tif"), 1)
    assert stderr.splitlines()[-1].startswith("deepscan.errors.RasterError: Cannot read")


def test_two_ranks_approximate_one_rank_with_double_batch_size(labels, tmp_path):
    settings = {
        "max_steps": 3,
        "holdout": {"site": "B"},
        "validate_every": 2,
        "checkpoint_every": 1,
    }
    result = train(labels, tmp_path / "two", devices=2, batch_size=4, **settings)
    assert [metrics["step"] for metrics in result.history] == [0, 2, 3]

    def read_head_weights(model):
        return deepscan.load_model(model).network.head.conv.weight

    # The match is approximate, because each rank has separate batch norm statistics.
    double_batch_distance, single_batch_distance = (
        (
            read_head_weights(result)
            - read_head_weights(train(labels, tmp_path / str(size), batch_size=size, **settings))
        ).norm()
        for size in (8, 4)
    )
    assert double_batch_distance < 0.7 * single_batch_distance

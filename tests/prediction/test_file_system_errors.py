"""Saved work and locks on a file system that fails reads, or has no `flock`."""

import errno
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import deepscan
from deepscan.cli import main
from deepscan.errors import OutputError
from deepscan.system.locks import acquire_lock
from tests.commands import FAULT_INJECTOR, start_python, wait_for_exit
from tests.detectors import FaultInjector


def predict(job):
    return deepscan.predict_to_file(job.inputs, job.output, model=FaultInjector(), batch_size=1)


@pytest.fixture
def stopped_job(job, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("FAIL_AFTER", "3")
        predict(job)
    return job


def inject_read_errors(patch, owner, name, error_count):
    read, errors = getattr(owner, name), [OSError(errno.EIO, "Input/output error")] * error_count

    def read_or_fail(path):
        if str(path).endswith(".parquet") and errors:
            raise errors.pop()
        return read(path)

    patch.setattr(owner, name, read_or_fail)


@pytest.mark.parametrize(("owner", "name"), [(Path, "read_bytes"), (pq, "read_metadata")])
def test_transient_read_error_keeps_saved_windows(stopped_job, monkeypatch, owner, name):
    inject_read_errors(monkeypatch, owner, name, 1)
    assert predict(stopped_job).windows_run == 4 and stopped_job.has_expected_output()


def test_lasting_read_error_raises_and_keeps_saved_windows(stopped_job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("deepscan.prediction.checkpoint._RETRY_DELAYS_SECONDS", (0,))
        inject_read_errors(patch, Path, "read_bytes", 100)
        with pytest.raises(deepscan.DeepscanError, match=r"part-.*Input/output error"):
            predict(stopped_job)
    assert predict(stopped_job).windows_run == 4


def test_lock_has_one_holder_under_contention(tmp_path):
    holders, holder_counts = [], set()

    def contend(_index):
        for _ in range(300):
            with suppress(OutputError), acquire_lock(tmp_path / "a.lock", "held"):
                holders.append(None)
                time.sleep(0.0001)
                holder_counts.add(len(holders))
                holders.pop()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(contend, range(6)))
    assert holder_counts == {1}


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, 524])
def unsupported_flock(request, monkeypatch):
    fcntl = pytest.importorskip("fcntl")

    def fail_flock(*_):
        raise OSError(request.param, "unsupported")

    monkeypatch.setattr(fcntl, "flock", fail_flock)


def test_one_task_runs_without_flock(job, unsupported_flock):
    assert main([*job.command[2:], "model._target_=tests.detectors.BlobDetector"]) == 0
    assert job.has_expected_output() and not job.run_directory.exists()


def test_several_tasks_without_flock_name_lock_and_cause(
    job, unsupported_flock, monkeypatch, capsys
):
    for name, value in {"ID": "0", "MIN": "0", "MAX": "1", "COUNT": "2"}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", value)
    assert main([*job.command[2:], FAULT_INJECTOR, "shard=array"]) == 1
    assert "output.lock, because its file system does not support" in capsys.readouterr().err


@pytest.mark.parametrize("unsupported_flock", [errno.ENOLCK], indirect=True)
def test_marker_of_killed_process_is_taken_over_and_excludes_others(tmp_path, unsupported_flock):
    lock_path = tmp_path / "a.lock"
    script = f"import filelock, os; a = filelock.SoftFileLock('{lock_path}.owner'); a.acquire()"
    wait_for_exit(start_python("-c", f"{script}; os._exit(0)"))
    with (
        acquire_lock(lock_path, "Held."),
        pytest.raises(OutputError, match=r"a\.lock\.owner.*ENOLCK"),
        acquire_lock(lock_path, "Held."),
    ):
        pass

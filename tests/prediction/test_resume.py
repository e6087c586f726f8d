"""Resuming after crashes, signals and full disks, without reusing or committing corrupt data."""

import errno
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
from filelock import FileLock

import deepscan
from deepscan.prediction import ranks
from tests import scenes
from tests.commands import (
    FAULT_INJECTOR,
    IS_WINDOWS,
    SIGKILL_EXIT_CODE,
    run_and_interrupt,
    start_python,
    wait_for_exit,
    wait_until,
)
from tests.detectors import BlobDetector, FaultInjector


def predict(job, model=None, **settings):
    return deepscan.predict_to_file(
        job.inputs, job.output, model=model or FaultInjector(), batch_size=1, **settings
    )


def run_until_crash(window_count, job, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("FAIL_AFTER", str(window_count))
        predict(job)
    assert job.count_windows() == window_count and not job.output.exists()


@pytest.mark.parametrize("window_count", [0, 3, 6])
def test_resume_skips_checkpointed_windows(job, monkeypatch, caplog, window_count):
    run_until_crash(window_count, job, monkeypatch)
    summary = predict(job, dataloader_strategy="window", workers=0)
    assert job.has_expected_output() and job.count_windows() == 7 and not job.run_directory.exists()
    assert (summary.windows, summary.windows_run) == (7, 7 - window_count)
    assert predict(job).already_done and job.count_windows() == 7
    assert "Nothing to do" in caplog.text


def test_ctrl_c_saves_checkpoint_and_raises_keyboard_interrupt(job, monkeypatch):
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("FAIL_AFTER", "4")
        patch.setenv("FAIL_WITH", "SIGINT")
        predict(job)
    assert handlers == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
    assert predict(job).windows_run == 3 and job.has_expected_output()


def test_second_process_is_rejected_and_sigterm_saves_checkpoint(job):
    with run_and_interrupt(*job.command[2:], FAULT_INJECTOR, WINDOW_SECONDS=1.5):
        wait_until(lambda: job.count_windows() >= 2)
        with pytest.raises(deepscan.DeepscanError, match="already writing"):
            predict(job)
    assert predict(job).windows_run <= 6 and job.has_expected_output()


@pytest.mark.skipif(IS_WINDOWS, reason="Windows cannot delete a directory with a locked file")
def test_shard_waiting_for_lock_tolerates_deleted_run_directory(job):
    predict(job)
    with ThreadPoolExecutor() as pool, FileLock(job.run_directory / "output.lock"):
        future = pool.submit(predict, job)
        assert not wait([future], timeout=1).done
        shutil.rmtree(job.run_directory)
    assert (
        future.result().already_done
        and job.has_expected_output()
        and not job.run_directory.exists()
    )


def test_sigkill_loses_only_unsaved_windows(job):
    script = (
        "import deepscan, deepscan.prediction.ranks; from tests.detectors import FaultInjector;"
        "deepscan.prediction.ranks.CHECKPOINT_INTERVAL_SECONDS = 0;"
        f"deepscan.predict_to_file({job.inputs}, 'out.csv', model=FaultInjector(), batch_size=1)"
    )
    wait_for_exit(start_python("-c", script, FAIL_AFTER=4, FAIL_WITH="SIGKILL"), SIGKILL_EXIT_CODE)
    assert predict(job).windows_run == 3 and job.has_expected_output()


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
def test_run_recovers_from_full_disk_at_any_write(job, monkeypatch, function_name):
    monkeypatch.setattr(ranks, "CHECKPOINT_INTERVAL_SECONDS", 0)
    original = getattr(os, function_name)
    for allowed_calls in range(100):
        calls = []

        def raise_when_full(*args, calls=calls, allowed_calls=allowed_calls):
            calls.append(args)
            if len(calls) > allowed_calls:
                raise OSError(errno.ENOSPC, "No space left on device")
            return original(*args)

        initial_count = job.count_windows()
        with monkeypatch.context() as patch:
            patch.setattr(os, function_name, raise_when_full)
            try:
                predict(job)
                break
            except OSError:
                assert not job.output.exists() or job.has_expected_output()
        predict(job)
        assert (
            job.has_expected_output()
            and not job.run_directory.exists()
            and job.count_windows() - initial_count <= 8
        )
        job.output.unlink()
    assert allowed_calls > 10


@pytest.mark.parametrize("change", ["weights", "attribute", "raster", "patch_size", "transform"])
def test_changed_job_does_not_reuse_checkpoints(job, monkeypatch, change):
    run_until_crash(4, job, monkeypatch)
    inner = {"weights": BlobDetector(level=0.14), "attribute": BlobDetector(band=1)}.get(
        change, BlobDetector()
    )
    settings = {"patch_size": {"patch_size": 300}, "transform": {"transform": lambda x: x / 4}}.get(
        change, {}
    )
    if change == "raster":
        with rasterio.open(job.inputs[0], "r+") as file:
            file.write(scenes.draw_boxes([(5, 5, 50, 50)], 2300, 400))
    summary = predict(job, FaultInjector(inner), **settings)
    assert summary.windows_run == summary.windows
    deepscan.predict_to_file(
        job.inputs, job.expected_output, model=inner, overwrite=True, **settings
    )
    assert job.has_expected_output()


def test_output_of_different_job_or_edited_output_is_not_replaced(job):
    predict(job)
    with pytest.raises(deepscan.DeepscanError, match="already exists"):
        predict(job, label_dict={"Bird": 0})
    job.output.write_text(job.output.read_text() + "manual edit\n")
    with pytest.raises(deepscan.DeepscanError, match="already exists"):
        predict(job)


@pytest.mark.parametrize("byte_count", [0, 20_000], ids=["header", "pixels"])
def test_only_failed_raster_is_retried(job, byte_count):
    small_path = Path(job.inputs[1])
    content = small_path.read_bytes()
    small_path.write_bytes(content[:byte_count])
    for _ in range(2):
        with pytest.raises(deepscan.PartialResultError, match=r"small\.tif") as error_info:
            predict(job)
        assert error_info.value.result.outputs == [job.output] and job.count_windows() == 6
    small_path.write_bytes(content)
    predict(job)
    assert job.has_expected_output() and job.count_windows() == 7 and not job.run_directory.exists()


def test_corrupt_checkpoint_is_rerun_and_newer_format_is_rejected(job, monkeypatch):
    run_until_crash(4, job, monkeypatch)
    shutil.copytree(job.run_directory, "copy")
    (job.run_directory / "format_version").write_text("2")
    with pytest.raises(deepscan.DeepscanError, match="newer deepscan"):
        predict(job)
    (job.run_directory / "format_version").write_text("1")
    next(job.run_directory.glob("*.parquet")).write_bytes(b"PAR1")
    assert predict(job).windows_run == 7 and job.has_expected_output()


def test_stop_iteration_in_model_raises_error(job):
    class StopIterationDetector(BlobDetector):
        def forward(self, images):
            raise StopIteration

    with pytest.raises(deepscan.DeepscanError, match="StopIteration"):
        predict(job, StopIterationDetector())


class GainTransform:
    def __init__(self, gain):
        self._config = SimpleNamespace(gain=gain)

    def apply(self, images):
        return images * self._config.gain


@pytest.mark.parametrize(
    "make_transform",
    [
        lambda gain: GainTransform(gain).apply,
        lambda gain: lambda x, gain=gain: x * gain,
        lambda gain: eval(f"lambda x: x * {gain}"),
    ],
)
def test_fingerprint_detects_changed_attribute_default_or_constant_of_transform(
    job, make_transform
):
    predict(job, transform=make_transform(1.0))
    assert predict(job, transform=make_transform(1.0)).already_done
    with pytest.raises(deepscan.DeepscanError, match="other settings"):
        predict(job, transform=make_transform(0.2))


FILE_SIZE_LIMIT_SCRIPT = """
import resource, signal, deepscan
from pathlib import Path
from tests.detectors import BrightestBandSegmenter, GridDetector
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
# A GeoPackage that lacks only the space for its index is still valid.
for name in {names}:
    model = BrightestBandSegmenter() if name.endswith("tif") else GridDetector()
    deepscan.predict_to_file("a.tif", f"complete/{{name}}", model=model)
    size = max(f.stat().st_size for f in Path("complete").glob(name.replace("shp", "??[pf]")))
    for missing_bytes in [size // 2] if name.endswith("gpkg") else [size // 2, 300]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size - missing_bytes, -1))
        try:
            deepscan.predict_to_file("a.tif", name, model=model)
        except (deepscan.DeepscanError, OSError):
            assert not Path(name).exists() and Path(f"{{name}}.deepscan-run").exists(), name
        else:
            raise SystemExit(f"{{name}} was committed")
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    summary = deepscan.predict_to_file("a.tif", name, model=model)
    assert name.endswith("tif") or summary.windows_run == 0, name
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_truncated_output_is_never_committed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes([], 1160, 1160))
    names = [
        f"out.{suffix}" for suffix in ("fgb", "gpkg", "geojson", "shp", "csv", "parquet", "tif")
    ]
    wait_for_exit(start_python("-c", FILE_SIZE_LIMIT_SCRIPT.format(names=names)))


def test_bit_flip_in_checkpoint_reruns_its_windows(job, monkeypatch):
    run_until_crash(4, job, monkeypatch)
    shutil.copytree(job.run_directory, "intact")
    (name,) = (file.name for file in job.run_directory.glob("*.parquet"))
    content, rng = (job.run_directory / name).read_bytes(), np.random.default_rng(0)
    for offset in rng.integers(len(content), size=25):
        shutil.copytree("intact", job.run_directory, dirs_exist_ok=True)
        flipped = bytearray(content)
        flipped[offset] ^= 1 << rng.integers(8)
        (job.run_directory / name).write_bytes(flipped)
        assert predict(job).windows_run == 7 and job.has_expected_output()
        job.output.unlink()


class InputModifier(BlobDetector):
    def forward(self, images):
        if Path("edit").exists():
            Path("edit").unlink()
            with rasterio.open("in/long.tif", "r+") as file:
                file.write(file.read())
        return super().forward(images)


def test_input_modified_during_run_fails_only_that_input(job):
    Path("edit").touch()
    with pytest.raises(deepscan.PartialResultError, match=r"long\.tif changed") as error_info:
        predict(job, InputModifier())
    assert error_info.value.result.detections == 1
    assert predict(job, InputModifier()).windows_run == 6 and job.has_expected_output()


class SignalSwallower(FaultInjector):
    def forward(self, images):
        try:
            return super().forward(images)
        except BaseException:
            return self.inner(images)


def test_signal_swallowed_by_model_still_stops_run(job, monkeypatch):
    monkeypatch.setenv("FAIL_AFTER", "2")
    monkeypatch.setenv("FAIL_WITH", "SIGINT")
    with pytest.raises(KeyboardInterrupt):
        predict(job, SignalSwallower())
    assert not job.output.exists()

"""Sharding a job over local ranks, job arrays, torchrun and a user's Lightning trainer."""

import os
import shutil
import socket
import subprocess
import sysconfig
import time
import venv
from pathlib import Path

import pytest
import rasterio
import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader

import deepscan
from deepscan.cli import main
from deepscan.datasets import TiledRaster
from deepscan.models.accelerate import onednn
from tests.commands import (
    FAULT_INJECTOR,
    IS_WINDOWS,
    build_environment,
    start_python,
    wait_for_exit,
    wait_until,
)
from tests.detectors import BlobDetector, BrightestBandSegmenter, FaultInjector


def run_array_task(monkeypatch, index, count, *arguments, output="out.csv"):
    """Run one task of a job array, in this process."""
    for name, value in {"ID": index + 3, "MIN": 3, "MAX": count + 2, "COUNT": count}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    return main(["predict", "in", "-o", output, "shard=array", *arguments])


@pytest.mark.parametrize(("shard_count", "workers"), [(1, 4), (2, 0), (3, 2), (8, 2)])
def test_output_is_independent_of_shard_count_and_order(job, monkeypatch, shard_count, workers):
    for index in reversed(range(shard_count)):
        assert (
            run_array_task(monkeypatch, index, shard_count, FAULT_INJECTOR, f"workers={workers}")
            == 0
        )
        assert job.output.exists() == (job.count_windows() == 7)
    assert job.has_expected_output() and job.count_windows() == 7 and not job.run_directory.exists()


@pytest.mark.parametrize("strategy", ["single", "batch", "window"])
@pytest.mark.parametrize("kind", ["boxes", "points", "masks", "segmentation"])
def test_each_geometry_and_strategy_resumes_on_two_shards(job, monkeypatch, kind, strategy):
    if kind == "segmentation":
        inner, suffix = BrightestBandSegmenter(), "tif"
        arguments = ["model.inner._target_=tests.detectors.BrightestBandSegmenter"]
    else:
        inner, suffix = BlobDetector(kind), "csv"
        arguments = [
            "model.inner._target_=tests.detectors.BlobDetector",
            f"model.inner.kind={kind}",
        ]
    expected_paths = deepscan.predict_to_file("in", f"single.{suffix}", model=inner).outputs
    arguments += [FAULT_INJECTOR, f"dataloader_strategy={strategy}", "batch_size=1"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("FAIL_AFTER", "2")
        run_array_task(patch, 1, 2, *arguments, output=f"sharded.{suffix}")
    for index in range(2):
        assert run_array_task(monkeypatch, index, 2, *arguments, output=f"sharded.{suffix}") == 0
    assert job.count_windows() == 7
    for path in expected_paths:
        sharded_path = path.with_name(path.name.replace("single", "sharded"))
        if suffix == "csv":
            assert sharded_path.read_text() == path.read_text()
        else:
            with rasterio.open(path) as expected, rasterio.open(sharded_path) as actual:
                assert (expected.read() == actual.read()).all()


def test_script_without_main_guard_runs_once_and_can_launch_twice(job):
    Path("script.py").write_text(
        "import deepscan, tests.detectors\n"
        "print('started')\n"
        "class ScriptDetector(tests.detectors.FaultInjector): pass\n"
        "on_cpu = {'model': ScriptDetector(), 'accelerator': 'cpu'}\n"
        "result = deepscan.predict_tile('in', devices=2, **on_cpu)\n"
        "summary = deepscan.predict_to_file('in', 'out.csv', devices=3, **on_cpu)\n"
        "print(len(result) == summary.detections)\n"
    )
    assert wait_for_exit(start_python("script.py")) == ("started\nTrue\n", "")
    assert job.has_expected_output() and job.count_windows() == 14


@pytest.mark.parametrize(
    ("signal_name", "message"),
    [(None, "ZeroDivisionError: the model broke"), ("SIGKILL", r"died \((SIGKILL|exit code 9)")],
)
def test_failed_rank_raises_its_error_in_parent(job, monkeypatch, signal_name, message):
    settings = {"model": FaultInjector(), "accelerator": "cpu", "batch_size": 1}
    with monkeypatch.context() as patch, pytest.raises(deepscan.DeepscanError, match=message):
        patch.setenv("FAIL_AFTER", "2")
        if signal_name:
            patch.setenv("FAIL_WITH", signal_name)
        deepscan.predict_to_file("in", job.output, devices=2, **settings)
    summary = deepscan.predict_to_file("in", job.output, **settings)
    assert job.has_expected_output() and (signal_name or summary.windows_run < 7)


def test_ranks_in_virtualenv_save_and_exit_when_parent_is_killed(job):
    venv.create("env", symlinks=not IS_WINDOWS)  # On Windows, python.exe is only a launcher.
    python = Path("env", "Scripts" if IS_WINDOWS else "bin", "python").absolute()
    script = (
        "import os, pathlib, deepscan, tests.detectors as d;"
        "pathlib.Path('pid').write_text(str(os.getpid()));"
        "deepscan.predict_to_file('in', 'out.csv', model=d.FaultInjector(), accelerator='cpu',"
        " devices=2, batch_size=1)"
    )
    parent_site_packages = sysconfig.get_path("purelib")
    env_site_packages = sysconfig.get_path("purelib", "venv", {"base": "env"})
    Path(env_site_packages, "parent.pth").write_text(
        f"import site; site.addsitedir({parent_site_packages!r})"
    )
    with subprocess.Popen([python, "-c", script], env=build_environment(WINDOW_SECONDS=2)) as run:
        wait_until(lambda: job.count_windows() >= 2 or run.poll() is not None)
        time.sleep(0.5)
        os.kill(int(Path("pid").read_text()), 9)
    wait_until(lambda: list(job.run_directory.glob("part-*")))
    assert job.count_windows() < 7 and not job.output.exists()


def test_torchrun_shards_job(job):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    wait_for_exit(
        start_python("-m", "torch.distributed.run", *launcher, *job.command, FAULT_INJECTOR)
    )
    assert job.has_expected_output() and job.count_windows() == 7


def test_part_writer_supports_ddp_trainer(job):
    Path("script.py").write_text(
        "import deepscan, deepscan.datasets, pytorch_lightning as pl, tests.detectors\n"
        "dataset = deepscan.datasets.MultiImage('in', model=tests.detectors.FaultInjector())\n"
        "writer = deepscan.PartWriter('out.csv')\n"
        "trainer = pl.Trainer(strategy='ddp', accelerator='cpu', devices=2, callbacks=[writer])\n"
        "trainer.predict(deepscan.PredictionModule(dataset))\n"
    )
    loopback = {} if IS_WINDOWS else {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    wait_for_exit(start_python("script.py", MASTER_ADDR="127.0.0.1", **loopback))
    assert job.has_expected_output() and job.count_windows() == 7


@pytest.mark.filterwarnings("ignore::lightning_fabric.utilities.warnings.PossibleUserWarning")
def test_part_writer_supports_custom_data_loader(job):
    dataset = TiledRaster("in", model=BlobDetector(), batch_size=2)
    trainer = Trainer(callbacks=[deepscan.PartWriter(job.output)], accelerator="cpu", logger=False)
    trainer.predict(deepscan.PredictionModule(dataset), DataLoader(dataset, None, num_workers=2))
    assert job.has_expected_output()


def test_part_writer_reports_error_raised_in_setup(job):
    module = deepscan.PredictionModule(TiledRaster("in", model=BlobDetector()))
    trainer = Trainer(callbacks=[deepscan.PartWriter("out.tif")], accelerator="cpu", logger=False)
    with pytest.raises(deepscan.DeepscanError, match="segmentation=True"):
        trainer.predict(module)


def test_batch_script_without_srun_predicts_all_windows(job, monkeypatch):
    for name, value in {
        "NTASKS": 4,
        "PROCID": 0,
        "LOCALID": 0,
        "JOB_ID": 7,
        "JOB_NAME": "x",
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    torch.save({"state_dict": {"level": torch.tensor(9.0)}}, "hpc_ckpt_1.ckpt")
    assert (
        main(["predict", "in", "-o", "out.csv", FAULT_INJECTOR]) == 0 and job.has_expected_output()
    )
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")  # Python calls ignore srun's variables.
    assert (
        len(deepscan.predict_tile("in", model=BlobDetector()))
        == job.output.read_text().count("\n") - 1
    )


def test_batch_size_is_halved_when_out_of_memory(job, caplog):
    class MemoryLimitedDetector(BlobDetector):
        def forward(self, images):
            if len(images) > 2:
                raise torch.OutOfMemoryError
            return super().forward(images)

    deepscan.predict_to_file("in", job.output, model=MemoryLimitedDetector(), batch_size=7)
    assert job.has_expected_output() and "batches of 1" in caplog.text


def test_shards_with_different_inputs_report_error(job, monkeypatch, capsys):
    assert run_array_task(monkeypatch, 0, 2, FAULT_INJECTOR) == 0
    shutil.copy("in/long.tif", "in/arrived late.tif")
    assert run_array_task(monkeypatch, 1, 2, FAULT_INJECTOR) == 1
    assert "different inputs" in capsys.readouterr().err
    assert run_array_task(monkeypatch, 0, 2, FAULT_INJECTOR) == 0 and job.output.exists()


def test_shards_on_different_processors_share_precision(job, monkeypatch):
    supports_fused_conv = onednn.supports_fused_conv
    for index, has_bfloat16 in enumerate([False, True]):
        dtypes = [torch.float32, torch.bfloat16] if has_bfloat16 else [torch.float32]
        monkeypatch.setattr(
            onednn,
            "supports_fused_conv",
            lambda dtype, dtypes=dtypes: dtype in dtypes and supports_fused_conv(dtype),
        )
        assert run_array_task(monkeypatch, index, 2, "accelerator=cpu") == 0
    assert '"precision": "float32"' in Path("out.csv.deepscan.json").read_text()

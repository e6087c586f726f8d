"""The generated sbatch script, on a local SLURM cluster where one can be started."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from deepscan.cli import main
from tests import cluster
from tests.cluster import run_slurm_command
from tests.commands import FAULT_INJECTOR, IS_WINDOWS, build_environment, wait_until
from tests.training.helpers import QUICK, write_plots

MINIMAL_RESOURCES = ["slurm=cpu", "slurm.tasks=1", "slurm.cpus=1", "slurm.memory=2G"]


@pytest.fixture(scope="module")
def slurm_cluster():
    if reason := cluster.get_skip_reason():
        pytest.skip(reason)
    with cluster.start_cluster():
        yield


@pytest.fixture
def submit_job(slurm_cluster, job, monkeypatch, capsys):
    for name, value in build_environment().items():
        monkeypatch.setenv(name, value)

    def submit_job(*arguments):
        assert (
            main(
                [
                    "slurm",
                    *job.command[3:],
                    FAULT_INJECTOR,
                    *MINIMAL_RESOURCES,
                    *arguments,
                    "--submit",
                ]
            )
            == 0
        )
        return capsys.readouterr().out.strip()

    return submit_job


def query_queue(*arguments):
    return run_slurm_command("squeue", "--noheader", *arguments)


def read_logs():
    return "".join(path.read_text() for path in Path().glob("slurm-*.out"))


def test_srun_shards_job_over_two_nodes(job, submit_job):
    job_id = submit_job("slurm.nodes=2")
    wait_until(lambda: not query_queue())
    assert "JobState=COMPLETED" in run_slurm_command("scontrol", "show", "job", job_id), read_logs()
    assert job.has_expected_output() and job.count_windows() == 7 and not job.run_directory.exists()


def test_array_task_saves_requeues_and_resumes_after_time_limit_signal(job, submit_job):
    slow_first_attempt = (
        "(( SLURM_ARRAY_TASK_ID && ! SLURM_RESTART_COUNT )) && export WINDOW_SECONDS=2"
    )
    job_id = submit_job("slurm.array=2", f'slurm.setup=["{slow_first_attempt}"]')
    wait_until(lambda: job.count_windows() >= 4)
    # Send the signal that SLURM sends before the time limit.
    signal_name = re.search(r"--signal=B:(\w+)@", Path("out.csv.sbatch").read_text())[1]
    run_slurm_command("scancel", "--batch", f"--signal={signal_name}", f"{job_id}_1")
    wait_until(lambda: query_queue(f"--jobs={job_id}_1", "--format=%T") in ("PENDING", ""))
    assert not job.output.exists() and "Finished work is saved" in read_logs()
    time.sleep(2)  # A node rejects a job within a second of its ending there.
    run_slurm_command("scontrol", "update", f"jobid={job_id}_1", "StartTime=now")
    wait_until(lambda: not query_queue())
    assert job.has_expected_output() and job.count_windows() <= 8, read_logs()


def test_preempted_job_saves_and_requeues(job, submit_job):
    job_id = submit_job("slurm.setup=['export WINDOW_SECONDS=2']")
    wait_until(lambda: job.count_windows() >= 1)
    run_slurm_command("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    wait_until(lambda: query_queue(f"--jobs={job_id}", "--format=%T") in ("PENDING", ""))
    assert "Restarts=1" in run_slurm_command("scontrol", "show", "job", job_id), read_logs()
    assert list(job.run_directory.glob("part-*"))
    run_slurm_command("scancel", job_id)
    wait_until(lambda: not query_queue())


def test_failing_task_fails_job_without_requeue(job, submit_job):
    Path("broken.py").write_text(
        "import os, time, pathlib, tests.detectors\n"
        "first = os.environ['SLURM_PROCID'] == '0'\n"
        "os.environ |= {'FAIL_AFTER': '1'} if first else {'WINDOW_SECONDS': '4'}\n"
        "Model = tests.detectors.FaultInjector\n"
        "pathlib.Path(f'started-{first}').touch()\n"
        "while not os.path.exists('started-False'): time.sleep(0.1)\n"
        "time.sleep(3 * first)  # Wait until the other task predicts.\n"
    )
    job_id = submit_job("slurm.nodes=2", "model._target_=broken.Model")
    wait_until(
        lambda: read_logs() and query_queue(f"--jobs={job_id}", "--format=%T") in ("PENDING", "")
    )
    record = run_slurm_command("scontrol", "show", "job", job_id)
    run_slurm_command("scancel", job_id)
    assert "the model broke" in read_logs() and "Finished work is saved" in read_logs()
    assert "JobState=FAILED" in record and "Restarts=0" in record and "ExitCode=1:" in record


@pytest.mark.parametrize(
    ("launcher", "task_count"),
    [("", 1), ("sbatch --wait single.sh", 1), ("sbatch --wait --ntasks=2 sharded.sh", 2)],
    ids=["direct", "batch script", "srun in a batch script"],
)
def test_task_count_is_detected_under_interactive_shell(slurm_cluster, job, launcher, task_count):
    command = shlex.join([sys.executable, *job.command, FAULT_INJECTOR])
    Path("single.sh").write_text(f"#!/bin/bash\n{command}\n")
    Path("sharded.sh").write_text(f"#!/bin/bash\nsrun {command}\n")
    shell_command = f"[ -t 0 ] && {launcher or command} </dev/null >shell.log 2>&1; exit"
    shell = shlex.join(["srun", "--nodes=1", "--ntasks=2", "--pty", "bash", "-c", shell_command])
    terminal = ["script", "--quiet", "--return", "--command", shell, os.devnull]
    subprocess.run(terminal, env=build_environment(WINDOW_SECONDS=0.3), timeout=300)
    log_text = read_logs() + Path("shell.log").read_text()
    assert job.output.exists() and job.has_expected_output() and job.count_windows() == 7, log_text
    # Tasks that end at the same moment each report the output.
    assert log_text.count("The last task to finish writes") + log_text.count("Wrote") == task_count
    assert "error" not in log_text


def test_training_under_srun_on_two_nodes(slurm_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")  # The nodes' names are in no DNS.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    arguments = [write_plots(tmp_path), "-o", tmp_path / "model", "holdout={site:B}"]
    arguments += [f"{name}={value}" for name, value in QUICK.items()]
    run_slurm_command("srun", "--nodes=2", sys.executable, "-m", "deepscan", "train", *arguments)
    record = json.loads((tmp_path / "model/training.json").read_text())
    assert [scores["step"] for scores in record["history"]] == [0, 2]


@pytest.mark.skipif(IS_WINDOWS, reason="needs bash, and names that Windows forbids")
def test_sbatch_script_quotes_paths(job, tmp_path):
    hostile_name = "a b'c\" $(touch hacked) `touch hacked`;\n#SBATCH --x.tif"
    Path(job.inputs[0]).rename(hostile_name)
    arguments = [
        hostile_name,
        "-o",
        "o $HOME.gpkg",
        FAULT_INJECTOR,
        "slurm.nodes=2",
        "slurm.gpus=4",
        "slurm.time=90m",
    ]
    assert main(["slurm", *arguments, "slurm.directives=[--qos\\=long]", "--script", "job.sh"]) == 0
    header = Path("job.sh").read_text().split("\n\n")[0]
    for line in ("nodes=2", "ntasks-per-node=4", "gpus-per-node=4", "time=1:30:00", "qos=long"):
        assert f"#SBATCH --{line}\n" in header + "\n"
    Path("srun").write_text('#!/bin/bash\nprintf "%s\\0" "$@"')
    Path("srun").chmod(0o755)
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(
        ["bash", "job.sh"], env=os.environ | path, capture_output=True, text=True
    )
    assert process.stdout.split("\0")[-4:-1] == [
        hostile_name,
        FAULT_INJECTOR,
        "--output=o $HOME.gpkg",
    ]
    assert not Path("hacked").exists()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("slurm.node=2", "Did you mean nodes?"),
        ("slurm.partition='a b'", "partition='a b' is not valid"),
        ("slurm.time=14400", "90m"),
        ("slurm=nothing", "Could not find"),
        ("batch_size=0", "batch_size=0"),
    ],
)
def test_invalid_settings_are_rejected_before_submission(job, capsys, argument, message):
    assert main(["slurm", "in", "-o", "out.gpkg", FAULT_INJECTOR, argument]) == 1
    assert message in capsys.readouterr().err and not Path("out.gpkg.sbatch").exists()

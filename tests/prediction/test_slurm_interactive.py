"""Submitting the generated script from an interactive job, on a cluster that binds CPUs."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from deepscan.cli import main
from tests import cluster
from tests.commands import FAULT_INJECTOR, build_environment

#: Replaces deepscan in the script, and prints the number of CPUs that each task may use.
CPU_COUNTER = "#!/bin/bash\nunset OMP_NUM_THREADS\necho cpus=$(nproc)\n"


@pytest.fixture(scope="module")
def binding_cluster():
    if reason := cluster.get_skip_reason():
        pytest.skip(reason)
    if not {0, 1} <= os.sched_getaffinity(0):
        pytest.skip("needs the first two CPUs")
    with cluster.start_cluster(TaskPlugin="task/affinity", SelectTypeParameters="CR_CPU_Memory"):
        yield


@pytest.mark.parametrize(
    ("launcher", "task_count", "cpu_count"),
    [
        ("srun --pty --cpus-per-task=1 --mem=1G", 1, 2),
        ("srun --pty --ntasks=1 --cpus-per-task=2 --mem-per-cpu=1G", 2, 1),
        ("salloc --ntasks=1 --mem-per-cpu=1G", 2, 1),
    ],
)
def test_script_gets_its_own_resources(
    binding_cluster, job, monkeypatch, launcher, task_count, cpu_count
):
    Path("count_cpus").write_text(CPU_COUNTER)
    Path("count_cpus").chmod(0o755)
    monkeypatch.setattr("sys.executable", str(Path("count_cpus").absolute()))
    resources = [f"slurm.tasks={task_count}", f"slurm.cpus={cpu_count}", "slurm.memory=2G"]
    assert main(["slurm", *job.command[3:], FAULT_INJECTOR, "slurm=cpu", *resources]) == 0
    shell = f"{launcher} bash -c {shlex.quote('sbatch --wait out.csv.sbatch')}"
    terminal = ["script", "--quiet", "--return", "--command", shell, os.devnull]
    process = subprocess.run(terminal, env=build_environment(), timeout=120)
    log_text = "".join(path.read_text() for path in Path().glob("slurm-*.out"))
    assert process.returncode == 0, log_text
    assert log_text.split() == [f"cpus={cpu_count}"] * task_count

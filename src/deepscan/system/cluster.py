"""Cluster jobs: detecting this process's shard, and rendering and submitting sbatch scripts."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from deepscan.errors import EXIT_FAILED, EXIT_INTERRUPTED, RunError, SettingsError
from deepscan.settings.slurm import SlurmSettings

#: SLURM signals the script this long before the time limit, or up to a minute earlier.
_TIME_LIMIT_WARNING_SECONDS = 60
#: The variables that describe the CPUs and memory of the job from which a script was submitted.
_INHERITED_VARIABLE_PREFIXES = (
    "SLURM_CPU_BIND",
    "SLURM_MEM_BIND",
    "SLURM_MEM_PER_",
    "SLURM_DISTRIBUTION",
    "SRUN_CPUS_PER_TASK",
)


@dataclass(frozen=True)
class Shard:
    """One of the processes among which `srun`, `torchrun` or a job array divides a run.

    Attributes:
        index: The global rank, from 0.
        count: The number of shards.
        local_topology: The local rank, and the number of processes that share this machine's
            devices. `None` if the process does not share them.
    """

    index: int = 0
    count: int = 1
    local_topology: tuple[int, int] | None = None

    def __str__(self) -> str:
        """Return the stem of this shard's files in the run directory. It is a stored name."""
        return f"task-{self.index}-of-{self.count}"


def detect_shard(environment: Mapping[str, str], mode: str) -> Shard:
    """Return the shard that a launcher's variables describe. Only the command line calls this.

    Args:
        environment: The process's environment variables.
        mode: The `shard` setting. `auto` reads the variables of `srun` and `torchrun`, `array` also
            reads those of a SLURM job array, and `none` ignores them all.

    Raises:
        SettingsError: `mode` is `array` outside a job array, or its IDs are not evenly spaced.
    """
    shard = Shard() if mode == "none" else _detect_launcher_shard(environment)
    if mode != "array":
        return shard
    if "SLURM_ARRAY_TASK_ID" not in environment:
        raise SettingsError("shard=array needs a SLURM job array, as in sbatch --array=0-7.")
    task_id, min_id, max_id, array_size, step = (
        int(environment.get(f"SLURM_ARRAY_TASK_{name}", 1))
        for name in ("ID", "MIN", "MAX", "COUNT", "STEP")
    )
    if min_id + (array_size - 1) * step != max_id:
        raise SettingsError("shard=array needs evenly spaced task ids, as in --array=0-7.")
    array_index = (task_id - min_id) // step
    return Shard(
        array_index * shard.count + shard.index, array_size * shard.count, shard.local_topology
    )


def _detect_launcher_shard(environment: Mapping[str, str]) -> Shard:
    if "TORCHELASTIC_RUN_ID" in environment:
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    elif "SLURM_STEP_NUM_TASKS" in environment and not _has_inherited_task_count(environment):
        names = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
    else:
        return Shard()
    # SLURM formats the tasks per node as "2(x3),1". The first number is the largest.
    rank, world_size, local_rank, local_world_size = (
        int(re.split(r"\D", environment[name])[0]) for name in names
    )
    if world_size <= 1:
        return Shard()
    return Shard(rank, world_size, (local_rank, local_world_size))


def _has_inherited_task_count(environment: Mapping[str, str]) -> bool:
    """Return whether this runs in an `srun --pty` shell, or in a batch script submitted from one.

    Both inherit that shell's task count although they are single processes. `SLURM_PTY_PORT` does
    not identify them, because the real tasks of any job that the shell starts inherit it too.
    """
    if "SLURM_PTY_PORT" not in environment:
        return False
    task_pid = environment.get("SLURM_TASK_PID")
    is_child_of_task = task_pid != str(os.getpid())
    if is_child_of_task and Path(f"/proc/{task_pid}/fd/0").resolve().match("/dev/pts/*"):
        return True
    return "SLURM_UMASK" not in environment  # SLURM does not set it for a batch script.


def render_sbatch_script(command: Sequence[str], slurm: SlurmSettings, directory: Path) -> str:
    """Render an sbatch script that requeues itself until its prediction is complete.

    Args:
        command: The arguments of a `deepscan predict` command. Each is quoted for the shell.
        slurm: The resources to request.
        directory: The working directory of the command.
    """
    options = {
        "job-name": slurm.job_name,
        "partition": slurm.partition,
        "account": slurm.account,
        "nodes": slurm.nodes,
        "ntasks-per-node": slurm.gpus or slurm.tasks,
        "gpus-per-node": slurm.gpus,
        "cpus-per-task": slurm.cpus,
        "mem": slurm.memory,
        "time": slurm.time,
        "array": slurm.array and f"0-{slurm.array - 1}",
        "signal": f"B:USR1@{_TIME_LIMIT_WARNING_SECONDS}",
        "open-mode": "append",
    }
    directives = [f"--{name}={value}" for name, value in options.items() if value]
    arguments = [*command, "shard=array"] if slurm.array else command
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {line}" for line in [*directives, "--requeue", *slurm.directives]),
        "",
        "# SLURM warns this script before the time limit. On SIGTERM the tasks save their work.",
        "job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}",
        "warned=0",
        """trap 'warned=1; scancel --signal=TERM "$job"' USR1""",
        "",
        "# sbatch copies these from an interactive job, and srun would apply them to this one.",
        "unset " + " ".join(f'"${{!{prefix}@}}"' for prefix in _INHERITED_VARIABLE_PREFIXES),
        "",
        *slurm.setup,
        f"cd {shlex.quote(str(directory))} || exit",
        "",
        'srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 --wait=0 \\',
        f"    {shlex.join(arguments)} &",
        "wait $! || wait $!  # The warning ends the first wait.",
        "status=$?",
        f'(( status == {EXIT_INTERRUPTED} || status == 143 )) || exit "$status"',
        "",
        "# Tasks are also stopped when another fails, and srun gives only the highest exit code.",
        'preempted=$(squeue --noheader --jobs="$job" --Format=PreemptTime)',
        f"(( warned )) || [[ $preempted == *[0-9]* ]] || exit {EXIT_FAILED}",
        "",
        "# The same command continues. A job that was cancelled is no longer RUNNING.",
        f"if (( ${{SLURM_RESTART_COUNT:-0}} < {slurm.max_requeues} )) &&",
        '    [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then',
        '    scontrol requeue "$job"',
        "fi",
        'exit "$status"',
    ]
    return "\n".join(lines) + "\n"


def submit_sbatch_script(script: Path) -> str:
    """Submit `script` with sbatch, and return the job ID.

    Raises:
        RunError: sbatch is not installed, or rejected the script.
    """
    try:
        process = subprocess.run(
            ["sbatch", "--parsable", str(script.absolute())], capture_output=True, text=True
        )
    except FileNotFoundError:
        raise RunError(f"sbatch was not found. Submit {script} from a login node.") from None
    if process.returncode:
        raise RunError(f"sbatch rejected {script}: {' '.join(process.stderr.split())}")
    return process.stdout.strip().split(";")[0]

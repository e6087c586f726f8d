"""A real two-node SLURM cluster on loopback, from Debian's packages."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.commands import build_environment, wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")


def get_skip_reason():
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"needs SLURM: {', '.join(missing)} not found"
    return None if os.geteuid() == 0 else "starting SLURM needs root"


def _find_free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def _render_config(directory, overrides):
    host, (controller, *ports) = socket.gethostname().split(".")[0], _find_free_ports(3)
    settings = {
        "ClusterName": "deepscan",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": controller,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": "root",
        "AuthInfo": f"socket={directory}/munge.socket",
        "StateSaveLocation": directory,
        "SlurmctldPidFile": directory / "slurmctld.pid",
        "SlurmdSpoolDir": directory / "spool-%n",
        "SlurmdPidFile": directory / "%n.pid",
        "SlurmdParameters": "config_overrides",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "ReturnToService": 2,
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "CANCEL",
        **overrides,
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    for node, port in zip("ab", ports, strict=True):
        lines.append(
            f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} "
            "CPUs=2 RealMemory=64000"
        )
    lines.append("PartitionName=all Nodes=ALL Default=YES State=UP GraceTime=300")
    lines.append("PartitionName=urgent Nodes=ALL State=UP PriorityTier=2")
    return "\n".join([*lines, ""])


def run_slurm_command(*arguments):
    """Run a SLURM client command, and return what it printed."""
    process = subprocess.run(
        arguments, env=build_environment(), capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


@contextmanager
def start_cluster(**overrides):
    """Start the daemons, and point `SLURM_CONF` at them. Keywords are entries of `slurm.conf`."""
    with ExitStack() as stack:
        directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        )
        (directory / "slurm.conf").write_text(_render_config(directory, overrides))
        (directory / "munge.key").write_bytes(os.urandom(128))
        (directory / "munge.key").chmod(0o600)
        stack.callback(os.environ.pop, "SLURM_CONF")
        os.environ["SLURM_CONF"] = str(directory / "slurm.conf")

        def start_daemon(*arguments):
            process = stack.enter_context(
                subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.terminate)

        files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
        start_daemon(
            "munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *files
        )
        wait_until((directory / "munge.socket").exists, 30)
        start_daemon("slurmctld", "-D")
        for node in "ab":
            start_daemon("slurmd", "-D", "-N", node)
        idle = ["sinfo", "--noheader", "--states=idle", "--format=%D"]
        wait_until(lambda: subprocess.run(idle, capture_output=True).stdout.strip() == b"2", 60)
        stack.callback(run_slurm_command, "scancel", "--user=root")
        yield

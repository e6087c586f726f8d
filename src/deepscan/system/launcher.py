"""Launching a function in one subprocess for each local rank.

Each rank runs `python -m deepscan.system.launcher DIRECTORY`, so the caller's script is not
executed again and needs no `__main__` guard, unlike with Lightning's launchers. A rank saves its
work and exits when its standard input closes. Unlike a signal, that works on Windows, and when the
parent is killed. This module must not import torch, so that a rank watches its standard input
before that slow import starts.
"""

import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import cloudpickle

from deepscan.errors import DeepscanError, ModelError, RunError
from deepscan.system.process import (
    configure_allocator,
    disable_garbage_collection,
    exit_immediately,
)
from deepscan.system.signals import terminate_on_stdin_close

_TARGET_FILE_NAME = "work.pickle"
_POLL_INTERVAL_SECONDS = 0.1
#: A rank that has been asked to stop is killed after this timeout.
_SHUTDOWN_TIMEOUT_SECONDS = 30


def launch_ranks(
    target: Callable[[int], object],
    rank_count: int,
    scratch_directory: Path,
    environment: Mapping[str, str] | None = None,
    on_poll: Callable[[], object] = lambda: None,
) -> None:
    """Call `target(rank)` in `rank_count` subprocesses, and wait until all succeed or one fails.

    Args:
        target: A function that cloudpickle can serialize.
        rank_count: The number of processes. They divide this process's CPU threads equally.
        scratch_directory: An empty private directory, for passing `target` and errors.
        environment: Additional environment variables for every rank.
        on_poll: Called ten times a second while the ranks run.

    Raises:
        ModelError: `target` cannot be pickled.
        DeepscanError: The error of the first rank that failed. A rank that died, or raised any
            other exception, gives a `RunError`.
    """
    try:
        with (scratch_directory / _TARGET_FILE_NAME).open("wb") as file:
            cloudpickle.dump(target, file)
    except (pickle.PicklingError, TypeError) as error:
        raise ModelError(
            f"The model cannot be pickled for other ranks ({error}). Use devices=1."
        ) from error
    shared_environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": str(max(1, _get_thread_count() // rank_count)),
        **(environment or {}),
    }
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for rank in range(rank_count):
            rank_environment = shared_environment | {"LOCAL_RANK": str(rank)}
            processes.append(_start_process(scratch_directory, rank_environment))
        while True:
            exit_codes = [process.poll() for process in processes]
            if any(exit_codes) or None not in exit_codes:
                break
            time.sleep(_POLL_INTERVAL_SECONDS)
            on_poll()
    finally:
        _stop_processes(processes)
    _raise_first_error(scratch_directory, exit_codes)


def _get_thread_count() -> int:
    """Return torch's thread count if the caller has imported torch, or else the CPU count."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    return os.process_cpu_count() or 1


def _start_process(directory: Path, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Start a rank in a new process group, so that Ctrl-C reaches only the parent."""
    return subprocess.Popen(
        [sys.executable, "-m", "deepscan.system.launcher", str(directory)],
        stdin=subprocess.PIPE,
        env=environment,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _stop_processes(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Close each rank's standard input, and kill those that outlast the shutdown timeout."""
    for process in processes:
        if process.stdin:
            process.stdin.close()
    deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
    try:
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _raise_first_error(directory: Path, exit_codes: Sequence[int | None]) -> None:
    """Raise the root cause, if any rank failed. `exit_codes` predate the shutdown."""
    for rank, exit_code in enumerate(exit_codes):
        if exit_code and not (directory / f"error-{rank}").exists():
            cause = f"exit code {exit_code}" if exit_code > 0 else signal.Signals(-exit_code).name
            raise RunError(
                f"Rank {rank} died ({cause}). If it ran out of memory, lower batch_size."
            )
    # Later errors come from ranks that lost their peer, or were asked to stop.
    first_error_path = min(directory.glob("error-*"), key=os.path.getmtime, default=None)
    if first_error_path:
        raise pickle.loads(first_error_path.read_bytes())


def main(directory: Path, rank: int) -> int:
    """Run one rank and return its exit code. An exception is pickled for the parent to raise."""
    terminate_on_stdin_close()
    configure_allocator()
    try:
        with disable_garbage_collection(), (directory / _TARGET_FILE_NAME).open("rb") as file:
            target = pickle.load(file)
        target(rank)
    except Exception as error:
        reported_error = error
        if not isinstance(error, DeepscanError):
            reported_error = RunError(f"Rank {rank} failed with {type(error).__name__}: {error}")
            reported_error.add_note(traceback.format_exc())
        (directory / f"error-{rank}").write_bytes(pickle.dumps(reported_error))
        return 1
    return 0


if __name__ == "__main__":
    exit_immediately(main(Path(sys.argv[1]), int(os.environ["LOCAL_RANK"])))

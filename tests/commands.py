"""Helpers that run deepscan in a subprocess."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
FAULT_INJECTOR = "model._target_=tests.detectors.FaultInjector"
IS_WINDOWS = sys.platform == "win32"
#: The exit code after `os.kill(pid, 9)`.
SIGKILL_EXIT_CODE = 9 if IS_WINDOWS else -9
#: On Windows only a console can signal another process. This one signals itself from a thread.
_SELF_SIGNALING_PROGRAM = (
    "import deepscan.cli, deepscan.system.signals as signals;"
    "signals.terminate_on_stdin_close(); deepscan.cli.run_program()"
)


def build_environment(**extra):
    values = {"PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT}", "OMP_NUM_THREADS": 1, **extra}
    return os.environ | {name: str(value) for name, value in values.items()}


def start_python(*arguments, **extra):
    """Start Python with `arguments`. Keywords are added to its environment."""
    command = [sys.executable, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        command, env=build_environment(**extra), encoding="utf-8", errors="replace", **pipes
    )


@contextmanager
def run_and_interrupt(*arguments, **extra):
    """Run `deepscan` with `arguments`, and signal it to stop at the end of the block."""
    program = ("-c", _SELF_SIGNALING_PROGRAM) if IS_WINDOWS else ("-m", "deepscan")
    with start_python(*program, *arguments, **extra) as run:
        try:
            yield
            run.stdin.close() if IS_WINDOWS else run.terminate()
            run.wait(30)
        finally:
            run.kill()
        assert run.returncode == 75 and "same command continues" in run.stderr.read()


def wait_for_exit(process, code=0):
    """Wait for the exit code `code`, and return what was written to stdout and stderr."""
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == code, stderr
    return stdout, stderr


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.05)

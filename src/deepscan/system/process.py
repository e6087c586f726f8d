"""Process-wide state: the garbage collector, the allocator, forking and exiting.

Only deepscan's own programs may leave this state changed. A library call restores it.
"""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

#: Parameter numbers of glibc's `mallopt`.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, which otherwise takes a quarter of the time to import torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def configure_allocator() -> None:
    """Make glibc keep freed activations on the heap, which avoids page faults in every batch."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "mallopt"):
            libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
            libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def exit_immediately(exit_code: int) -> NoReturn:
    """Flush the standard streams and exit without finalizing the interpreter.

    Finalizing takes a second to unload torch, and waits for threads that are blocked on a server.
    """
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(exit_code)


def _limit_torch_to_one_thread() -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


# A forked child inherits torch's thread pool without its threads, and would deadlock on it.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_limit_torch_to_one_thread)

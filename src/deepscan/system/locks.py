"""Exclusive file locks between processes, also on a file system that has no `flock`."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from filelock import FileLock, SoftFileLock, Timeout

from deepscan.errors import OutputError

if sys.platform != "win32":
    import fcntl

#: The kernel's internal ENOTSUPP, which some cluster file systems return. It has no message.
_KERNEL_ENOTSUPP = 524
_UNSUPPORTED_ERRNOS = {
    errno.ENOSYS,
    errno.ENOLCK,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    _KERNEL_ENOTSUPP,
}
_POLL_INTERVAL_SECONDS = 0.05
#: A marker file that a killed process left on another host is never released.
_MARKER_TIMEOUT_SECONDS = 15


class _FlockUnsupportedError(Exception):
    """The file system has no `flock`. The message states that as a clause."""


@contextmanager
def acquire_lock(lock_path: Path, error_message: str | None = None) -> Iterator[None]:
    """Hold an exclusive lock on `lock_path`, and delete the lock file on exit.

    Without `flock`, a marker file that names this process is the lock.

    Args:
        lock_path: The lock file. Its directory is created.
        error_message: The error if another process holds the lock. `None` waits for the lock.

    Raises:
        OutputError: Another process holds the lock.
        FileNotFoundError: The directory was deleted during the wait.
    """
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(_hold_native_lock(lock_path, blocking=error_message is None))
        except Timeout:
            raise OutputError(error_message) from None
        except _FlockUnsupportedError as cause:
            stack.enter_context(_hold_marker_lock(lock_path, error_message, str(cause)))
        yield


def check_shared_locking(lock_path: Path) -> None:
    """Raise `OutputError` unless tasks on several hosts can share the lock `lock_path`."""
    # Another task may delete the lock's own directory at any moment.
    directory = lock_path.absolute().parent.parent
    directory.mkdir(parents=True, exist_ok=True)
    probe_path = directory / f".{token_hex(4)}.lock"
    try:
        with _hold_native_lock(probe_path, blocking=False):
            return
    except _FlockUnsupportedError as cause:
        raise OutputError(
            f"Several tasks cannot share the lock {lock_path}, because {cause}. "
            "Run one task, or write the output to a file system with file locking."
        ) from None


@contextmanager
def _hold_native_lock(lock_path: Path, *, blocking: bool) -> Iterator[None]:
    """Hold the operating system's lock, or raise `Timeout` if it is held and not `blocking`."""
    if sys.platform == "win32":
        with FileLock(lock_path, blocking=blocking):
            yield
        with suppress(OSError):  # Windows does not delete a file that the next holder has open.
            lock_path.unlink()
    else:
        while True:
            with lock_path.open("ab") as file:
                if _try_flock(file.fileno(), lock_path):
                    try:
                        yield
                    finally:
                        # Deleting it after the release would take it from under the next holder.
                        with suppress(OSError):
                            if _is_same_file(file.fileno(), lock_path):
                                lock_path.unlink()
                        fcntl.flock(file, fcntl.LOCK_UN)  # A forked child shares the descriptor.
                    return
            if not blocking:
                raise Timeout(str(lock_path))
            time.sleep(_POLL_INTERVAL_SECONDS)


def _try_flock(descriptor: int, lock_path: Path) -> bool:
    """Lock `descriptor`, and return whether it is still the file at `lock_path`."""
    assert sys.platform != "win32"
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError, PermissionError:
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise OutputError(f"Cannot lock {lock_path}: {error}.") from error
        lock_path.unlink(missing_ok=True)
        code = errno.errorcode.get(error.errno, f"errno {error.errno}")
        raise _FlockUnsupportedError(
            f"its file system does not support file locking (flock: {code})"
        ) from None
    return _is_same_file(descriptor, lock_path)


def _is_same_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def _hold_marker_lock(lock_path: Path, error_message: str | None, cause: str) -> Iterator[None]:
    """Hold a marker file. One that a dead process of this host left is taken over."""
    marker_path = lock_path.with_name(f"{lock_path.name}.owner")
    lock = SoftFileLock(marker_path)
    try:
        # Taking over a stale marker needs a second attempt.
        lock.acquire(timeout=1 if error_message else _MARKER_TIMEOUT_SECONDS)
    except Timeout:
        raise OutputError(
            f"{error_message or 'Another process holds a lock.'} If that process has ended, delete "
            f"{marker_path}. It is not released automatically, because {cause}."
        ) from None
    try:
        yield
    finally:
        lock.release()

"""Handling of the stop signals, SIGINT and SIGTERM. Previous handlers are always restored."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from deepscan.errors import RunInterrupted

type SignalHandler = Callable[[int, FrameType | None], object]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
#: The signals whose handlers are restored. Windows lacks the last two.
_RESTORED_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
    if hasattr(signal, name)
]
#: The signals that the main thread has received inside `handle_stop_signals`.
_received_signals: list[int] = []


class _StopRequested(BaseException):
    """Unwinds a run. Lightning would swallow SIGTERM, and convert Ctrl-C to `SystemExit`."""


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def override_signal_handlers(handler: SignalHandler | None = None) -> Iterator[None]:
    """Install `handler` for the stop signals, and restore the previous handlers on exit.

    Handlers that the block installs itself are undone too, which is the use of `handler=None`.
    An ignored signal stays ignored. Outside the main thread this does nothing.
    """
    previous_handlers = {}
    if _is_main_thread():
        previous_handlers = {number: signal.getsignal(number) for number in _RESTORED_SIGNALS}
    try:
        for signal_number in _STOP_SIGNALS:
            if handler and previous_handlers.get(signal_number) not in (signal.SIG_IGN, None):
                signal.signal(signal_number, handler)
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            if previous_handler is not None:
                signal.signal(signal_number, previous_handler)


@contextmanager
def handle_stop_signals() -> Iterator[None]:
    """Unwind the block on a stop signal, then deliver the signal to the previous handler.

    Unwinding lets the block save its work. Outside the main thread this does nothing.

    Raises:
        RunInterrupted: A signal was received, and the previous handler returned.
    """
    if not _is_main_thread():
        yield
        return

    def request_stop(signal_number: int, _: object) -> None:
        _received_signals.append(signal_number)
        # Launchers repeat SIGTERM, so only a repeated Ctrl-C may interrupt the saving.
        if len(_received_signals) == 1 or signal_number == signal.SIGINT:
            raise _StopRequested

    try:
        with override_signal_handlers(request_stop):
            yield
    except BaseException:
        if not _received_signals:
            raise
    if _received_signals:
        first_signal = _received_signals[0]
        _received_signals.clear()
        signal.raise_signal(first_signal)
        raise RunInterrupted(f"Stopped by {signal.Signals(first_signal).name}.")


def raise_if_interrupted() -> None:
    """Unwind `handle_stop_signals` if a library has swallowed the exception of its handler."""
    if _received_signals and _is_main_thread():
        raise _StopRequested


@contextmanager
def convert_signals_to_error(message: str) -> Iterator[None]:
    """Raise `RunInterrupted(message)` on a stop signal. Only the command line uses this."""

    def raise_interrupted(*_: object) -> None:
        raise RunInterrupted(message)

    try:
        with override_signal_handlers(raise_interrupted):
            yield
    except KeyboardInterrupt as error:
        raise RunInterrupted(str(error) or message) from None


class DeferredSignalHandler:
    """Records a stop signal, for a loop that must finish its current step before it stops.

    Attributes:
        signal_number: The last signal received, or 0.
    """

    def __init__(self) -> None:
        self.signal_number = 0

    def install(self) -> None:
        """Replace the current handlers. An enclosing `override_signal_handlers` restores them."""
        if _is_main_thread():
            for signal_number in _STOP_SIGNALS:
                signal.signal(signal_number, self._record_signal)

    def _record_signal(self, signal_number: int, _: object) -> None:
        self.signal_number = int(signal_number)


def terminate_on_stdin_close() -> None:
    """Start a thread that sends this process SIGTERM when its standard input is closed."""
    pipe_descriptor = os.dup(0)
    # On Windows, loading a library blocks while a read of descriptor 0 is pending.
    with Path(os.devnull).open("rb") as null_device:
        os.dup2(null_device.fileno(), 0)

    def wait_for_close() -> None:
        os.read(pipe_descriptor, 1)
        if sys.platform == "win32":  # `os.kill` would end the process without running handlers.
            signal.raise_signal(signal.SIGTERM)
        else:
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait_for_close, daemon=True).start()

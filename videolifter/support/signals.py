"""Signal handling: cleanup on termination, and protection of the host program's handlers."""

from __future__ import annotations

import ctypes
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_FAILURE_SIGNALS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGTERM")
_SIGACTION_BYTES = 256  # an opaque buffer, larger than `struct sigaction` on every platform


@contextmanager
def preserve_signal_handlers() -> Iterator[None]:
    """Restore the handlers that a native library replaces inside the block.

    `signal.signal` cannot: it works only on the main thread, and only for Python's own handlers.
    """
    sigaction = ctypes.CDLL(None).sigaction
    with ExitStack() as stack:
        for name in _FAILURE_SIGNALS:
            action = ctypes.create_string_buffer(_SIGACTION_BYTES)
            sigaction(getattr(signal, name), None, action)
            stack.callback(sigaction, getattr(signal, name), action, None)
        yield


@contextmanager
def raise_on_termination(exception_type: type[BaseException]) -> Iterator[None]:
    """Raise `exception_type` on SIGTERM and SIGHUP, so that cleanup code runs.

    A signal that is ignored, as SIGHUP is under `nohup`, stays ignored.
    """

    def handle_signal(*_: object) -> None:
        # Shells and `timeout` send a signal twice. The second must not abort the cleanup.
        if not isinstance(sys.exception(), exception_type):
            raise exception_type

    with ExitStack() as stack:
        for signal_number in (signal.SIGTERM, signal.SIGHUP):
            if (previous_handler := signal.getsignal(signal_number)) != signal.SIG_IGN:
                signal.signal(signal_number, handle_signal)
                stack.callback(signal.signal, signal_number, previous_handler or signal.SIG_DFL)
        yield

"""Forking from a process that handles the signals to stop."""

import os
import signal
import threading
from collections.abc import Callable

STOPS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


def reset_signals_in_children(reset: Callable[[], None]) -> None:
    """Until `reset` has run, signals wait. Or a child that is ended at once would live on."""
    forking = threading.local()

    def hold() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
        os.register_at_fork(before=hold, after_in_parent=release, after_in_child=release)

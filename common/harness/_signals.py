"""The signals that ask a run to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Ctrl-C, `kill`, a dropped login and a scheduler's warning. Windows has only the first two.
STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]


class Signals:
    def __init__(self) -> None:
        self.number = 0  # of the last that came
        self._patient = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            for number in STOPPING if threading.current_thread() is threading.main_thread() else ():
                before = signal.getsignal(number)
                in_other_use = number not in (signal.SIGINT, signal.SIGTERM) and before != signal.SIG_DFL
                if before != signal.SIG_IGN and not in_other_use:  # what `nohup` ignores stays ignored
                    stack.callback(signal.signal, number, signal.signal(number, self._take))
            yield

    @contextmanager
    def patience(self) -> Iterator[None]:
        """Even a second Ctrl-C waits for this block."""
        self._patient = True
        try:
            yield
        finally:
            self._patient = False

    def _take(self, number: int, _frame: object) -> None:
        if self.number == number == signal.SIGINT and not self._patient:
            raise KeyboardInterrupt
        self.number = number

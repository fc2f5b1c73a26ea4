"""The signals that ask a run to save and stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

# Ctrl-C, `kill`, a dropped login and a scheduler's warning. Windows has only the first two.
_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]
_displaced: dict[int, Any] = {}  # the handlers that ours stand in for


@contextmanager
def handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Take the stopping signals, but for those that `nohup` ignores, and the rarer two where a program handles them."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(_give_back)
            for number in _STOPPING:
                before = signal.getsignal(number)
                in_other_use = number not in (signal.SIGINT, signal.SIGTERM) and before != signal.SIG_DFL
                if before != signal.SIG_IGN and not in_other_use:
                    _displaced.setdefault(number, signal.signal(number, handler))
        _mask("SIG_UNBLOCK", _STOPPING)  # in a worker, which was started under `held_back`
        yield


def _give_back() -> None:
    while _displaced:
        signal.signal(*_displaced.popitem())


def _mask(how: str, numbers: Iterable[int]) -> Iterable[int]:
    """Change which signals wait, and return those that did. Windows has no such thing."""
    return signal.pthread_sigmask(getattr(signal, how), numbers) if hasattr(signal, how) else ()


@contextmanager
def held_back() -> Iterator[None]:
    """Around a fork: Python ignores a KeyboardInterrupt that is raised in one of its hooks."""
    before = _mask("SIG_BLOCK", _STOPPING)
    try:
        yield
    finally:
        _mask("SIG_SETMASK", before)


def _hold() -> None:
    pending.mask = _mask("SIG_BLOCK", _STOPPING if _displaced else ())


def _release() -> None:
    _mask("SIG_SETMASK", pending.mask)


# A helper that an environment forks must end when that tells it to, even before it has shed our handlers.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_give_back)
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_release)


class Stopped(BaseException):
    """A signal has come. Its argument is the signal's number."""


class _Pending(threading.local):
    """The signal that a run has yet to obey. Only a run in the main thread gets any."""

    number = 0
    waits = False  # if so, it is obeyed only at the iteration's end
    saving = False  # if so, even a second Ctrl-C waits
    mask: Iterable[int] = ()  # from before a fork

    def take(self, number: int, _frame: object) -> None:
        if self.number == number == signal.SIGINT and not self.saving:
            raise KeyboardInterrupt
        self.number = number

    def obey(self) -> None:
        if self.number and not self.waits:
            raise Stopped(self.number)


pending = _Pending()

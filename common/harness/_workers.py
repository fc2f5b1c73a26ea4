"""Worker processes: each holds one object and answers calls of its methods."""

import atexit
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from common.harness._signals import STOPPING
from common.harness.env import PlainEnv
from common.harness.errors import TrainingError
from common.harness.flags import RunArgs

_SPIN = 0.002  # seconds for which a process stays awake for a message: waking up costs as much as a MuJoCo step
_PATIENCE = 5  # seconds that a worker has to close its environments


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def worthwhile_processes(args: RunArgs, model: PlainEnv, count: int) -> int:
    """How many processes should share `count` environments like `model`: one, unless more are safe and pay."""
    in_a_pool = multiprocessing.current_process().daemon  # whose members may have no children
    if sys.platform != "linux" or in_a_pool or not model._is_stock_simulator:
        return 1
    return args.env_workers or max(1, min(usable_cores(), count // 2))  # one environment does not repay its messages


def shares(count: int, parts: int) -> list[slice]:
    """`count` things in at most `parts` runs of nearly equal length. The first, this process's, is never longer."""
    parts = min(count, parts)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


class Crew:
    """Objects that work at the same time: the first in this process, and each other in a worker.

    Workers are forked on Linux, which takes no time and needs no `__main__` guard. `isolated` spawns them instead,
    and gives the first object a worker too.
    """

    def __init__(self, makers: Sequence[Callable[[], Any]], isolated: bool = False) -> None:
        self._own: list[Any] = []
        self._workers: list[_Worker] = []
        atexit.register(self.close)  # or multiprocessing would wait for ever for workers that nobody closed
        try:
            for make in makers if isolated else makers[1:]:
                self._workers.append(_Worker(make, fork=sys.platform == "linux" and not isolated))
            if not isolated:
                self._own.append(makers[0]())
            for worker in self._workers:
                worker.receive()
        except BaseException:
            self.close()
            raise

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        """Each object's `method`, on its own arguments; their results, in order."""
        arguments = arguments or [()] * (len(self._own) + len(self._workers))
        for worker, given in zip(self._workers, arguments[len(self._own) :], strict=True):
            worker.send((method, given))
        results = [getattr(own, method)(*arguments[0]) for own in self._own]
        return results + [worker.receive() for worker in self._workers]

    def close(self) -> None:
        atexit.unregister(self.close)
        for worker in self._workers:
            worker.dismiss()
        deadline = time.monotonic() + _PATIENCE
        while self._workers:
            self._workers.pop().bury(deadline)
        while self._own:
            self._own.pop().close()


class _Worker:
    def __init__(self, make: Callable[[], Any], fork: bool) -> None:
        context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        self._pipe, far_end = context.Pipe()
        self._spin = fork
        self._process = context.Process(target=_serve, args=(make, far_end, self._pipe, os.getpid(), fork))
        self._process.start()
        far_end.close()

    def send(self, message: object) -> None:
        with suppress(OSError):  # it has died, and `receive` says how
            self._pipe.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        try:
            while not _has_message(self._pipe, self._spin):
                if not self._process.is_alive() and not self._pipe.poll():  # a child of its own holds the pipe open
                    raise EOFError
            result, failure = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            self._process.join(1)
            status = self._process.exitcode or 0
            fate = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            cure = "go on with --resume, and if it happens again add --vector sync"
            raise TrainingError(f"a worker process {fate}: {cure}") from None
        if failure is not None:
            raise failure
        return result

    def dismiss(self) -> None:
        self.send(None)
        self._pipe.close()

    def bury(self, deadline: float) -> None:
        self._process.join(max(0, deadline - time.monotonic()))
        self._process.kill()
        self._process.join()
        self._process.close()


def _has_message(pipe: Connection, spin: bool) -> bool:
    awake_until = time.perf_counter() + _SPIN
    while spin and time.perf_counter() < awake_until:
        if pipe.poll():
            return True
        os.sched_yield()  # where other runs share the cores, they get this time
    return pipe.poll(1)


def _serve(make: Callable[[], Any], pipe: Connection, parents_end: Connection, parent: int, spin: bool) -> None:
    """The life of a worker. Every reply is (result, exception)."""
    for number in STOPPING:  # sent to the whole group, they must leave it for the last save
        signal.signal(number, signal.SIG_IGN)
    parents_end.close()
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    torch.set_num_threads(1)  # torch's thread pool does not survive a fork
    held = None

    def reply(result: object, failure: BaseException | None = None) -> None:
        with suppress(ConnectionError):  # the parent no longer listens
            pipe.send_bytes(pickle.dumps((result, failure), pickle.HIGHEST_PROTOCOL))

    def next_order() -> Any:
        with suppress(EOFError, ConnectionError):
            _has_message(pipe, spin)
            return pickle.loads(pipe.recv_bytes())

    try:
        held = make()
        reply(None)
        while order := next_order():
            method, arguments = order
            reply(getattr(held, method)(*arguments))
    except Exception as error:
        reply(None, _with_traceback(error))
    finally:
        if held is not None:
            held.close()


def _follow(parent: int) -> None:
    """End this process with its parent, even after SIGKILL and in the middle of a step."""
    while sys.platform == "win32" or os.getppid() == parent:  # on Windows only the closed pipe tells
        time.sleep(0.1)
    os._exit(1)


def _with_traceback(error: Exception) -> Exception:
    """A copy of `error` that can cross a pipe, with its traceback as a note."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:  # it has arguments that pickle cannot rebuild
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("In a worker process:\n" + "".join(traceback.format_exception(error)).rstrip())
    return copy

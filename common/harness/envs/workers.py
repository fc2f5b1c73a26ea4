"""Worker processes: each holds one object and answers calls of its methods."""

import atexit
import errno
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from common.harness.envs.plain import PlainEnv
from common.harness.errors import TrainingError, UsageError
from common.harness.flags import RunArgs
from common.harness.limits import usable_cores
from common.harness.seeds import ANY_DEVICE, derive_seed, seed_everything
from common.harness.signals import handled_by, held_back

_SPIN = 0.002  # seconds for which a process stays awake for a message: waking up costs as much as a MuJoCo step
_BELLS = sys.platform != "darwin"  # whose semaphores can wait for a time only by polling: there the pipe has it all
_PATIENCE = 5  # seconds that a worker has to close its environments


def worthwhile_processes(args: RunArgs, model: PlainEnv, count: int) -> int:
    """How many processes should share `count` environments like `model`: one, unless more are safe and pay."""
    in_a_pool = multiprocessing.current_process().daemon  # whose members may have no children
    if sys.platform != "linux" or in_a_pool or not model.is_stock_simulator:
        return 1
    return args.env_workers or max(1, min(usable_cores(), count // 2))  # one environment does not repay its messages


class Workers:
    """Objects that work at the same time: the first in this process, and each other in a worker.

    Workers are forked on Linux, which takes no time and needs no `__main__` guard. `isolated` spawns them instead,
    and gives the first object a worker too. Each one's global generators get a seed of their own, made from this one's.
    """

    def __init__(self, makers: Sequence[Callable[[], Any]], isolated: bool = False) -> None:
        self._own: list[Any] = []
        self._workers: list[_Worker] = []
        atexit.register(self.close)  # or multiprocessing would wait for ever for workers that nobody closed
        fork = sys.platform == "linux" and not isolated
        try:
            for make in makers if isolated else makers[1:]:
                seed = derive_seed(len(self._workers), *np.random.get_state()[1][:4].tolist())  # type: ignore[index]
                with held_back():
                    self._workers.append(_Worker(make, seed, fork))
            if not isolated:
                self._own.append(makers[0]())
            for worker in self._workers:
                worker.receive()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                raise UsageError("too few file handles for the workers: raise `ulimit -n`, or use fewer") from None
            raise

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        """Each object's `method` on its own arguments, in order. A `step` costs only two semaphores a worker."""
        arguments = arguments or [()] * (len(self._own) + len(self._workers))
        for worker, given in zip(self._workers, arguments[len(self._own) :], strict=True):
            worker.line.send(None if method == "step" else (method, given))
        results = [getattr(own, method)(*arguments[0]) for own in self._own]
        return results + [worker.receive() for worker in self._workers]

    def close(self) -> None:
        atexit.unregister(self.close)
        for worker in self._workers:
            worker.line.send(("close", ()))
            worker.line.pipe.close()
        deadline = time.monotonic() + _PATIENCE
        with ExitStack() as stack:  # a Ctrl-C ends the waiting, and not the burials
            while self._own:
                stack.callback(self._own.pop().close)
            workers, self._workers = self._workers, []
            for worker in workers:
                stack.callback(worker.bury)
            for worker in workers:
                worker.process.join(max(0, deadline - time.monotonic()))


class _Line(NamedTuple):
    """One end of a line between two processes. Each message rings a bell, and only one that is not None is piped."""

    pipe: Any
    own: tuple[Any, Any]  # two semaphores: this end's bell, and whether its message is in the pipe
    other: tuple[Any, Any]
    spin: bool

    def send(self, message: object) -> None:
        bell, piped = self.other
        if message is None and _BELLS:
            return bell.release()
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if _BELLS:  # first, since a long message fits the pipe only while it is being read
            piped.release()
            bell.release()
        with suppress(OSError):  # the other end has gone, which `receive` finds out
            self.pipe.send_bytes(content)

    def receive(self, other_lives: Callable[[], bool]) -> Any:
        if not _BELLS:
            return pickle.loads(self.pipe.recv_bytes())
        bell, piped = self.own
        awake_until = time.perf_counter() + _SPIN * self.spin
        while not bell.acquire(block=False):
            if time.perf_counter() < awake_until:
                os.sched_yield()  # where other runs share the cores, they get this time
            elif bell.acquire(timeout=0.2):
                break
            elif not other_lives():
                if not bell.acquire(block=False):  # for its last words
                    raise EOFError
                break
        return pickle.loads(self.pipe.recv_bytes()) if piped.acquire(block=False) else None


class _Worker:
    def __init__(self, make: Callable[[], Any], seed: int, fork: bool) -> None:
        if multiprocessing.current_process().daemon:
            raise UsageError("a member of a multiprocessing.Pool cannot start workers: use --vector sync")
        context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        near, far = context.Pipe()
        ours, theirs = ((context.Semaphore(0), context.Semaphore(0)) for _ in range(2))
        self.line, self._fork = _Line(near, ours, theirs, fork), fork
        self.process = context.Process(target=_serve, args=(make, seed, _Line(far, theirs, ours, fork), near))
        self.process.start()
        far.close()

    def receive(self) -> Any:
        try:
            result = self.line.receive(self.process.is_alive)
        except (EOFError, OSError):
            self.process.join(1)
            status = self.process.exitcode or 0
            fate = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            cure = "go on with --resume, and if it happens again add --vector sync"
            raise TrainingError(f"a worker process {fate}: {cure}") from None
        if not isinstance(result, Exception):
            return result
        if "re-initialize CUDA in forked" in str(result):
            raise UsageError("this environment uses CUDA, which a forked worker cannot: use --vector async")
        if not self._fork and str(result).startswith("cannot make"):  # though this process has made one
            cause = "a spawned worker does not know what this process has registered"
            raise UsageError(f"{str(result).partition(': ')[0]}, since {cause}: use module:Id, or --vector sync")
        raise result

    def bury(self) -> None:
        self.process.kill()
        self.process.join()
        self.process.close()


def _serve(make: Callable[[], Any], seed: int, line: _Line, parents_end: Any) -> None:
    """The life of a worker. Its answer to an order is the result, or the exception."""
    gc.freeze()  # collecting what was inherited, such as a CUDA object, could crash a forked process
    parents_end.close()
    orphaned = threading.Event()

    def on_signal(*_: Any) -> None:  # one that is sent to the whole group must leave this process for the last save
        if orphaned.is_set() and not closing:
            sys.exit(1)

    held, closing = None, False
    with handled_by(on_signal):
        threading.Thread(target=_follow, args=(orphaned,), daemon=True).start()
        torch.set_num_threads(1)  # torch's thread pool does not survive a fork
        seed_everything(seed, ANY_DEVICE)
        try:
            held = make()
            line.send(None)
            while (order := line.receive(lambda: not orphaned.is_set()) or ("step", ()))[0] != "close":
                line.send(getattr(held, order[0])(*order[1]))
        except Exception as error:
            line.send(_with_traceback(error))
        finally:
            closing = True
            if held is not None:
                held.close()


def _follow(orphaned: threading.Event) -> None:
    """End this process with its parent, even after SIGKILL and in the middle of a step; politely, if that works."""
    parent: Any = multiprocessing.parent_process()
    while parent.is_alive() and (sys.platform == "win32" or os.getppid() == parent.pid):
        time.sleep(0.1)
    orphaned.set()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_PATIENCE)
    os._exit(1)


def _with_traceback(error: Exception) -> Exception:
    """A copy of `error` that can cross a pipe, with its traceback as a note."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:  # it has arguments that pickle cannot rebuild
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("In a worker process:\n" + "".join(traceback.format_exception(error)).rstrip())
    return copy

"""Spreading whole episodes over the cores of this machine, or over Ray."""

import copy
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from common.harness.envs.making import make_env
from common.harness.envs.workers import Workers, worthwhile_processes
from common.harness.errors import TrainingError, UsageError, import_extra
from common.harness.flags import note_idle

_Call = Callable[[str, list[tuple[Any, ...]]], list[Any]]  # a method of every player, on each one's own arguments


class spread(ExitStack):
    """Several `player_class(args)`, for up to `tasks` tasks at a time. Calling it deals tasks to their `play`."""

    def __init__(self, player_class: Any, args: Any, tasks: int = 64) -> None:
        super().__init__()
        with make_env(args, images=True) as model:
            self.sizes, self._stateful = model.sizes, model.stateful and hasattr(player_class, "state_dict")
        self._states: list[Any] = []  # of the players, after their last whole hands
        if getattr(args, "ray_address", None):
            self._count, self._call = self.enter_context(_on_ray(player_class, args))
            return
        note_idle(args, "without --ray-address", "num_workers")
        on_cpu = args.device == "cpu" if args.device else not (args.cuda and torch.cuda.is_available())
        torch_can_fork = on_cpu and args.threads == 1 and not args.compile
        self._count = worthwhile_processes(args, model, tasks) if torch_can_fork else 1
        self._call = self.enter_context(closing(Workers([partial(player_class, args)] * self._count))).call

    def __call__(self, agent: torch.nn.Module, tasks: list[Any], *more: Any) -> list[Any]:
        """`play(agent, tasks, …)`. The results keep the tasks' order."""
        count = self._count
        results = self._call("play", [(agent, tasks[n::count], *more) for n in range(count)])
        if self._stateful:
            self._states = self._call("state_dict", [()] * count)
        return [results[n % count][n // count] for n in range(len(tasks))]

    def __str__(self) -> str:
        return f"{self._count} process{'es' * (self._count > 1)} for the episodes"

    def state_dict(self) -> list[Any]:
        return self._states

    def load_state_dict(self, states: list[Any]) -> None:
        self._states = copy.deepcopy(states)
        if states and self._stateful:
            self._call("load_state_dict", [(self._states[n % len(states)],) for n in range(self._count)])


@contextmanager
def _on_ray(player_class: Any, args: Any) -> Iterator[tuple[int, _Call]]:
    """A worker that dies is restarted, and plays its hand again."""
    note_idle(args, "on Ray, which has --num-workers", "env_workers")
    wanted = getattr(args, "num_workers", 0)
    with ray_session(args.ray_address, wanted or 2) as ray:
        cores = int(ray.cluster_resources().get("CPU", 0))
        count = wanted or cores
        if not 1 <= count <= cores:
            raise UsageError(f"--num-workers {count} is more than the cluster's {cores} cores: lower it or add nodes")
        script = sys.modules[player_class.__module__]
        ray.cloudpickle.register_pickle_by_value(script)  # the workers need no copy of it
        remote_player = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=3)(player_class)
        workers = [remote_player.remote(args) for _ in range(count)]

        def call(method: str, arguments: list[tuple[Any, ...]]) -> Any:
            if method == "play":
                agent = ray.put(copy.deepcopy(arguments[0][0]).cpu())  # once, whatever the number of workers
                arguments = [(agent, *rest) for _, *rest in arguments]
            try:
                return ray.get([getattr(worker, method).remote(*arguments[n]) for n, worker in enumerate(workers)])
            except ray.exceptions.RayTaskError as error:  # from the user's environment, it carries their traceback
                raise error.cause if isinstance(error.cause, TrainingError | UsageError) else error from None
            except ray.exceptions.RayError as error:
                raise TrainingError(f"Ray failed: {error}") from None

        yield count, call


@contextmanager
def ray_session(address: str, cpus: int) -> Iterator[Any]:
    """The `ray` module, connected. `local` starts an instance with `cpus` cores that lasts as long as the block."""
    settings, options = {"RAY_USAGE_STATS_ENABLED": "0"}, {}
    if address == "local":
        # A private instance: on loopback, and without Ray's probe of the cloud's metadata service, which it makes even
        # with usage reporting off. The workers get the real proxy settings back, and this copy of `common`.
        dead_end = {"http_proxy": "http://127.0.0.1:9", "no_proxy": "127.0.0.1,localhost"}
        settings |= dead_end | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        workers = {name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in dead_end}
        workers["PYTHONPATH"] = f"{Path(__file__).resolve().parents[3]}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
        options = dict(num_cpus=cpus, num_gpus=0, include_dashboard=False, runtime_env={"env_vars": workers})
    elif address != "auto":
        try:  # Ray itself would retry for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        except (OSError, ValueError, OverflowError) as error:
            raise UsageError(f"no Ray at {address} ({error}): give local, auto, or the head's HOST:PORT") from None
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray installs a handler of its own
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        with patch.dict(os.environ, settings):
            ray = import_extra("ray", "ray")
            if ray.is_initialized():
                raise UsageError("this process is already connected to Ray: call ray.shutdown() first")
            stack.callback(ray.shutdown)
            try:
                ray.init(address, logging_level="ERROR", **options)
            except ConnectionError as error:
                raise UsageError(f"no Ray at {address} ({error}): run `ray start --head`, or give local") from None
        yield ray

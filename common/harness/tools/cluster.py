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

import torch

from common.harness.envs.making import make_env
from common.harness.envs.workers import Crew, worthwhile_processes
from common.harness.errors import TrainingError, UsageError, import_extra
from common.harness.flags import note_idle


@contextmanager
def spread(player_class: Any, args: Any) -> Iterator[Callable[..., list[Any]]]:
    """`player_class(args).play(agent, tasks, …)`, with the tasks dealt to several players; the results keep order."""
    with (_on_ray if args.ray_address else _on_this_machine)(player_class, args) as (count, play_hands):

        def play(agent: torch.nn.Module, tasks: list[Any], *more: Any) -> list[Any]:
            results = play_hands(agent, [tasks[n::count] for n in range(count)], more)
            return [results[n % count][n // count] for n in range(len(tasks))]

        yield play


@contextmanager
def _on_this_machine(player_class: Any, args: Any) -> Iterator[tuple[int, Callable[..., Any]]]:
    note_idle(args, "without --ray-address", "num_workers")
    on_cpu = args.device == "cpu" if args.device else not (args.cuda and torch.cuda.is_available())
    torch_can_fork = on_cpu and args.threads == 1 and not args.compile
    with make_env(args) as model:
        count = worthwhile_processes(args, model, args.num_children) if torch_can_fork else 1
    with closing(Crew([partial(player_class, args)] * count)) as crew:
        yield count, lambda agent, hands, more: crew.call("play", [(agent, hand, *more) for hand in hands])


@contextmanager
def _on_ray(player_class: Any, args: Any) -> Iterator[tuple[int, Callable[..., Any]]]:
    """A worker that dies is restarted, and plays its hand again."""
    note_idle(args, "on Ray, which has --num-workers", "env_workers")
    with ray_session(args.ray_address, args.num_workers or 2) as ray:
        cores = int(ray.cluster_resources().get("CPU", 0))
        count = args.num_workers or cores
        if not 1 <= count <= cores:
            raise UsageError(f"--num-workers {count} is more than the cluster's {cores} cores: lower it or add nodes")
        script = sys.modules[player_class.__module__]
        ray.cloudpickle.register_pickle_by_value(script)  # the workers need no copy of it
        remote_player = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=3)(player_class)
        workers = [remote_player.remote(args) for _ in range(count)]

        def play_hands(agent: torch.nn.Module, hands: list[list[Any]], more: tuple[Any, ...]) -> Any:
            stored = ray.put(copy.deepcopy(agent).cpu())  # once, whatever the number of tasks
            calls = [worker.play.remote(stored, hand, *more) for worker, hand in zip(workers, hands, strict=True)]
            try:
                return ray.get(calls)
            except ray.exceptions.RayTaskError as error:  # from the user's environment, it carries their traceback
                raise error.cause if isinstance(error.cause, TrainingError | UsageError) else error from None
            except ray.exceptions.RayError as error:
                raise TrainingError(f"Ray failed: {error}") from None

        yield count, play_hands


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(settings)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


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
        workers["PYTHONPATH"] = os.pathsep.join(
            [str(Path(__file__).resolve().parents[3]), os.environ.get("PYTHONPATH", "")]
        )
        options = dict(num_cpus=cpus, num_gpus=0, include_dashboard=False, runtime_env={"env_vars": workers})
    elif address != "auto":
        try:  # Ray itself would retry for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        except (OSError, ValueError, OverflowError) as error:
            raise UsageError(
                f"no Ray at {address} ({error}): give local, auto, or `ray start --head`'s HOST:PORT"
            ) from None
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray installs a handler of its own
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        with _environment(settings):
            ray = import_extra("ray", "ray")
            if ray.is_initialized():
                raise UsageError("this process is already connected to Ray: call ray.shutdown() first")
            stack.callback(ray.shutdown)
            try:
                ray.init(address, logging_level="ERROR", **options)
            except ConnectionError as error:
                raise UsageError(f"no Ray at {address} ({error}): run `ray start --head`, or give local") from None
        yield ray

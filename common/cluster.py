"""Starting or joining Ray."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from common.errors import UsageError, import_extra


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
        workers["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")])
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
        with mock.patch.dict(os.environ, settings):
            ray = import_extra("ray", "ray")
            if ray.is_initialized():
                raise UsageError("this process is already connected to Ray: call ray.shutdown() first")
            stack.callback(ray.shutdown)
            try:
                ray.init(address, logging_level="ERROR", **options)
            except ConnectionError as error:
                raise UsageError(f"no Ray at {address} ({error}): run `ray start --head`, or give local") from None
        yield ray

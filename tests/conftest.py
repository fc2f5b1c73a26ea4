import gc
import signal
import sys

import pytest
import torch
import toy_envs

from common.harness.errors import say_once


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    say_once.cache_clear()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # `nohup` and `&` hand these two down as ignored
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    toy_envs.hooks.clear()


def pytest_addoption(parser):
    parser.addoption("--script", help="with tests/copies: check this copy of a script, which may lie anywhere")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")


def pytest_collection_finish():
    gc.freeze()  # torch's million objects need not be searched for garbage again and again

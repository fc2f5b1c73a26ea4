"""Every script off the plain CPU path. `meta` and `lazy` stand in for a GPU where there is none."""

import contextlib
import copy
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
import torch._lazy
import torch._lazy.ts_backend
from helpers import (
    ENVIRON,
    OFF_POLICY,
    ON_POLICY,
    SCRIPTS,
    SHIPPED,
    WITH_UNITS,
    each_script,
    has,
    load,
    play,
    resume,
    saved,
    train,
)

from common.harness import RunArgs, compiled, resolve
from common.harness.runs.journal import Progress
from common.harness.device import pick_device
from common.harness.runs.run import Run

PURE = {"ppo_kwng": "descent_direction", "ppo_kl": "ppo_loss", "trpo": "critic_loss", "ga_eps": "forward"}
PURE |= {"td3_uncertainty": "critic_loss", "ddpg_replay": "critic_loss"}


def moved(value, device):
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to(device)
    if isinstance(value, dict):
        return {key: moved(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [moved(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def last_arguments(name, function, monkeypatch, **flags):
    """What a real run passes to one of its script's functions."""
    script, calls = load(name), []
    real = getattr(script, function)
    with monkeypatch.context() as patch:
        patch.setattr(script, function, lambda *args, **kwargs: calls.append((args, kwargs)) or real(*args, **kwargs))
        train(name, function, **flags)
    return real, *calls[-1]


def leaves(result):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def test_the_gas_forward_pass_on_meta_where_a_sync_raises(monkeypatch):
    """The other scripts' functions are held to this by the check of --cuda-graphs."""
    real, args, kwargs = last_arguments("ga_eps", "forward", monkeypatch)
    assert real(*moved(args, "meta"), **moved(kwargs, "meta")).is_meta


@pytest.fixture
def lazy(monkeypatch):
    with contextlib.suppress(RuntimeError):  # it can be set up only once
        torch._lazy.ts_backend.init()

    def split(tensor, sizes, dim=0):
        ends = (
            np.cumsum(sizes).tolist()[:-1] if isinstance(sizes, list) else list(range(sizes, tensor.shape[dim], sizes))
        )
        return tensor.tensor_split(ends, dim)

    def in_float32(operation):
        def call(tensor, other):
            wrap = tensor.device.type == "lazy" and isinstance(other, float)
            return operation(tensor, torch.tensor(other).to("lazy") if wrap else other)

        return call

    # Two faults of this back end: a Python float can turn a result into float64, and splits come back on the CPU.
    for name in ("__mul__", "__rmul__", "__truediv__", "__rsub__"):
        monkeypatch.setattr(torch.Tensor, name, in_float32(getattr(torch.Tensor, name)))
    monkeypatch.setattr(torch.Tensor, "split", split)
    monkeypatch.setattr(torch.Tensor, "chunk", lambda tensor, count, dim=0: tensor.tensor_split(count, dim))
    monkeypatch.setattr(torch.Tensor, "unbind", lambda t, dim=0: [t.select(dim, i) for i in range(t.shape[dim])])


@each_script
def test_a_whole_run_on_lazy_which_refuses_cpu_tensors(name, lazy, monkeypatch):
    save_if_due = Run.save_if_due
    monkeypatch.setattr(Run, "save_if_due", lambda run: (torch._lazy.mark_step(), save_if_due(run)))
    first, second = (18, 20) if name in OFF_POLICY else (16, 32)  # every new shape of graph takes time
    flags = dict(updates_per_step=0.5) if has(name, "updates_per_step") else {}
    train(name, "run", {"length": 3}, device="lazy", total_timesteps=first, episodes=0, **flags)
    assert saved(resume(name, "run", total_timesteps=second))["step"] > first
    assert play(name, "run", episodes=1) == pytest.approx(play(name, "run", episodes=1, device="lazy"), abs=1e-3)


def compiled_and_eager_runs(name, capfd, **flags):
    """Both end alike, from one graph that is compiled once, and torch has nothing to say."""
    torch._dynamo.reset()
    with torch._dynamo.config.patch(error_on_recompile=name != "ga_eps"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, fullgraph=True))
        train(name, "compiled", compile=True, **flags)
    lines = capfd.readouterr().err.splitlines()
    assert any(line.startswith("Compiling") for line in lines)
    expected = ("Run folder", "Learning on", "Network", "Compiling", "step ", "experiences")
    assert all(line.startswith(expected) for line in lines), lines
    train(name, "eager", **flags)
    weights = [saved(folder)["state"]["agent"] for folder in ("compiled", "eager")]
    torch.testing.assert_close(*weights, atol=2e-4, rtol=1e-3)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", [SCRIPTS[0], *(pytest.param(n, marks=pytest.mark.slow) for n in SCRIPTS[1:])])
def test_a_compiled_run_is_the_eager_run(name, capfd):
    compiled_and_eager_runs(name, capfd)


@pytest.mark.slow
def test_the_authors_estimator_compiles(capfd):
    compiled_and_eager_runs("ppo_kwng", capfd, kwng_adapt_every=2, **load("ppo_kwng").Args.WHEN_UNSAVED)


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX")
def test_code_that_was_compiled_for_one_cpu_is_not_reused_on_another(tmp_path):
    program = (
        "import torch; from common.harness import compiled; compiled(lambda x: x.sin() + 1, True)(torch.ones(40)); "
        "print(torch._dynamo.utils.counters['inductor']['fxgraph_cache_hit'])"
    )

    def reused(capability):
        environ = ENVIRON | {"ATEN_CPU_CAPABILITY": capability, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
        return int(subprocess.check_output([sys.executable, "-c", program], env=environ).split()[-1])

    assert [reused("avx2"), reused("avx2"), reused("default")] == [0, 1, 0]


@pytest.mark.parametrize("name", ["ppo_kl", "trpo"])
def test_a_run_compiles_unasked_only_if_it_is_long_and_keeps_its_choice(name):
    def compiles(**flags):
        return resolve(load(name).Args(**flags), name).compile

    assert not compiles(total_timesteps=1e5) and compiles(total_timesteps=1e7)
    assert compiles(total_timesteps=1e5, compile=True) and not compiles(total_timesteps=1e7, compile=False)
    assert not compiles(resume=str(train(name, "run")), total_timesteps=1e7)


def test_the_pace_and_the_time_left_ignore_the_compile(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr("common.harness.compiling._seconds_compiling", 0.0)
    monkeypatch.setattr(torch, "compile", lambda function, **_: now.insert(0, now[0] + 100) or function)
    progress = Progress(1000, 10_000)
    compiled(int, enabled=True)()
    now[0] += 40
    progress.show(3000)
    assert "step 3,000 of 10,000, 50/s, 02:20 left" in capsys.readouterr().err


def test_a_gpu_that_is_available_but_cannot_run_a_kernel_is_left_alone(monkeypatch, capsys):
    def ones(*_, device):
        raise RuntimeError(f"CUDA error: no kernel image is available on {device}\nmore advice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    assert pick_device(RunArgs(cuda=True)) == torch.device("cpu")
    assert "no kernel image is available on cuda): running on the CPU" in capsys.readouterr().err


class Copies(torch.overrides.TorchFunctionMode):
    """Counts the calls that would cross between the host and a GPU."""

    INWARD = {"as_tensor", "tensor", "from_numpy", "to"}
    OUTWARD = {"cpu", "item", "tolist", "__bool__", "__float__", "__int__", "__array__"}

    def __init__(self):
        self.inward = self.outward = 0

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        self.inward += function.__name__ in self.INWARD
        self.outward += function.__name__ in self.OUTWARD
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ON_POLICY)
def test_a_step_costs_one_copy_in_and_one_out(name, monkeypatch):
    collect, counts = load(name).collect, []

    def counted(*args):
        with Copies() as copies:
            counts.append(copies)
            return collect(*args)

    monkeypatch.setattr(load(name), "collect", counted)
    for steps in (8, 18):
        train(name, f"run{steps}", num_steps=steps, total_timesteps=2 * steps)
    assert (counts[1].inward - counts[0].inward, counts[1].outward - counts[0].outward) == (10, 10)


@pytest.mark.parametrize("name", WITH_UNITS)
def test_an_off_policy_step_costs_one_copy_to_the_host(name):
    quiet = dict(eval_every=0, checkpoint_every=0, log_every=999, track_every=0, progress_every=0, snapshot_every=999)
    quiet |= dict(updates_per_step=1e-3)
    counts = []
    for steps in (20, 40):
        with Copies() as copies:
            train(name, f"run{steps}", total_timesteps=steps, **{k: v for k, v in quiet.items() if has(name, k)})
        counts.append(copies)
    assert counts[1].outward - counts[0].outward == 10


def test_without_a_compiler_it_says_so_and_runs_eagerly(capsys):
    torch._dynamo.reset()
    with torch._inductor.config.patch({"cpp.cxx": (None, "/no/such/compiler"), "fx_graph_cache": False}):
        function = compiled(lambda x: x.cos() * 1234.5, enabled=True)
        assert function(torch.zeros(2)).tolist() == function(torch.zeros(2)).tolist() == [1234.5, 1234.5]
    assert capsys.readouterr().err.count("running eagerly") == 1


@pytest.mark.gpu
@each_script
def test_cuda_trains_resumes_and_plays_anywhere(name):
    assert "cuda" in saved(train(name, "run", cuda=True))["random"]  # it did not fall back to the CPU
    assert saved(resume(name, "run", total_timesteps=160))["step"] > 140
    assert play(name, "run", cuda=True) == pytest.approx(play(name, "run", cuda=False), abs=1e-2)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SHIPPED)
def test_a_compiled_run_is_the_eager_run_on_cuda(name, capfd):
    compiled_and_eager_runs(name, capfd, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHIPPED)
def test_cuda_agrees_with_the_cpu(name, monkeypatch):
    real, args, _ = last_arguments(name, PURE[name], monkeypatch)
    on_gpu = [leaf.cpu() for leaf in leaves(real(*moved(args, "cuda")))]
    torch.testing.assert_close(on_gpu, leaves(real(*args)), atol=1e-3, rtol=1e-3)

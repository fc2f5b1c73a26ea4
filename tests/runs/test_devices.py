"""Every script off the plain CPU path. `meta` and `lazy` stand in for a GPU where there is none."""

import contextlib
import copy
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch._lazy
import torch._lazy.ts_backend
from helpers import (
    OFF_POLICY,
    ON_POLICY,
    SHIPPED,
    WITH_UNITS,
    at_step,
    each_script,
    has,
    load,
    play,
    resume,
    saved,
    spy,
    train,
)

from common import harness
from common.harness import RunArgs
from common.harness.device import pick_device
from common.harness.runs.run import Run

PURE = {"ppo_kwng": "descent_directions", "ppo_kl": "ppo_loss", "trpo": "critic_loss", "ga_eps": "forward"}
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
    """The other scripts' functions are held to this by compiling without a graph break."""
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
        self.inward += function.__name__ in self.INWARD and getattr(args[0], "size", 1) != 0  # no masks, no copy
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
def test_an_off_policy_step_costs_one_copy_to_the_host(name, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    quiet = dict(eval_every=0, checkpoint_every=0, log_every=999, track_every=0, progress_every=0, snapshot_every=999)
    counts = []
    for steps in (20, 40):
        with Copies() as copies:
            train(name, f"run{steps}", total_timesteps=steps, **{k: v for k, v in quiet.items() if has(name, k)})
        counts.append(copies)
    assert counts[1].outward - counts[0].outward == 10


@pytest.mark.gpu
@each_script
def test_cuda_trains_resumes_and_plays_anywhere(name):
    assert "cuda" in saved(train(name, "run", cuda=True))["random"]  # it did not fall back to the CPU
    assert saved(resume(name, "run", total_timesteps=160))["step"] > 140
    assert play(name, "run", cuda=True) == pytest.approx(play(name, "run", cuda=False), abs=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHIPPED)
def test_cuda_agrees_with_the_cpu(name, monkeypatch):
    real, args, _ = last_arguments(name, PURE[name], monkeypatch)
    on_gpu = [leaf.cpu() for leaf in leaves(real(*moved(args, "cuda")))]
    torch.testing.assert_close(on_gpu, leaves(real(*args)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("version", "words"), [("13.0", "is for CUDA 13.0, which needs driver 580"), (None, "has no CUDA")]
)
def test_a_torch_that_sees_no_card_gives_its_cuda_version_and_the_cure(version, words, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", version)
    pick_device(RunArgs())
    assert words in (line := capsys.readouterr().err) and "pytorch.org/get-started" in line


@pytest.mark.parametrize("cause", ["CUDA error: out of memory", "CUDA-capable device(s) is/are busy or unavailable"])
def test_a_full_or_busy_card_is_not_blamed_on_torchs_build(cause, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError(cause)))
    assert pick_device(harness.RunArgs()).type == "cpu"
    assert "full or busy" in (said := capsys.readouterr().err) and "pytorch.org" not in said


def test_a_card_that_fills_up_in_a_run_is_named():
    at_step(20, Mock(side_effect=RuntimeError("CUDA error: out of memory")))
    with pytest.raises(harness.TrainingError, match="out of memory at step"):
        train("trpo", "run")


def test_float64_is_refused_on_a_device_that_has_none():
    with pytest.raises(harness.UsageError, match="mps has no float64"):
        train("ppo_kwng", "run", device="mps", kwng_float64=True)


def test_a_devices_generator_is_seeded_with_the_cpus(monkeypatch):
    seeds = spy(monkeypatch, torch.cuda, "manual_seed_all")
    load("common.harness.seeds").seed_everything(5, torch.device("cuda"))
    assert [arguments for arguments, _ in seeds] == [(5,)]

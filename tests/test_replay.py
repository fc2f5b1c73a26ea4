"""--cuda-graphs. Without a GPU: the check, and a tape that stands in for a graph. With one: the graphs themselves."""

import re
import types

import numpy as np
import pytest
import torch
from helpers import (
    ON_POLICY,
    SHIPPED,
    VECTORISED,
    Crash,
    assert_same_run,
    at_step,
    crash,
    load,
    released,
    resume,
    saved,
    spy,
    tiny,
    train,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from common import harness
from common.harness import _replay

each_script = pytest.mark.parametrize("name", VECTORISED)
CPU = torch.device("cpu")
AUTHORS = dict(kwng_state=False, kwng_every="minibatch", separate_critic=False, kwng_adapt_every=2)
MODES = [
    ("ppo_kwng", AUTHORS | dict(kwng_damping_shape="columns", kwng_float64=True, shared_noise=False)),
    ("ppo_kwng", dict(kwng=False, wasserstein="off", optimizer="momentum", anneal_clip=True, clip_vloss=True)),
    ("ppo_kwng", dict(wasserstein="exact", optimizer="sgd", kwng_bandwidth="sqrt", lr_decay_every=2, norm_adv=False)),
    ("ppo_kl", dict(env={"obs": "image", "act": "discrete"}, clip=False, clip_vloss=True)),
    ("ppo_kl", dict(critic=False, state_dependent_std=True, kl_penalty=False, norm_adv=False)),
    ("ppo_kl", dict(critic_learning_rate=0.01, activation="relu")),
    ("trpo", dict(env={"act": "discrete"}, critic_l2=0.01, norm_adv=False)),
    ("td3_uncertainty", dict(exploration="sample", rnd_bonus=0.1, train_dropout=False, snapshot_source="target")),
    ("td3_uncertainty", dict(exploration="gaussian", rnd_bonus=0.1, rnd_units="batch")),
    ("td3_uncertainty", dict(anneal_after=30)),
    ("td3_uncertainty", dict(uncertainty=False, norm_obs=False, norm_reward=False)),
    ("ddpg_replay", dict(critic_input="distribution", env={"act": 3})),
    ("ddpg_replay", dict(exploration="gaussian", spare_heads=True)),
]
MARKED = {"trpo": {"sample", "gae", "natural_step", "fit_critic"}, "plain_td3": {"sample", "learn"}}


class Tape(TorchDispatchMode):
    """Like a graph, it repeats the operations of one call, on the same lasting tensors, and runs none of its Python."""

    repeats = 0

    def __init__(self, function, _device):
        super().__init__()
        self.function, self.operations = function, []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        made = op(*args, **kwargs or {})
        if op.namespace != "profiler":
            self.operations.append((op, args, kwargs or {}, made))
        return made

    def __call__(self):
        if not self.operations:
            with self:
                self.results = self.function()
            return self.results
        Tape.repeats += 1
        successors = {}

        def today(value):
            return successors.get(id(value), value) if isinstance(value, torch.Tensor) else value

        with torch.no_grad():
            for op, args, kwargs, made in self.operations:
                remade = op(*tree_map(today, args), **tree_map(today, kwargs))
                successors |= dict(zip(map(id, tree_leaves(made)), tree_leaves(remade), strict=True))
        return tree_map(today, self.results)


@pytest.fixture
def taped(monkeypatch):
    monkeypatch.setattr(_replay, "record", Tape)
    monkeypatch.setattr(Tape, "repeats", 0)


def assert_same_weights(first, second, atol):
    torch.testing.assert_close(saved(first)["state"]["agent"], saved(second)["state"]["agent"], atol=atol, rtol=0)


@pytest.mark.parametrize(("name", "flags"), [(name, {}) for name in VECTORISED] + MODES, ids=str)
def test_every_mode_passes_the_check_and_its_tape_trains_to_the_eager_weights(name, flags, taped, monkeypatch, capsys):
    """Where a script lowers its learning rate, as all PPOs do, the tape must follow."""
    recordings = spy(monkeypatch, _replay, "record")
    train(name, "taped", cuda_graphs=True, **flags)
    assert "Cannot replay" not in capsys.readouterr().err
    usual = {"sample", "gae", "learn"} if name in ON_POLICY else {"choose", "learn"}
    assert {run.__self__._function.__name__ for (run, _), _ in recordings} == MARKED.get(name, usual)
    assert Tape.repeats > 30
    assert_same_weights("taped", train(name, "eager", **flags), atol=1e-5)


class Census(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.place, self.counts = "outside", {"inside": 0, "outside": 0}

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        self.counts[self.place] += op.namespace != "profiler"
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", [name for name in VECTORISED if name in SHIPPED])
def test_nine_tenths_of_a_steps_operations_are_replayed(name, monkeypatch):
    """With the defaults' schedules and logs. Sizes change no count."""
    census, counts = Census(), []

    def call(_replays, function, args, kwargs):
        census.place = "inside"
        results = function(*args, **kwargs)
        census.place = "outside"
        return results

    monkeypatch.setattr(_replay.Replays, "call", call)
    monkeypatch.setattr(harness.Run, "end_iteration", lambda *_: counts.append(dict(census.counts)))
    on_policy = name in ON_POLICY
    flags = dict(num_envs=1, total_timesteps=256) if on_policy else dict(learning_starts=1000, total_timesteps=1100)
    args = load(name).Args("toy_envs:Toy-v0", '{"length": 200}', hidden_size=8, cuda=False, compile=False, **flags)
    args.cuda_graphs = True
    with census:
        load(name).train(args)
    inside, outside = (counts[-1][place] - counts[0 if on_policy else 999][place] for place in ("inside", "outside"))
    assert inside / (inside + outside) >= 0.9


def a_changing_number(state, x):
    state.weights.add_(state.rate * x)


def a_replaced_tensor(state, x):
    state.weights = state.weights + x


def a_value_read(state, x):
    state.weights.add_(x.sum().item())


def a_branch_on_a_tensor(state, x):
    if x.sum() > 5:
        state.weights.add_(x)


def numpys_noise(state, x):
    state.weights.add_(x + np.random.normal())


def a_generator_of_its_own(state, x):
    state.weights.add_(x * (state.generator.random() < 0.9))


def a_counter(state, x):
    state.calls += 1
    if state.calls % 10 == 0:
        state.weights.add_(x)


def a_growing_list(state, x):
    state.history.append(x.sum())


def a_late_switch(state, x):
    state.weights.add_(2 * x if state.late else x)


def nothing_wrong(state, x):
    state.weights.add_(x * torch.randn_like(x))


PLANTED = {
    a_changing_number: "`rate` changes between calls",
    a_replaced_tensor: "changes or replaces `weights`",
    a_value_read: r"test_replay.py:\d+ moves a value between Python and a tensor",
    a_branch_on_a_tensor: r"test_replay.py:\d+ moves a value",
    numpys_noise: "draws on numpy's",
    a_generator_of_its_own: "changes or replaces `generator`",
    a_counter: "changes or replaces `calls`",
    a_growing_list: "changes or replaces `history`",
    a_late_switch: "`late` changes between calls",
    nothing_wrong: None,
}


def call_often(function, device=CPU):
    np.random.seed(0), torch.manual_seed(0)
    state = types.SimpleNamespace(weights=torch.zeros(2, device=device), calls=0, history=[])
    state.generator = np.random.default_rng(0)
    for number in range(40):
        state.rate, state.late = 1 / (1 + number), number > 17
        function(state, torch.full((2,), float(number), device=device))
    return state.weights.tolist(), state.calls, len(state.history)


@pytest.mark.parametrize("function", PLANTED, ids=lambda function: function.__name__)
def test_a_planted_fault_is_refused_with_its_cause_and_changes_no_result(function, taped, capsys):
    with _replay.replaying(CPU):
        assert call_often(harness.replayed(function)) == call_often(function)
    refusals = re.findall(rf"Cannot replay {function.__name__}, because (.*): running", capsys.readouterr().err)
    if PLANTED[function]:
        assert len(refusals) == 1 and re.search(PLANTED[function], refusals[0])
    else:
        assert not refusals and Tape.repeats == 37


def test_an_argument_that_keeps_changing_is_refused(taped, capsys):
    scale = harness.replayed(lambda x, factor: x * factor)
    with _replay.replaying(CPU):
        assert [scale(torch.ones(()), factor).item() for factor in range(12)] == list(range(12))
    assert capsys.readouterr().err.count("an argument keeps changing") == 1


def test_a_failed_recording_falls_back_with_a_line(monkeypatch, capsys):
    monkeypatch.setattr(_replay, "record", lambda *_: 1 / 0)
    train("ppo_kl", "run", cuda_graphs=True)
    assert "the recording failed (division by zero): running it eagerly" in capsys.readouterr().err
    assert_same_weights("run", train("ppo_kl", "eager"), atol=1e-6)


def test_a_resume_may_turn_it_on_and_off_and_the_checkpoint_has_plain_rates(taped):
    flags = dict(anneal_lr=False, total_timesteps=64)
    train("ppo_kl", "run", **flags)
    (group,) = saved(resume("ppo_kl", "run", total_timesteps=160, cuda_graphs=True))["state"]["optimizer"][
        "param_groups"
    ]
    assert Tape.repeats and type(group["lr"]) is float and not group["capturable"]
    resume("ppo_kl", "run", total_timesteps=192, cuda_graphs=False)
    assert_same_weights("run", train("ppo_kl", "whole", **flags | dict(total_timesteps=192)), atol=1e-6)


def test_a_script_that_marks_nothing_is_told(capsys):
    script = released("ddpg_replay", "43bd143")
    script.train(script.Args(**tiny("ddpg_replay", cuda_graphs=True, total_timesteps=20)))
    assert capsys.readouterr().err.count("--cuda-graphs has no effect") == 1


ON_CUDA = dict(device="cuda", cuda_graphs=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "flags"), [(name, {}) for name in VECTORISED] + MODES, ids=str)
def test_on_cuda_a_replayed_run_is_the_eager_one(name, flags, monkeypatch, capsys):
    replays = spy(monkeypatch, torch.cuda.CUDAGraph, "replay")
    train(name, "replayed", **ON_CUDA | flags)
    assert len(replays) > 30 and "Cannot replay" not in capsys.readouterr().err
    assert_same_weights("replayed", train(name, "eager", device="cuda", **flags), atol=2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ppo_kwng", "td3_uncertainty"])
def test_on_cuda_compiled_functions_are_replayed(name, capsys):
    train(name, "replayed", compile=True, **ON_CUDA)
    assert "Cannot" not in capsys.readouterr().err
    assert_same_weights("replayed", train(name, "eager", device="cuda"), atol=1e-3)


@pytest.mark.gpu
@each_script
def test_on_cuda_a_replayed_run_resumes_exactly(name):
    with pytest.raises(Crash):
        at_step(110, crash)
        train(name, "run", total_timesteps=192, **ON_CUDA)
    assert_same_run(resume(name, "run"), train(name, "whole", total_timesteps=192, **ON_CUDA))


@pytest.mark.gpu
@each_script
def test_a_run_moves_from_graphs_to_the_cpu_and_back(name, capsys):
    train(name, "run", **ON_CUDA)
    assert "cuda" not in saved(resume(name, "run", total_timesteps=128, device="cpu", cuda_graphs=False))["random"]
    assert saved(resume(name, "run", total_timesteps=224, **ON_CUDA))["step"] == 224
    assert "Cannot replay" not in capsys.readouterr().err


@pytest.mark.gpu
def test_on_cuda_a_failed_recording_falls_back_with_a_line(capsys):
    def waits_while_recorded(state, x):
        nothing_wrong(state, x)
        if torch.cuda.is_current_stream_capturing():
            x.sum().item()

    cuda = torch.device("cuda")
    with _replay.replaying(cuda):
        assert call_often(harness.replayed(waits_while_recorded), cuda) == call_often(nothing_wrong, cuda)
    assert "the recording failed" in capsys.readouterr().err

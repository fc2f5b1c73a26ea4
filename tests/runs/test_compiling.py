"""--compile and --cuda-graphs. Most tests here trace as a real run does, but run the graphs eagerly."""

import ast
import dataclasses
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from helpers import (
    ENVIRON,
    OFF_POLICY,
    ON_POLICY,
    ROOT,
    SCRIPTS,
    SHIPPED,
    VECTORISED,
    Crash,
    assert_same_run,
    at_step,
    crash,
    load,
    module_of,
    path_of,
    resume,
    saved,
    spy,
    tiny,
    train,
)
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from common import harness
from common.harness import UsageError, compiled, compiling, resolve
from common.harness.runs.journal import Progress

slow = pytest.mark.slow
AUTHORS = dict(kwng_state=False, kwng_every="minibatch", separate_critic=False, kwng_adapt_every=2)
MODES = [
    ("ppo_kwng", AUTHORS | dict(kwng_damping_shape="columns", kwng_float64=True, shared_noise=False)),
    ("ppo_kwng", dict(kwng=False, wasserstein="off", optimizer="momentum", anneal_clip=True, clip_vloss=True)),
    ("ppo_kwng", dict(wasserstein="exact", optimizer="sgd", kwng_bandwidth="sqrt", lr_decay_every=2, norm_adv=False)),
    ("ppo_kl", dict(env={"obs": "image", "act": "discrete"}, clip=False, clip_vloss=True)),
    ("ppo_kl", dict(critic=False, state_dependent_std=True, kl_penalty=False, norm_adv=False)),
    ("ppo_kl", dict(critic_learning_rate=0.01, activation="relu")),
    ("trpo", dict(env_id="case_envs:Strict-v0", env={"by": "info"})),
    ("trpo", dict(env={"act": "discrete"}, critic_l2=0.01, norm_adv=False)),
    ("td3_uncertainty", dict(exploration="sample", rnd_bonus=0.1, train_dropout=False, snapshot_source="target")),
    ("td3_uncertainty", dict(exploration="gaussian", rnd_bonus=0.1)),
    ("td3_uncertainty", dict(uncertainty=False, norm_obs=False, norm_reward=False)),
    ("ddpg_replay", dict(critic_input="distribution", env={"act": 3})),
    ("ddpg_replay", dict(exploration="gaussian")),
]


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that is traced, with its inputs."""
    found = []
    monkeypatch.setattr(
        compiling._Compiler, "__call__", lambda _, graph, inputs: found.append((graph, inputs)) or graph
    )
    counters.clear()
    return found


def assert_same_weights(first, second, atol):
    torch.testing.assert_close(saved(first)["state"]["agent"], saved(second)["state"]["agent"], atol=atol, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "flags"),
    [(name, {}) for name in VECTORISED] + [pytest.param(*mode, marks=slow) for mode in MODES],
    ids=str,
)
def test_no_graph_breaks_and_falling_rates_compile_nothing_anew(name, flags, graphs, monkeypatch):
    counts, save_if_due = {}, harness.Run.save_if_due
    monkeypatch.setattr(
        harness.Run, "save_if_due", lambda run: (counts.update({run.step: len(graphs)}), save_if_due(run))
    )
    in_parts = spy(monkeypatch, compiling._Compiler, "_make_traceable")
    train(name, "compiled", compile=True, episodes=0, **flags)
    assert counts[48] == counts[96] >= 2
    assert (in_parts and name == "ppo_kwng") or not counters["graph_break"]  # whose `descend` only steps
    outputs = [node for graph, _ in graphs for node in graph.graph.output_node().all_input_nodes]
    assert not any(getattr(node.meta["example_value"], "requires_grad", 0) for node in outputs)
    assert_same_weights("compiled", train(name, "eager", episodes=0, **flags), atol=2e-4)


BREAKS = {
    "print": "print(end='')",
    "if": "SEEN.append(1) if {0}.sum() > 1e9 else None",
    "item": "SEEN.append({0}.sum().item())",
}
LOSSES = [("ppo_kwng", "ppo_loss"), ("ppo_kl", "ppo_loss"), ("trpo", "critic_loss"), ("plain_ppo", "ppo_loss")]
LOSSES += [(name, loss) for name in OFF_POLICY for loss in ("critic_loss", "actor_loss")] + [("ga_eps", "forward")]
QUICK = [("today", "plain_ppo", "ppo_loss", "if"), ("0.3.0", "plain_td3", "actor_loss", "print")]


def edited(release, name, function, statement):
    """A copy in which `function` has one more statement just before its last. {0} stands for what it returns."""
    path = path_of(name) if release == "today" else ROOT / f"tests/fixtures/b19a16a/{name}/{name}.py"
    tree = ast.parse(path.read_text(encoding="utf-8"))
    (body,) = [node.body for node in tree.body if getattr(node, "name", "") == function]
    result = "(result[0] if isinstance(result, tuple) else result)"
    body[-1:] = ast.parse(f"result = {ast.unparse(body[-1].value)}\n{statement.format(result)}\nreturn result").body
    return module_of("SEEN = []\n" + ast.unparse(tree))


@pytest.mark.parametrize(
    ("release", "name", "loss", "kind"),
    [
        pytest.param(*case, marks=() if case in QUICK else slow)
        for case in [(release, *loss, kind) for release in ("today", "0.3.0") for loss in LOSSES for kind in BREAKS]
    ],
)
def test_with_a_graph_break_in_a_loss_a_compiled_run_ends_on_the_eager_weights(release, name, loss, kind, graphs):
    mine = edited(release, name, loss, BREAKS[kind])
    mine.train(mine.Args(**tiny(name, run_dir="compiled", compile=True, episodes=0)))
    mine.train(mine.Args(**tiny(name, run_dir="eager", episodes=0)))
    assert graphs
    assert_same_weights("compiled", "eager", atol=2e-5)


def test_a_breakpoint_in_a_compiled_function_says_what_to_do(graphs):
    mine, hook = edited("today", "trpo", "critic_loss", "breakpoint()"), sys.breakpointhook
    with pytest.raises(UsageError, match="give --no-compile"):
        mine.train(mine.Args(**tiny("trpo", compile=True)))
    assert sys.breakpointhook is hook


def test_a_run_leaves_its_callers_compiled_functions_and_settings_alone(graphs):
    theirs, settings = [], []
    function = torch.compile(
        torch.nn.Sequential(torch.nn.Linear(2, 2)), backend=lambda graph, _: theirs.append(graph) or graph
    )
    function(torch.ones(2))
    at_step(20, lambda: settings.append(torch._dynamo.config.trace_autograd_ops))
    train("plain_td3", "run", compile=True, total_timesteps=24, episodes=0)
    function(torch.ones(2))
    assert len(theirs) == 1 and settings == [torch._dynamo.config.trace_autograd_ops]


def test_a_programs_later_runs_compile_as_its_first_did(graphs):
    for _ in range(torch._dynamo.config.recompile_limit + 2):
        with compiling.compiling(torch.device("cpu"), cuda_graphs=False):
            harness.compilable(lambda x: x.cos())(torch.ones(2))
    assert len(graphs) == torch._dynamo.config.recompile_limit + 2


def test_a_cuda_graph_would_not_copy_the_buffer(graphs):
    train("td3_uncertainty", "run", compile=True, episodes=0, total_timesteps=20)
    (rows,) = [tensor for _, inputs in graphs for tensor in inputs if tensor.shape == (51, 10)]
    assert rows._dynamo_static_input_type


class Census(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.place, self.counts = "outside", {"inside": 0, "outside": 0}

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        self.counts[self.place] += op.namespace != "profiler"
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "share"), [("ppo_kwng", 0.75), ("ppo_kl", 0.9), ("td3_uncertainty", 0.9), ("ddpg_replay", 0.9)]
)
def test_most_of_a_steps_operations_are_compiled(name, share, monkeypatch):
    """With the defaults' schedules and logs. Sizes change no count."""
    census, counts = Census(), []

    def call(_compiler, function, args, kwargs):
        census.place = "inside"
        results = function(*args, **kwargs)
        census.place = "outside"
        return results

    monkeypatch.setattr(compiling._Compiler, "call", call)
    monkeypatch.setattr(harness.Run, "end_iteration", lambda *_: counts.append(dict(census.counts)))
    on_policy = name in ON_POLICY
    flags = (
        dict(num_envs=1, num_steps=128, total_timesteps=256)
        if on_policy
        else dict(learning_starts=1000, total_timesteps=1100)
    )
    with census:
        load(name).train(
            load(name).Args("toy_envs:Toy-v0", '{"length": 200}', hidden_size=8, cuda=False, compile=True, **flags)
        )
    inside, outside = (counts[-1][place] - counts[0 if on_policy else 999][place] for place in ("inside", "outside"))
    assert inside / (inside + outside) >= share


def test_a_scheduler_and_eval_take_effect_in_a_compiled_function(graphs):
    def step(network, optimizer, scheduler):
        optimizer.zero_grad()
        network(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()

    def weights_after(step):
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(2, 50), torch.nn.Dropout(0.5))
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for number in range(4):
            step(network.train(number < 2), optimizer, scheduler)
        return network[0].weight

    with compiling.compiling(torch.device("cpu"), cuda_graphs=False):
        torch.testing.assert_close(weights_after(harness.compilable(step)), weights_after(step))
    assert graphs


def test_a_resume_may_turn_compiling_on_and_off(graphs):
    train("trpo", "run", total_timesteps=32)
    resume("trpo", "run", total_timesteps=64, cuda_graphs=True)
    (group,) = saved(resume("trpo", "run", total_timesteps=96, compile=False))["state"]["optimizer"]["param_groups"]
    assert graphs and type(group["lr"]) is float and group["fused"]
    assert_same_weights("run", train("trpo", "whole"), atol=1e-4)
    with pytest.raises(UsageError, match="drop --no-compile"):
        train("trpo", "other", cuda_graphs=True)


def test_with_cuda_graphs_each_call_begins_a_step_and_what_it_returns_is_a_copy(graphs, monkeypatch):
    marks, memory = spy(monkeypatch, torch.compiler, "cudagraph_mark_step_begin"), torch.zeros(1)
    compiler, count = compiling._Compiler(cuda_graphs=True), lambda: memory.add_(1)
    assert torch.cat([compiler.call(count, (), {}) for _ in range(3)]).tolist() == [1, 2, 3] and len(marks) == 3


@slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_compiled_run_is_the_eager_run_and_resumes_exactly(name, capfd):
    train(name, "compiled", compile=True)
    lines = [line for line in capfd.readouterr().err.splitlines() if "If copies are independent" not in line]
    expected = ("Run folder", "Learning on", "Network", "Compiling", "step ", "experiences", "Final")
    assert any(line.startswith("Compiling") for line in lines) and all(line.startswith(expected) for line in lines), (
        lines
    )
    assert_same_weights("compiled", train(name, "eager"), atol=2e-4)
    with pytest.raises(Crash):
        at_step(70, crash)
        train(name, "run", compile=True)
    assert_same_run(resume(name, "run"), "compiled")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_takes_the_large_products_and_gives_the_same():
    from torch.fx.experimental.proxy_tensor import make_fx

    from common.harness.cpu_compiler import ProductsByOneDNN

    def products(a, b, row):
        return a.T @ b, torch.addmm(row, a, b.T), torch.addmm(a, a, b), a[:2] @ b, torch.addmm(row, a, b, beta=2)

    inputs = torch.randn(200, 200), torch.randn(200, 200), torch.randn(200)
    graph = make_fx(products)(*inputs)
    ProductsByOneDNN()(graph.graph)
    graph.recompile()
    assert graph.code.count("readable_rl.product") == 2
    torch.testing.assert_close(graph(*inputs), products(*inputs), atol=1e-3, rtol=1e-4)


def laid_out(generator, rows, columns):
    """A matrix that is dense by rows or by columns, a slice of a larger one, or one row repeated."""
    large = torch.tensor(generator.normal(size=(2 * rows + 1, 2 * columns + 1)), dtype=torch.float32)
    dense = large[:rows, :columns].contiguous()
    views = [dense, dense.T.contiguous().T, large[1::2, 1::2], large[1 : rows + 1, 1 : columns + 1]]
    return [*views, dense[:1].expand(rows, -1)][generator.integers(5)]


def random_products(count):
    generator = np.random.default_rng(0)
    for _ in range(count):
        rows, inner, columns = generator.integers(165, 220, 3).tolist()  # large enough for oneDNN
        bias = laid_out(generator, columns, 3)[:, 1]
        yield laid_out(generator, rows, inner), laid_out(generator, columns, inner), bias


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednns_product_is_the_eager_one_for_any_shapes_and_strides():
    load("common.harness.cpu_compiler")
    for x, weight, bias in random_products(100):
        for row in (bias, None):
            expected = torch.nn.functional.linear(x, weight, row)
            torch.testing.assert_close(torch.ops.readable_rl.product(x, weight.T, row), expected, atol=1e-3, rtol=1e-4)


@slow
def test_a_compiled_product_is_the_eager_one_for_any_shapes_and_strides():
    for inputs in random_products(6):
        torch.compiler.reset()
        found = compiled(lambda *inputs: torch.nn.functional.linear(*inputs), enabled=True)(*inputs)
        torch.testing.assert_close(found, torch.nn.functional.linear(*inputs), atol=1e-3, rtol=1e-4)


def test_a_compiler_that_fails_without_a_message_falls_back_too(monkeypatch, capsys):
    def fail(*_, **__):
        raise AssertionError

    monkeypatch.setattr(load("torch._inductor.compile_fx"), "compile_fx", fail)
    assert compiled(lambda x: x + 4321, enabled=True)(torch.zeros(1)) == 4321
    assert "Cannot compile (AssertionError()): running eagerly" in capsys.readouterr().err


def test_with_cuda_graphs_an_optimizer_holds_no_output_of_a_graph(graphs):
    def step(optimizer, gradient):
        weights.grad = 2 * gradient
        optimizer.step()

    weights = torch.zeros(2)
    optimizer = torch.optim.SGD([weights], 1.0, momentum=0.5)
    compiling._Compiler(cuda_graphs=True).call(step, (optimizer, torch.ones(2)), {})
    assert weights.grad is None and weights.tolist() == [-2, -2]


def test_the_pace_and_the_time_left_ignore_the_compile(monkeypatch, capsys):
    now = [0.0]

    def slowly(function, backend, **_):
        now[0] += 100
        backend.graphs += 1
        return function

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(compiling, "_seconds_compiling", 0.0)
    monkeypatch.setattr(torch, "compile", slowly)
    progress = Progress(1000, 10_000)
    compiled(int, enabled=True)()
    now[0] += 40
    progress.show(3000)
    assert "step 3,000 of 10,000, 50/s, 02:20 left" in capsys.readouterr().err


def test_dataclasses_replace_gives_no_flag_that_it_was_not_asked_for():
    args_class, name = load("td3_uncertainty").Args, "td3_uncertainty"
    assert resolve(dataclasses.replace(args_class(), seed=2), name) == resolve(args_class(seed=2), name)
    assert resolve(dataclasses.replace(args_class(), seed=2), name).compile
    assert not resolve(dataclasses.replace(args_class(), compile=False), name).compile
    assert not resolve(dataclasses.replace(args_class(compile=False), seed=2), name).compile
    assert resolve(dataclasses.replace(args_class(), resume=str(train(name, "run"))), name).hidden_size == 8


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


@pytest.mark.parametrize("name", ["td3_uncertainty", "ddpg_replay"])
def test_an_off_policy_run_compiles_unasked_by_its_number_of_updates(name):
    def compiles(**flags):
        return resolve(load(name).Args(**flags), name).compile

    assert compiles(total_timesteps=2e4) and not compiles(total_timesteps=15_000)
    assert not compiles(total_timesteps=2e4, updates_per_step=0.25)


def test_without_a_compiler_it_says_so_and_runs_eagerly(capsys):
    torch._dynamo.reset()
    with torch._inductor.config.patch({"cpp.cxx": (None, "/no/such/compiler"), "fx_graph_cache": False}):
        function = compiled(lambda x: x.cos() * 1234.5, enabled=True)
        assert function(torch.zeros(2)).tolist() == function(torch.zeros(2)).tolist() == [1234.5, 1234.5]
    assert capsys.readouterr().err.count("running eagerly") == 1


# With an even number of actions, the critic's part of θ is aligned, and its optimizer's step becomes a graph too.
FOR_GRAPHS = [(name, {"env": {"act": count}}) for name in VECTORISED for count in (2, 3, 6)]
ON_CUDA = dict(device="cuda", compile=True, cuda_graphs=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "flags"), FOR_GRAPHS + MODES, ids=str)
def test_on_cuda_the_graphs_are_launched_and_train_to_the_eager_weights(name, flags, monkeypatch, capsys):
    counters.clear()
    launches = spy(monkeypatch, torch.cuda.CUDAGraph, "replay")
    train(name, "graphs", **ON_CUDA | flags)
    assert len(launches) > 30 and "Cannot compile" not in capsys.readouterr().err
    assert (name, flags) in MODES or not counters["inductor"]["cudagraph_skips"]
    assert_same_weights("graphs", train(name, "eager", device="cuda", **flags), atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHIPPED)
def test_on_cuda_a_run_compiled_without_graphs_is_the_eager_one(name, capsys):
    train(name, "compiled", device="cuda", compile=True)
    assert "Cannot compile" not in capsys.readouterr().err
    assert_same_weights("compiled", train(name, "eager", device="cuda"), atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", VECTORISED)
def test_on_cuda_a_run_with_graphs_resumes_exactly_and_moves_to_the_cpu_and_back(name):
    with pytest.raises(Crash):
        at_step(110, crash)
        train(name, "run", total_timesteps=192, **ON_CUDA)
    assert_same_run(resume(name, "run"), train(name, "whole", total_timesteps=192, **ON_CUDA))
    assert "cuda" not in saved(resume(name, "run", total_timesteps=224, device="cpu", compile=False))["random"]
    assert saved(resume(name, "run", total_timesteps=288, **ON_CUDA))["step"] == 288

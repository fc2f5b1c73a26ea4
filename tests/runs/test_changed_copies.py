"""Changes that people make to a copy of a script, and what the harness must then do."""

import dataclasses
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ENVIRON,
    ROOT,
    SCRIPTS,
    WITH_UNITS,
    assert_same_run,
    at_step,
    changed,
    each_script,
    final_return,
    load,
    module_of,
    path_of,
    resume,
    saved,
    stored_run,
    tiny,
    train,
)

from common import harness
from common.harness import TrainingError


def train_copy(mine, name, folder="run", **flags):
    return mine.train(mine.Args(**tiny(name, run_dir=folder, **flags)))


@each_script
def test_an_unedited_copy_of_the_last_release_trains_resumes_plays_and_exports(name):
    mine = module_of(Path(stored_run(name, "stored", "b19a16a"), f"{name}.py").read_text(encoding="utf-8"))
    assert np.mean(mine.play(mine.Args(play="stored", episodes=2))) == pytest.approx(final_return("stored"), abs=1e-4)
    with pytest.raises(ZeroDivisionError):
        at_step(70, lambda: 1 / 0)
        train_copy(mine, name)
    mine.train(mine.Args(resume="run"))
    torch.testing.assert_close(*[saved(run)["state"]["agent"] for run in ("run", train_copy(mine, name, "whole"))])
    assert np.isfinite(final_return(train_copy(mine, name, "tuned", init_from="stored", total_timesteps=32)))
    assert name != "plain_td3" or mine.play(mine.Args(play="run", export="policy.pt2")) == []


# ---- What is kept

VISITS = (
    "        self.sizes = sizes\n",
    '        self.sizes = sizes\n        self.register_buffer("visits", torch.zeros(()))\n',
)
COUNTING = {
    "plain_ppo": (
        "        obs[t] = agent.observe",
        "        agent.visits += args.num_envs\n        obs[t] = agent.observe",
    ),
    "plain_td3": ("            warm_up = run", "            agent.visits += args.num_envs\n            warm_up = run"),
}


@pytest.mark.parametrize(
    ("name", "stop", "bytes_per_step"),
    [("plain_ppo", "signal", 1e5), ("plain_ppo", "failure", 1e5), ("plain_td3", "signal", 1e5)]
    + [("plain_ppo", "signal", 0), ("plain_ppo", "failure", 0)],
)
def test_what_a_rollout_has_counted_goes_back_with_it(name, stop, bytes_per_step, monkeypatch):
    """With no bytes to spare, a signal waits for the iteration's end, and a failure leaves the last checkpoint."""
    monkeypatch.setattr("common.harness.runs.saving._BYTES_PER_STEP", bytes_per_step)
    mine = changed(name, VISITS, COUNTING[name])
    at_step(67, lambda: signal.raise_signal(signal.SIGINT) if stop == "signal" else 1 / 0)
    with pytest.raises((SystemExit, ZeroDivisionError)):
        train_copy(mine, name)
    assert saved("run")["step"] == saved("run")["state"]["agent"]["visits"] >= 32
    assert saved(mine.train(mine.Args(resume="run")))["state"]["agent"]["visits"] == 96
    assert name == "plain_td3" or assert_same_run("run", train_copy(mine, name, "whole")) is None


REPLACED = {
    "optimizers['actor']": 'optimizers["actor"] = adam(agent.actor.parameters())',
    "target": "target = copy.deepcopy(target); value_layers[2:] = [critic[-1] for critic in target.critics]",
}


@pytest.mark.parametrize("variable", REPLACED)
def test_an_object_that_was_replaced_stops_the_run_until_it_is_kept_again(variable):
    def copy_with(*statements):
        lines = "".join(f"            if run.every(40):\n                {statement}\n" for statement in statements)
        return changed("plain_td3", ("            if run.every(100):\n", lines + "            if run.every(100):\n"))

    with pytest.raises(TrainingError, match="was replaced.*call run.keep") as failure:
        train_copy(copy_with(REPLACED[variable]), "plain_td3")
    assert f"`{variable}`" in str(failure.value) and saved("run")["step"] == 32
    mine = copy_with(REPLACED[variable], "run.keep(envs.sizes, target=target, **optimizers)")
    mine.train(mine.Args(resume="run", total_timesteps=64)), mine.train(mine.Args(resume="run", total_timesteps=96))
    assert_same_run("run", train_copy(mine, "plain_td3", "whole"))


def test_a_later_keep_takes_no_new_name():
    late = "            if run.every(40):\n                run.keep(envs.sizes, extra=torch.zeros(1))\n"
    with pytest.raises(harness.UsageError, match="first run.keep names: give it `extra`"):
        train_copy(
            changed("plain_td3", ("            if run.every(100):\n", late + "            if run.every(100):\n")),
            "plain_td3",
        )


# ---- Flags


@pytest.mark.parametrize("died_early", [False, True])
def test_no_migration_touches_a_new_run(died_early):
    @dataclasses.dataclass
    class Copy(load("td3_uncertainty").Args):
        anneal_after: int = 5
        anneal: bool = True
        rnd_units: str = "batch"

    load("td3_uncertainty").train(Copy(**tiny("td3_uncertainty", run_dir="run", anneal_after=7, rnd_units="mine")))
    if died_early:
        os.remove("run/checkpoint.pt")
    args = harness.resolve(Copy(resume="run"), "td3_uncertainty")
    assert (args.anneal_after, args.anneal, args.rnd_units) == (7, True, "mine")


def test_a_copy_of_ddpg_without_a_flag_keeps_its_buffer():
    removed = (
        '    norm_obs: bool = True\n    """normalise observations by their running mean and standard deviation"""\n'
    )
    mine = changed("ddpg_replay", (removed, ""), ("args.norm_obs", "True"), ('"norm_obs", ', ""))
    train_copy(mine, "ddpg_replay", total_timesteps=64, exploration="gaussian")
    mine.train(mine.Args(resume="run", total_timesteps=96))
    assert_same_run("run", train_copy(mine, "ddpg_replay", "whole", exploration="gaussian"))


def test_the_command_of_a_requeued_job_works_twice():
    flags = tiny("ppo_kwng", kwng_every="minibatch", kwng_basis=4, kwng_states=2, total_timesteps=16)
    assert resume("ppo_kwng", "new", **flags) == resume("ppo_kwng", "new", **flags)


@pytest.mark.parametrize("as_dict", [dataclasses.asdict, vars])
@pytest.mark.parametrize("flag", [{"learning_starts": 8000}, {"compile": False}, {"num_envs": 4}], ids=str)
def test_a_value_that_was_written_is_never_replaced(flag, as_dict):
    args_class = load("td3_uncertainty").Args
    base = args_class("toy_envs:Toy-v0", total_timesteps=10_000, updates_per_step=100)
    resolved = harness.resolve(args_class(**as_dict(base) | flag), "td3_uncertainty")
    assert {name: getattr(resolved, name) for name in flag} == flag


def test_one_copy_has_the_same_rollout_whether_it_was_asked_for_or_not():
    assert harness.resolve(load("trpo").Args("toy_envs:Toy-v0", num_envs=1), "trpo").num_steps == 2048


@pytest.mark.parametrize("name", ["ppo_kwng", "ppo_kl", "trpo"])
def test_a_clip_on_rewards_that_are_not_scaled_is_named_as_idle(name, capsys):
    train(name, "run", norm_reward=False, clip_reward=1, total_timesteps=16)
    assert "--clip-reward has no effect with --no-norm-reward" in capsys.readouterr().err


# ---- Networks


@pytest.mark.parametrize(("name", "statistics"), [("plain_ppo", "obs_stats"), ("plain_td3", "obs_units")])
def test_a_warm_start_needs_no_name_that_the_docs_do_not_show(name, statistics):
    source = path_of(name).read_text(encoding="utf-8").replace("observe", "look").replace(statistics, "seen")
    mine = module_of(source)
    train_copy(mine, name, "source")
    assert np.isfinite(final_return(train_copy(mine, name, init_from="source", env={"offset": 1e4})))


BLOCK = """class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x):
        return x + self.inner(x)


def critic(inputs, outputs, hidden):
    return nn.Sequential(nn.Linear(inputs, hidden), Block(hidden), nn.Linear(hidden, outputs))


class Agent("""


@pytest.mark.parametrize("name", WITH_UNITS)
def test_critics_with_a_residual_block_and_batchnorm_train_on_one_copy(name):
    critic = "mlp(pair_dim, 1, args" if name == "td3_uncertainty" else "mlp(sizes.obs_dim + choice_dim"
    mine = changed(name, ("class Agent(", BLOCK), (critic, critic.replace("mlp", "critic")))
    state = saved(train_copy(mine, name, num_envs=1))["state"]["agent"]
    tracked = [count for key, count in state.items() if key.endswith("num_batches_tracked")]
    assert tracked[-1] == (20 if name == "td3_uncertainty" else 40)  # by the updates, and by no measure


def test_every_linear_layer_of_td3s_critics_has_its_masks():
    mine = changed("td3_uncertainty", ("class Agent(", BLOCK), ("mlp(pair_dim, 1, args", "critic(pair_dim, 1, args"))
    args = mine.Args(hidden_size=50, dropout_rate=0.5, train_dropout=True)
    agent = mine.Agent(harness.Sizes((3,), 2, low=(-1, -1), high=(1, 1)), args)
    posterior, zeros = mine.Posterior(agent, args), []
    posterior.redraw_masks()
    for critic in (agent.critics[0], posterior.snapshot.critics[0]):
        for layer in mine.linear_layers(critic):
            layer.register_forward_hook(lambda _, inputs, __: zeros.append((inputs[0] == 0).float().mean()))
    (
        agent.with_dropout(agent.critics[0], torch.randn(99, 5)),
        posterior(posterior.snapshot.critics[0], torch.randn(9, 5)),
    )
    assert len(zeros) == 8 and min(zeros) > 0.3 and zeros[2] > 0.65 < zeros[6]  # the third follows a ReLU


# ---- Elsewhere


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_says_in_its_first_lines_what_it_needs(name):
    assert "needs the project readable-rl" in load(name).__doc__ and "pip install" in load(name).__doc__


def test_a_sweep_finds_our_scripts_from_any_folder():
    sweep = load("sweep")
    (job,) = sweep.plan(sweep.Args((Path("td3_uncertainty.py"),), ("Pendulum-v1",), seeds=(1,)))
    assert job.script == ROOT / "td3_uncertainty.py" and not job.refusal


def test_the_current_folder_is_on_the_path_only_for_the_ids_own_module():
    """In a shared run folder, any file could pose as a package that torch looks for."""
    Path("beside.py").write_text("from toy_envs import Toy")
    Path("own.py").write_text("import gymnasium\ngymnasium.register('Own-v0', 'beside:Toy')")
    before = list(sys.path)
    assert saved(train("trpo", "own", env_id="own:Own-v0", total_timesteps=16))["step"] == 16 and sys.path == before
    assert saved(resume("trpo", "own", total_timesteps=32))["step"] == 32  # the folder is named like the module


@pytest.mark.slow
def test_nothing_in_a_shared_folder_runs():
    train("trpo", "shared")
    for module in ("colorama", "triton", "optree", "dill", "toy_envs"):
        Path(f"shared/{module}.py").write_text("open('ran', 'w')")
    command = [sys.executable, str(path_of("trpo")), "--resume", ".", "--total-timesteps", "112"]
    subprocess.run([*command, "--env-id", "toy_envs:Toy-v0"], cwd="shared", env=ENVIRON, check=True)
    assert not Path("shared/ran").exists()

"""Every script refuses bad input by name, with status 2, and harms nothing."""

import dataclasses
import io
import os
import pathlib
import re
import runpy
import sys
from typing import Annotated

import gymnasium as gym
import pytest
import torch
from helpers import (
    OFF_POLICY,
    ON_POLICY,
    SCRIPTS,
    WITH_UNITS,
    each_kind,
    each_script,
    files,
    load,
    one_script,
    path_of,
    play,
    resume,
    saved,
    tiny,
    train,
    words,
)

from common import harness
from common.harness.errors import UsageError
from common.harness.flags import flag, flags_of, parse


@pytest.fixture
def command(monkeypatch, capsys):
    def run(name, arguments):
        """The script's `__main__`, in this process: (exit status, standard output, standard error)."""
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *arguments])
        try:
            runpy.run_path(str(path_of(name)), run_name="__main__")
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


BAD = [
    (dict(env_id="Hoper-v4"), "Did you mean"),
    (dict(env_id="Hopper-v2"), "-v4 or -v5"),
    (dict(env_id="Pendulum-v0"), "Pendulum-v1"),
    (dict(env_id="no_such_module:Env-v0"), "no_such_module"),
    (dict(env_id="not an id"), "--env-id"),
    (dict(env_kwargs="{g: 1}"), "JSON object"),
    (dict(env_kwargs='{"colour": 1}'), "colour"),
    (dict(env={"act": "tuple"}), "no script handles.*Tuple"),
    (dict(env={"obs": "sequence"}), "no fixed size"),
    (dict(seed=-1), "--seed"),
    (dict(device="cuda:99"), "--device cuda:99"),
    (dict(device="abacus"), "--device abacus"),
    (dict(stochastic=True), "--play"),
    (dict(capture_video=True), "render_modes|`video` extra"),
    (dict(play=""), "--play is empty"),
    (dict(export="policy.pt2"), "--play"),
    (dict(init_from="missing"), "no checkpoint at missing"),
    (dict(resume="run/checkpoint.pt"), "no checkpoint at run/checkpoint.pt"),
    (dict(play="missing"), "no checkpoint at missing"),
]
CASES = [("ppo_kl", *case) for case in BAD] + [("ga_eps", *case) for case in BAD[::4]]
CASES += [(name, dict(total_timesteps=1), "--total-timesteps") for name in SCRIPTS]
CASES += [(name, dict(num_envs=5, num_steps=13), "must divide") for name in ON_POLICY]
CASES += [(name, dict(num_minibatches=16), "parts of 2") for name in ON_POLICY]
CASES += [(name, dict(env={"act": "discrete"}), "discrete.*ppo_kl.py") for name in ["ppo_kwng", *OFF_POLICY]]
CASES += [
    (n, dict(env={"act": a}), "unbounded.*ppo_kl.py") for n in [*OFF_POLICY, "ga_eps"] for a in ("infinite", "huge")
]
CASES += [(name, dict(buffer_size=10**13), r"needs [\d,.]+ GB") for name in OFF_POLICY]
CASES += [(name, dict(prefill="missing.txt"), "missing.txt") for name in WITH_UNITS]
CASES += [(name, dict(hidden_size=10**5), "--hidden-size must be at most 16,384") for name in SCRIPTS]
CASES += [
    ("ppo_kwng", dict(num_features=10**6), "--num-features must be at most"),
    ("td3_uncertainty", dict(posterior_samples=10**7), "--posterior-samples must be at most"),
    ("ddpg_replay", dict(batch_size=10**8), "--batch-size must be at most"),
    ("plain_td3", dict(batch_size=10**10), "--batch-size must be at most"),
    ("ppo_kwng", dict(kwng_states=2), "--kwng-states 2 cannot hold"),
    ("ppo_kl", dict(clip_reward=-1), "--clip-reward must be"),
    ("ga_eps", dict(num_children=10**7), "--num-children must be at most"),
    ("trpo", dict(num_envs=10**7), "--num-envs must be at most"),
    ("ppo_kwng", dict(kwng_basis=65), "--kwng-basis"),
    ("ppo_kl", dict(num_envs=16384, num_steps=1e7, total_timesteps=1e12), "needs .* GB.*lower either"),
    ("trpo", dict(hidden_size=16384, num_layers=1000), "needs .* GB.*lower --hidden-size or --num-layers"),
    ("ga_eps", dict(num_children=1e5, child_episodes=1e4), "less than one generation"),
    ("td3_uncertainty", dict(posterior_samples=1), "--posterior-samples"),
    ("ddpg_replay", dict(progress_memory=1), "--progress-memory"),
    ("ddpg_replay", dict(critic_input="distribution", exploration="gaussian"), "--exploration learned"),
    ("ga_eps", dict(num_leaders=1), "challenger"),
    ("trpo", dict(env={"max_episode_steps": 5}), "--max-episode-steps"),
    ("ga_eps", dict(num_parents=1), "too few to breed"),
    ("ga_eps", dict(ray_address="127.0.0.1:1"), "no Ray at 127.0.0.1:1"),
]


@pytest.mark.parametrize(("name", "flags", "cause"), CASES, ids=str)
def test_bad_input_gets_status_2_and_a_line(name, flags, cause, command):
    status, _, err = command(name, words(tiny(name, **flags)))
    assert status == 2 and len(err.splitlines()) == 1, err
    assert re.search(cause, err)
    assert os.listdir() == []


@each_script
def test_every_number_is_checked(name):
    signed = ("init_log_std", "survival_bonus")
    for field, default in dataclasses.asdict(load(name).Args()).items():
        if type(default) in (int, float):
            for value in [float("nan"), float("inf")] + [-1] * (field not in signed):
                with pytest.raises(UsageError, match=f"{flag(field)} must be"):
                    train(name, "run", **{field: value})
    assert os.listdir() == []


@each_kind
def test_help_and_step_counts(name, command):
    status, out, _ = command(name, ["--help"])
    assert status == 0 and os.listdir() == []
    assert all(flag(field) in out for field in flags_of(load(name).Args())) and "--given" not in out
    assert "the budget" in out and "--no-compile" in out
    for text in ("2e6", "2_000_000"):
        assert parse(load(name).Args, argv=["--total-timesteps", text]).total_timesteps == 2_000_000
    assert command(name, ["--total-timesteps", "1.5"])[0] == 2


@each_script
def test_the_command_line_trains_resumes_and_plays(name, command):
    status, _, err = command(name, words(tiny(name, env_id="toy_envs:space/Toy-v0", cuda=True, total_timesteps=32)))
    assert status == 0 and ("running on the CPU" in err) != torch.cuda.is_available()
    (folder,) = pathlib.Path("runs").iterdir()
    assert folder.name.startswith(f"toy_envs_space_Toy-v0__{name}__1__")
    assert (folder / f"{name}.py").read_bytes() == path_of(name).read_bytes()
    assert command(name, ["--resume", str(folder), "--total-timesteps", "48"])[0] == 0
    assert saved(folder)["step"] > 32
    before = files(folder)
    status, out, _ = command(name, ["--play", str(folder), "--episodes", "3"])
    assert status == 0 and len(out.splitlines()) == 4 and files(folder) == before
    assert [pair.split("=")[0] for pair in out.splitlines()[-1].split()] == ["mean_return", "std_return", "episodes"]


@each_kind
def test_a_failed_training_gets_status_1(name, command):
    status, _, err = command(name, words(tiny(name, env={"fault": "reward"}, total_timesteps=400)))
    assert status == 1 and "non-finite reward" in err and "Traceback" not in err


def test_help_survives_a_narrow_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit):
        parse(load("ppo_kwng").Args, "ε", ["-h"])
    sys.stdout.seek(0)
    assert "--kwng-damping FLOAT" in sys.stdout.read()


@pytest.mark.parametrize(
    ("name", "flags", "idle"),
    [
        ("ppo_kwng", {}, []),
        ("ppo_kwng", dict(vf_coef=0), []),
        ("ppo_kwng", dict(vf_coef=1, critic_learning_rate=1e-3), ["--critic-learning-rate", "--vf-coef"]),
        ("ppo_kwng", dict(kwng=False, vf_coef=1, kwng_damping=2), ["--kwng-basis", "--kwng-damping"]),
        ("ppo_kwng", dict(separate_critic=False, kwng_critic_step=1, vf_coef=1), ["--kwng-critic-step"]),
        ("ppo_kwng", dict(wasserstein="off", wasserstein_coef=2), ["--num-features", "--wasserstein-coef"]),
        ("ppo_kl", dict(critic=False, critic_learning_rate=0.1), ["--critic-learning-rate"]),
        ("ppo_kl", dict(kl_penalty=False, target_kl=0.05, clip_coef=0.3), ["--target-kl"]),
        ("ppo_kl", dict(clip=False, clip_coef=0.3, kl_coef=1), ["--clip-coef"]),
        ("ga_eps", dict(crossover="none", crossover_eta=3, hidden_size=8), ["--crossover-eta", "--hidden-size"]),
        ("ga_eps", dict(policy="mlp", hidden_size=8, start_e=0.5), ["--start-e"]),
        ("trpo", dict(vector="sync", env_workers=2), ["--env-workers"]),
        ("ga_eps", dict(num_workers=2), ["--num-workers"]),
        ("trpo", dict(wandb_entity="lab", episodes=0), ["--wandb-entity", "--eval-every"]),
        ("td3_uncertainty", dict(exploration_noise=0.3), ["--exploration-noise"]),
    ],
    ids=str,
)
def test_a_changed_flag_that_the_mode_leaves_idle_is_named(name, flags, idle, capsys):
    train(name, "run", total_timesteps=20, **flags)
    assert re.findall(r"(--\S+) has no effect", capsys.readouterr().err) == idle
    resume(name, "run")
    assert "no effect" not in capsys.readouterr().err


@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_warm_up_that_was_given_must_fit_the_budget_and_the_default_one_does(name):
    with pytest.raises(UsageError, match="ends within --learning-starts 16"):
        train(name, "run", total_timesteps=16)
    assert os.listdir() == []
    for budget, warm_up in [(3000, 1500), (10_000, 5000), (1e6, 5000)]:
        assert harness.resolve(load(name).Args(total_timesteps=budget), name).learning_starts == warm_up


class Payload:
    def __reduce__(self):
        return os.mkdir, ("code ran",)


def zero_the_largest_tensor(path):
    content = path.read_bytes()
    start = content.index(saved(path.parent)["random"]["cpu"].numpy().tobytes()) + 1000
    path.write_bytes(content[:start] + bytes(400) + content[start + 400 :])


DAMAGE = {
    "zeroed": (zero_the_largest_tensor, "damaged"),
    "cut": (lambda path: path.write_bytes(path.read_bytes()[:2000]), "damaged"),
    "foreign": (lambda path: torch.save([1, 2], path), "not a readable-rl"),
    "code": (lambda path: torch.save(saved(path.parent) | {"args": Payload()}, path), "not a readable-rl"),
    "newer": (lambda path: torch.save({"format": 4}, path), "format 4"),
    "other": (lambda path: torch.save(saved(path.parent) | {"algorithm": "sarsa"}, path), "belongs to sarsa"),
}


@one_script
@pytest.mark.parametrize("kind", DAMAGE)
def test_bad_checkpoints_are_refused_by_name(name, kind):
    damage, cause = DAMAGE[kind]
    damage(train(name, "run", total_timesteps=32) / "checkpoint.pt")
    before = files("run")
    for attempt in (play, resume):
        with pytest.raises(UsageError, match=cause):
            attempt(name, "run")
    assert files("run") == before and os.listdir() == ["run"]


@each_kind
def test_an_environment_whose_spaces_changed_is_refused(name, monkeypatch):
    before = files(train(name, "run"))
    monkeypatch.setitem(load("toy_envs").ACTIONS, "uneven", load("toy_envs").ACTIONS["matrix"])
    for attempt in (play, resume):
        with pytest.raises(UsageError, match="was trained on"):
            attempt(name, "run")
    assert files("run") == before


@one_script
def test_somebody_elses_folder_is_left_alone(name):
    os.mkdir("thesis")
    pathlib.Path("thesis/eval.tsv").write_text("mine")
    for flags in (dict(run_dir="thesis"), dict(resume="thesis"), dict(run_dir="thesis/eval.tsv")):
        with pytest.raises(UsageError, match="something other than a run"):
            load(name).train(load(name).Args(**tiny(name, **flags)))
    assert os.listdir("thesis") == ["eval.tsv"] and pathlib.Path("thesis/eval.tsv").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "module", "flags", "extra"),
    [
        ("ga_eps", "ray", dict(ray_address="local"), "ray"),
        ("ppo_kl", "ale_py", dict(env_id="ALE/Pong-v5"), "atari"),
        ("ppo_kl", "ale_py", dict(env_id="ale_py:Pong-v4"), "atari"),
        ("ppo_kl", "wandb", dict(track=True), "wandb"),
        ("ppo_kl", "imageio_ffmpeg", dict(capture_video=True), "video"),
    ],
)
def test_a_missing_extra_is_named(name, module, flags, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(gym.registry, "ALE/Pong-v5", raising=False)  # an earlier test may have imported the games
    with pytest.raises(UsageError, match=f"`{extra}` extra"):
        train(name, "run", **flags)
    assert os.listdir() == []


@pytest.mark.parametrize(("word", "value"), [("--anneal_lr=False", False), ("--anneal-lr=true", True)])
def test_a_switch_may_be_written_as_a_sweep_of_wandb_writes_it(word, value):
    assert parse(load("ppo_kl").Args, argv=[word, "--num_steps=7"]).anneal_lr is value


def test_a_limit_belongs_to_the_flag_that_declares_it_and_not_to_a_name():
    @dataclasses.dataclass
    class Mine(harness.RunArgs):
        batch_size: harness.Count = 10**8
        depth: Annotated[harness.Count, harness.AtMost(5)] = 5

    assert harness.resolve(Mine(), "mine").batch_size == 10**8
    with pytest.raises(UsageError, match="--depth must be at most 5, not 6"):
        harness.resolve(Mine(depth=6), "mine")


@pytest.mark.parametrize(
    "flags", [dict(rate=0.0), dict(sizes=(3, 0)), dict(sizes=(1.5,)), dict(pair=(2, 2.0))], ids=str
)
def test_a_range_is_checked_inside_an_optional_or_a_tuple(flags):
    @dataclasses.dataclass
    class Mine(harness.RunArgs):
        rate: harness.Positive | None = None
        sizes: tuple[harness.Count, ...] = (1,)
        pair: tuple[harness.Count, harness.Fraction] = (1, 1.0)

    assert harness.resolve(Mine(rate=2.0, sizes=(1e3, 2), pair=(2, 0.5)), "mine").sizes == (1000, 2)
    with pytest.raises(UsageError, match=f"--{next(iter(flags))} must be"):
        harness.resolve(Mine(**flags), "mine")

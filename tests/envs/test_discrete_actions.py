"""Masks of the legal actions, and actions of several parts."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same_run, final_return, load, play, resume, saved, train

import ppo_kl
from common import harness

DISCRETE = ["ppo_kl", "trpo", "ga_eps"]
STRICT = dict(env_id="case_envs:Strict-v0")


def solve(name, case, steps, **env):
    flags = dict(env_kwargs=env, total_timesteps=steps, compile=False, cuda=False, run_dir="run")
    return final_return(load(name).train(load(name).Args(f"case_envs:{case}-v0", **flags)))


def test_the_parts_are_one_distribution_over_all_legal_combinations():
    sizes, logits = harness.Sizes((1,), 5, True, choices=(2, 3), masked=True), torch.randn(2, 1, 5)
    parts = ppo_kl.Categorical(sizes)
    old, new = (parts(each, torch.tensor([[True, True, True, False, True]])) for each in logits)
    legal = torch.tensor(list(itertools.product([0, 1], [0, 2])))
    p, q = (torch.distributions.Categorical(logits=each[0, legal[:, 0]] + each[0, 2 + legal[:, 1]]) for each in logits)
    torch.testing.assert_close(parts.log_prob(new.expand(4, -1), legal), q.logits)
    torch.testing.assert_close(parts.entropy(new)[0], q.entropy())
    torch.testing.assert_close(parts.kl(old, new)[0], torch.distributions.kl_divergence(p, q))


def test_the_only_legal_choice_is_drawn_even_when_its_uniform_number_is_0(monkeypatch):
    monkeypatch.setattr(torch, "rand_like", lambda _: torch.tensor([[0.9, 0.0]]))
    parts = ppo_kl.Categorical(harness.Sizes((1,), 2, True, choices=(2,)))
    assert parts.sample(torch.tensor([[harness.ILLEGAL, 0]])) == 1


@pytest.mark.parametrize("name", ["ppo_kl", "trpo"])
@pytest.mark.parametrize("choices", [(2,) * 50 + (600,), (300, 2, 3, 3, 2)], ids=len)
def test_memory_follows_the_number_of_logits(name, choices):
    class Largest(torch.overrides.TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, _types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    agent = load(name).Agent(harness.Sizes((3,), sum(choices), True, choices=choices), load(name).Args())
    with Largest() as largest:
        policy, _ = agent(torch.randn(8, 3))
        actions = agent.distribution.sample(policy)
        agent.distribution.log_prob(policy, actions), agent.distribution.kl(policy, policy)
    assert largest.size == 8 * sum(choices) and (actions < torch.tensor(choices)).all()


@pytest.mark.linux
@pytest.mark.parametrize("name", DISCRETE)
@pytest.mark.parametrize("by", ["info", "method", "observation"])
def test_no_illegal_move_is_made_in_training_on_a_resume_or_in_play(name, by):
    """The environment raises on one."""
    flags = dict(start_e=0.5) if name == "ga_eps" else dict(vector="workers", env_workers=2) if by == "info" else {}
    train(name, "run", {"by": by}, **STRICT, **flags)
    assert saved(resume(name, "run", total_timesteps=160))["sizes"]["masked"]
    assert len(play(name, "run", stochastic=True, episodes=20)) == 20


def test_a_resume_repeats_no_move_that_has_become_illegal(monkeypatch, capsys):
    train("trpo", "run", {"by": "info"}, num_steps=7, num_minibatches=1, total_timesteps=14, **STRICT)
    reset = load("case_envs").Strict.reset
    monkeypatch.setattr(load("case_envs").Strict, "reset", lambda env, seed, options=None: reset(env, seed + 1))
    assert saved(resume("trpo", "run", total_timesteps=28))["step"] == 28 and "fresh" in capsys.readouterr().err


def test_a_masked_run_resumes_exactly_in_the_middle_of_an_episode():
    flags = dict(env={"by": "info"}, num_steps=6, **STRICT)
    train("trpo", "run", total_timesteps=36, eval_every=36, **flags)
    assert_same_run(
        resume("trpo", "run", total_timesteps=72), train("trpo", "whole", total_timesteps=72, eval_every=36, **flags)
    )


@pytest.mark.parametrize(("name", "suffix"), [(name, ".pt2") for name in DISCRETE] + [("trpo", ".onnx")])
def test_act_and_the_exported_file_take_the_mask(name, suffix):
    if suffix == ".onnx":
        pytest.importorskip("onnxscript"), pytest.importorskip("onnxruntime")
    agent = load(name).load_agent(train(name, "run", {"by": "info"}, **STRICT))
    play(name, "run", export=f"policy{suffix}")
    wanted = np.array(list(itertools.product(range(3), range(5))))
    obs, mask = (
        np.zeros((15, 1), np.float32),
        np.c_[np.eye(3, dtype=bool)[wanted[:, 0]], np.eye(5, dtype=bool)[wanted[:, 1]]],
    )
    wanted += [1, -2]  # each part's first choice
    if suffix == ".onnx":
        (actions,) = load("onnxruntime").InferenceSession("policy.onnx").run(None, {"obs": obs, "mask": mask})
    else:
        actions = torch.export.load("policy.pt2").module()(torch.tensor(obs), torch.tensor(mask))
    assert actions.tolist() == agent.act(obs, mask=mask).tolist() == wanted.tolist()
    assert agent.act(obs[7], mask=mask[7]).tolist() == [2, 0]
    assert agent.act(obs, mask=(mask[:, :3], mask[:, 3:])).tolist() == wanted.tolist()
    for no_mask in (None, np.where(mask, 0, -np.inf)):
        with pytest.raises(harness.UsageError, match="needs mask=, with 8 values"):
            agent.act(obs, mask=no_mask)


@pytest.mark.parametrize(
    ("tell", "cause"),
    [
        (lambda env: {"action_mask": np.ones(3)}, "a value for each of 8 choices"),
        (lambda env: {"action_mask": np.where(env.mask, 0, -np.inf)}, "1 if legal and 0 if not"),
        (lambda env: {} if env.time else {"action_mask": env.mask}, "from every reset and step"),
        (lambda env: {"action_mask": env.mask} if env.time else {}, "its first reset did not"),
    ],
)
def test_a_mask_that_would_be_misread_is_named(monkeypatch, tell, cause):
    monkeypatch.setattr(load("case_envs").Legal, "tell", tell)
    with pytest.raises(harness.UsageError, match=cause):
        train("trpo", "run", env_id="case_envs:Legal-v0")


def test_a_part_with_no_legal_choice_takes_the_one_that_gymnasium_samples():
    mask = np.int8([0, 0, 0]), np.int8([0, 0, 1, 0]), np.int8([0, 0])
    legal = harness.Sizes((1,), 9, True, choices=(3, 4, 2), masked=True).legal(mask, rows=1)
    assert (np.flatnonzero(legal) - [0, 3, 7]).tolist() == gym.spaces.MultiDiscrete([3, 4, 2]).sample(mask).tolist()


@pytest.mark.parametrize("name", DISCRETE)
def test_play_on_another_task_follows_that_tasks_masks(name, monkeypatch):
    strict = load("case_envs").Strict
    pay = strict.pay
    monkeypatch.setattr(strict, "pay", lambda env, action: pay(env, action) if env.by else 0.0)
    train(name, "blind", {"by": ""}, **STRICT)
    assert min(play(name, "blind", env_kwargs={"by": "info"}, episodes=20, stochastic=True)) >= 0
    train(name, "masked", {"by": "info"}, **STRICT)
    assert play(name, "masked", env_kwargs={"by": ""}, episodes=2) == [0, 0]


@pytest.mark.parametrize(
    ("name", "case", "steps", "env", "least"),
    [
        ("ppo_kl", "Legal", 2048, {}, 4),
        ("trpo", "Strict", 12_288, dict(by="info"), 3.8),
        ("ppo_kl", "Switches", 16_384, {}, 0.95),
        pytest.param(
            "ppo_kl", "Switches", 65_536, dict(sizes=[10, 10, 51]), 0.2, marks=pytest.mark.slow
        ),  # chance: 0.07
    ],
    ids=str,
)
@pytest.mark.ci
def test_the_defaults_solve_it(name, case, steps, env, least):
    assert solve(name, case, steps, **env) >= least


def test_taxi_never_makes_a_move_that_its_mask_forbids():
    (env_id,) = [env_id for env_id in gym.registry if env_id.startswith("Taxi")][-1:]
    play("ppo_kl", train("ppo_kl", "run", env_id=env_id), stochastic=True, episodes=3, save_trajectories="played.npz")
    played, taxi = np.load("played.npz"), gym.make(env_id).unwrapped
    assert all(
        taxi.action_mask(obs.argmax())[action]
        for obs, action in zip(played["observations"], played["actions"], strict=True)
    )

import math

import pytest
import torch
from helpers import final_return, play, resume, saved, scalars, spy, table, tiny, train
from torch import distributions

import ppo_kl
import trpo
from common.harness.envs.spaces import Sizes


@pytest.mark.parametrize("script", [ppo_kl, trpo])
@pytest.mark.parametrize("kind", ["Gaussian", "Categorical"])
def test_distributions_against_torchs(script, kind):
    def reference(policy):
        if kind == "Categorical":
            return distributions.Independent(distributions.Categorical(logits=policy.unflatten(1, (3, 4))), 1)
        return distributions.Independent(distributions.Normal(policy[:, :2], policy[:, 2:].exp()), 1)

    ours, (old, new) = script.Gaussian, torch.randn(2, 5, 4)
    if kind == "Categorical":
        ours = script.Categorical(Sizes((1,), 12, True, choices=(4, 4, 4)))
        old, new = (ours(logits, None) for logits in torch.randn(2, 5, 12))
    actions = ours.sample(old)
    torch.testing.assert_close(ours.log_prob(new, actions), reference(new).log_prob(actions))
    torch.testing.assert_close(ours.entropy(new), reference(new).entropy())
    torch.testing.assert_close(ours.kl(old, new), distributions.kl_divergence(reference(old), reference(new)))
    torch.testing.assert_close(ours.mode(new), reference(new).mode)
    many = new[:1].expand(40_000, *new.shape[1:])
    samples, expected = ours.sample(many).float(), reference(many).sample().float()
    torch.testing.assert_close(torch.std_mean(samples, 0), torch.std_mean(expected, 0), atol=0.04, rtol=0.02)


@pytest.mark.parametrize(("clip", "surrogate"), [(True, 1.2 - 1.6 + 0.4 * 2 - 0.8 * 2), (False, 1.6 - 1.6 + 0.8 - 0.8)])
def test_the_loss_of_four_samples(clip, surrogate):
    """From (0.5, 0.5) to (0.8, 0.2): ratios of 1.6 and 0.4, each with a positive and a negative advantage."""

    def agent(obs, masks):
        return torch.tensor([[0.8, 0.2]] * 4).log(), torch.full((4,), 0.5)

    agent.distribution = ppo_kl.Categorical(Sizes((1,), 2, True, choices=(2,)))
    advantages = torch.tensor([1.0, -1, 2, -2])
    actions, uniform = torch.tensor([[0], [0], [1], [1]]), torch.full((4, 2), 0.5).log()
    batch = ppo_kl.Batch(torch.zeros(4, 1), torch.zeros(4, 0), actions, uniform, torch.zeros(4), advantages, advantages)
    args = ppo_kl.Args(norm_adv=False, clip=clip, clip_coef=0.2, vf_coef=0.5, ent_coef=0.1)
    loss, _ = ppo_kl.ppo_loss(agent, batch, torch.arange(4), torch.tensor(0.3), args)
    kl, entropy = 0.5 * math.log(0.5 / 0.8) + 0.5 * math.log(0.5 / 0.2), -0.8 * math.log(0.8) - 0.2 * math.log(0.2)
    value_loss = 0.5 * (0.25 + 2.25 + 2.25 + 6.25) / 4
    assert loss.item() == pytest.approx(-surrogate / 4 + 0.3 * kl + 0.5 * value_loss - 0.1 * entropy)


@pytest.mark.parametrize(
    ("beta", "kl", "expected"), [(0.2, 0.03, 0.3), (0.2, 0.01, 0.2), (0.2, 0.004, 0.1), (100, 1, 100), (1e-4, 0, 1e-4)]
)
def test_beta_adapts(beta, kl, expected):
    assert ppo_kl.adapt_beta(torch.tensor(float(beta)), torch.tensor(kl), 0.01).item() == pytest.approx(expected)


def test_beta_adapts_in_a_run_unless_it_is_off():
    betas = [beta for _, beta in scalars(train("ppo_kl", "on", target_kl=1e-12, kl_coef=1.0))["kl/beta"]]
    assert betas == pytest.approx([1.5**n for n in range(1, 7)])
    assert {beta for _, beta in scalars(train("ppo_kl", "off", kl_penalty=False))["kl/beta"]} == {0}


def test_state_dependent_sigma_varies_and_is_bounded():
    agent = ppo_kl.Agent(Sizes((3,), 2), ppo_kl.Args(state_dependent_std=True, activation="relu"))
    log_std = agent(1e5 * torch.randn(200, 3))[0][:, 2:]
    assert (log_std.min(), log_std.max()) == (-5, 2)


def test_without_a_critic_the_advantage_is_the_discounted_return(monkeypatch):
    calls = spy(monkeypatch, ppo_kl, "collect")
    train("ppo_kl", "run", {"reward": 1, "length": 4}, critic=False, norm_reward=False, gamma=0.5, total_timesteps=16)
    assert calls[0][1].advantages[::2].tolist() == [1.875, 1.75, 1.5, 1] * 2


LEARN = dict(env_id="toy_envs:Aim-v0", num_envs=8, num_steps=16, update_epochs=4, gamma=0.5, eval_every=0)


@pytest.mark.parametrize(
    ("env", "flags"), [({"discrete": True}, {}), ({}, dict(critic=False, state_dependent_std=True))], ids=str
)
def test_it_learns(env, flags):
    assert final_return(train("ppo_kl", "run", env, total_timesteps=2560, learning_rate=0.01, **LEARN | flags)) > 3.4


def test_it_learns_from_images_stored_as_uint8(monkeypatch):
    calls = spy(monkeypatch, ppo_kl, "collect")
    assert final_return(train("ppo_kl", "run", {"discrete": True, "image": True}, total_timesteps=768, **LEARN)) == 4
    assert calls[0][1].obs.dtype == torch.uint8 and calls[0][1].obs.shape == (128, 1, 36, 36)


@pytest.mark.slow
def test_breakout_trains_resumes_exactly_and_plays():
    pytest.importorskip("ale_py")
    flags = dict(env_id="ALE/Breakout-v5", num_envs=1, num_steps=64, anneal_lr=False, eval_every=0, episodes=1)
    train("ppo_kl", "run", total_timesteps=192, checkpoint_every=0, **flags)
    resume("ppo_kl", "run", total_timesteps=384)
    train("ppo_kl", "whole", total_timesteps=384, checkpoint_every=0, **flags)
    torch.testing.assert_close(saved("run")["state"]["agent"], saved("whole")["state"]["agent"], atol=0, rtol=0)
    assert table("run/episodes.tsv")["length"].min() > 100  # five lives; one lasts about 25 steps
    assert play("ppo_kl", "run", episodes=1) == [final_return("run")]


def test_the_critic_has_its_own_rate_and_both_fall():
    groups = saved(train("ppo_kl", "run", learning_rate=0.006, critic_learning_rate=0.03))["state"]["optimizer"][
        "param_groups"
    ]
    assert [(len(group["params"]), group["lr"]) for group in groups] == [
        (7, pytest.approx(0.001)),
        (6, pytest.approx(0.005)),
    ]


def test_a_cnn_reads_a_rollout_once_and_is_updated_on_every_core_also_after_a_resume(monkeypatch):
    monkeypatch.setattr("common.harness.runs.run.usable_cores", lambda: 3)
    threads, passes = [1], []
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    real = ppo_kl.NatureCNN.forward
    monkeypatch.setattr(
        ppo_kl.NatureCNN, "forward", lambda cnn, x: passes.append((threads[-1], len(x))) or real(cnn, x)
    )
    flags = tiny("ppo_kl", {"obs": "image", "length": 99}, total_timesteps=16, episodes=0)
    del flags["threads"]
    ppo_kl.train(ppo_kl.Args(**flags, run_dir="run"))
    resume("ppo_kl", "run", total_timesteps=32)
    resume("ppo_kl", "run", total_timesteps=48, threads=1)
    rollout = [(1, 2)] * 9  # eight steps, and where the last one led
    assert passes == [*rollout, (3, 8), (3, 8), (3, 2)] * 2 + [*rollout, (1, 8), (1, 8), (1, 2)]


def test_contrast_takes_off_the_background_and_gives_the_rest_a_variance_of_one():
    background = torch.rand(1, 2, 5, 5, generator=torch.Generator().manual_seed(0))
    ball = torch.zeros(2, 2, 5, 5)
    ball[:, 0, 2, 2] = torch.tensor([0.5, -0.5])  # one value in 50, so the variance is 0.25/50
    contrast = ppo_kl.Contrast((2, 5, 5))
    for _ in range(3):
        contrast.update(background + ball)
    torch.testing.assert_close(contrast(background + ball), ball / (0.25 / 50) ** 0.5)


def test_contrast_does_not_blow_up_a_still_picture_and_follows_a_new_background():
    contrast, black, white = ppo_kl.Contrast((1, 2, 2)), torch.zeros(3, 1, 2, 2), torch.ones(3, 1, 2, 2)
    for _ in range(1000):
        contrast.update(black)
    assert contrast(white.clone()).max().item() == pytest.approx(50)
    for _ in range(300):
        contrast.update(white)
    assert contrast.mean.mean().item() == pytest.approx(1 - 0.99**300, abs=1e-4)


def test_the_update_reads_images_as_the_rollout_did():
    folder = train("ppo_kl", "run", {"obs": "image"}, learning_rate=1e-30, episodes=0, total_timesteps=48)
    assert saved(folder)["state"]["agent"]["encoder.contrast.rollouts"] == 3
    assert max(abs(kl) for _, kl in scalars(folder)["losses/kl"]) < 1e-9

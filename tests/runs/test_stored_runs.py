"""What any release stored opens whole. tests/fixtures has each release's run folders, which are never made anew."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, SHIPPED, WITH_UNITS, final_return, load, play, resume, saved, spy, stored_run, table, train

from common import harness
from common.harness.runs.upgrade import upgrade

STORED = [(path.parent.name, path.name) for path in sorted((ROOT / "tests/fixtures").glob("*/*"))]


@pytest.mark.parametrize(("release", "folder"), STORED)
def test_a_stored_run_plays_to_its_score_and_resumes(release, folder, capsys):
    name = folder.partition(".")[0]
    assert saved(stored_run(folder, "run", release))["format"] == (2 if release in ("ba2686e", "b19a16a") else 1)
    assert np.mean(play(name, "run", episodes=2)) == pytest.approx(final_return("run"), abs=1e-4)
    before = table("run/episodes.tsv")["return"]
    after = table(resume(name, "run", total_timesteps=160) / "episodes.tsv")["return"]
    assert len(after) > len(before) and (after[: len(before)] == before).all()
    printed = capsys.readouterr().err
    assert not any(word in printed for word in ("afresh", "Ignoring", "anew", "Also saving"))
    assert ("fresh ones" in printed) == ("envpool" in folder)  # which kept no episode's actions
    assert saved("run")["format"] == 3 and np.mean(play(name, "run", episodes=2)) == final_return("run")
    assert np.isfinite(play(name, "run/best.pt", episodes=1))


WHITE = dict(noise_correlation=0, warm_up_correlation=0, norm_obs=False, norm_reward=False, saturation_penalty=0)


@pytest.mark.parametrize(
    ("release", "name", "flags"),
    [
        ("98fdcc2", "ppo_kwng", dict(kwng_state=False, kwng_every="minibatch", separate_critic=False)),
        ("98fdcc2", "td3_uncertainty", WHITE | dict(train_dropout=False, log_covariance=False)),
        ("98fdcc2", "ddpg_replay", WHITE),
        ("43bd143", "td3_uncertainty", dict(saturation_penalty=0, norm_obs=True)),
        ("9863890", "plain_td3", dict(normalize=False)),
        ("9863890", "trpo", dict(clip_reward=None)),
    ],
)
def test_it_goes_on_as_the_algorithm_that_it_was_but_for_corrections(release, name, flags):
    now = saved(resume(name, stored_run(name, "run", release), total_timesteps=112))["args"]
    assert {flag: now[flag] for flag in flags} == flags


def test_a_run_that_died_before_its_first_checkpoint_keeps_its_algorithm():
    Path(stored_run("ddpg_replay", "run"), "checkpoint.pt").unlink()
    assert not saved(resume("ddpg_replay", "run"))["args"]["norm_obs"]


@pytest.mark.parametrize(
    ("folder", "sizes"),
    [
        ("ppo_kl.dials", dict(act_dim=12, choices=(12,))),
        ("ppo_kl.masked", dict(masked=False)),
        ("ppo_kwng.half_open", dict(stretched=False)),
        ("ga_eps.grid", dict(brightest=(255,))),
    ],
)
def test_it_keeps_reading_the_spaces_as_it_learned_to(folder, sizes):
    now = saved(resume(folder.partition(".")[0], stored_run(folder, "run", "9863890"), total_timesteps=128))["sizes"]
    assert {name: now[name] for name in sizes} == sizes


def test_a_cnn_that_learned_on_plain_pixels_goes_on_reading_them():
    folder = train("ppo_kl", "run", {"obs": "image"}, norm_obs=False, total_timesteps=32)
    best, images = (
        torch.load("run/best.pt"),
        np.random.default_rng(0).integers(256, size=(2, *saved(folder)["sizes"]["obs_shape"])),
    )
    best["format"], best["args"]["norm_obs"] = 2, True  # as that format had it, where the flag did nothing
    torch.save(best, "old.pt")
    old, new = (load("ppo_kl").load_agent(path).act(images) for path in ("old.pt", "run/best.pt"))
    assert old.tolist() == new.tolist()


def test_without_a_time_limit_it_is_played_under_the_one_that_it_was_evaluated_under():
    folder = stored_run("trpo", "run", "9863890")
    assert play("trpo", folder, episodes=1, env_kwargs={"length": None, "reward": 1}) == [10_000]


def test_dropping_the_spare_heads_keeps_the_buffer_and_the_snapshots():
    before = saved(stored_run("ddpg_replay.spare_heads", "run", "9863890"))["state"]
    after = upgrade(saved("run"))["state"]
    assert after["buffer"]["rows"].equal(before["buffer"]["rows"][:, [0, 1, 2, 3, 4, 10, 11, 12, 13, 14]])
    old, new = (state["progress"]["actor.snapshots"] for state in (before, after))
    assert new.equal(torch.cat([old[:, : 32 + 72 + 16], old[:, -5:-3]], 1))


def test_a_run_that_had_annealed_to_zero_learns_again(capsys):
    checkpoint = saved(stored_run("td3_uncertainty", "run", "9863890"))
    checkpoint["args"]["anneal_after"] = 48
    for name in ("actor_optimizer", "critic_optimizer"):
        checkpoint["state"][name]["param_groups"][0]["lr"] = 0.0
    torch.save(checkpoint, "run/checkpoint.pt")
    state = saved(resume("td3_uncertainty", "run", total_timesteps=112))["state"]
    assert "no longer anneals" in capsys.readouterr().err
    for weight in ("actor.0.weight", "critics.0.0.weight"):
        assert not state["agent"][weight].equal(checkpoint["state"]["agent"][weight])


def test_a_run_made_with_envpool_goes_on_with_the_default_back_end():
    folder = stored_run("ppo_kwng.envpool", "run", "ba2686e")
    assert saved(resume("ppo_kwng", folder, total_timesteps=112))["args"]["vector"] == "auto"


def test_the_changelogs_flags_bring_back_a_clip_of_rewards_and_a_factorys_time_limit():
    resumed = resume("trpo", stored_run("trpo", "run", "9863890"), total_timesteps=112, clip_reward=10)
    assert saved(resumed)["args"]["clip_reward"] == 10
    train("trpo", "limited", env_id="case_envs:Memory-v0", max_episode_steps=7)
    lengths = table(resume("trpo", "limited", total_timesteps=560, max_episode_steps=0) / "episodes.tsv")["length"]
    assert lengths[0] == 7 and lengths[-1] == 200


def test_a_run_that_was_trained_under_a_wrapper_that_is_now_refused_can_be_fine_tuned(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("common.harness.envs.making._REFUSED", {})
        train("trpo", "source", env_id="case_envs:Clipped-v0")
    assert saved(train("trpo", "run", env_id="case_envs:Clipped-v0", init_from="source"))["step"] == 96


def test_a_flag_that_a_copy_adds_takes_its_value_for_unsaved_runs():
    @dataclasses.dataclass
    class Copy(load("trpo").Args):
        idea: bool = True
        WHEN_UNSAVED = {"idea": False}

    assert not harness.resolve(Copy(resume=str(train("trpo", "run"))), "trpo").idea


@pytest.mark.parametrize("name", SHIPPED)
def test_the_last_releases_flags_are_still_there(name):
    flags = json.loads((ROOT / "tests/fixtures/ba2686e" / name / "args.json").read_text())["args"]
    removed = flags.keys() - dataclasses.asdict(load(name).Args()).keys()
    assert not removed


LOSSES = [("ppo_kwng", "embed"), ("ppo_kwng", "ppo_loss"), ("ppo_kl", "ppo_loss"), ("trpo", "critic_loss")]
LOSSES += [(name, loss) for name in WITH_UNITS for loss in ("critic_loss", "actor_loss")]


@pytest.mark.parametrize(("name", "loss"), LOSSES)
def test_a_loss_may_be_replaced_from_outside(name, loss, monkeypatch):
    calls = spy(monkeypatch, load(name), loss)
    train(name, "run", total_timesteps=32, episodes=0)
    assert len(calls) >= 2

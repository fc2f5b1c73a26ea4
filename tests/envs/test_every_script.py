"""Every script on users' environments: it trains, or it ends with the cause named."""

import numpy as np
import pytest
import torch
from helpers import (
    OFF_POLICY,
    ON_POLICY,
    SCRIPTS,
    each_kind,
    each_script,
    final_return,
    has,
    load,
    one_script,
    play,
    raw_rows,
    saved,
    scalars,
    table,
    train,
    undisturbed,
)

from common.harness.errors import TrainingError, UsageError

USUAL = [
    {"obs": "image", "reward": 1e-30},
    {"obs": "float64", "act": "float64", "length": 1},
    {"constant": True, "reward": 1e9},
    {"length": 1, "constant": True, "reward": 0},
]
CASES = [(name, env) for name in SCRIPTS for env in USUAL]
FLATTENED = [{"obs": "dict"}, {"obs": "tuple"}, {"obs": "discrete", "act": "matrix"}, {"act": "huge"}]  # by the harness
CASES += [("ppo_kl", env) for env in FLATTENED] + [("ga_eps", {"obs": "dict", "act": "matrix"})]
CASES += [(name, {"act": "infinite"}) for name in ON_POLICY]
CASES += [(name, {"act": "discrete"}) for name in ("ppo_kl", "trpo", "ga_eps")]
CASES += [(name, {"act": count}) for name in OFF_POLICY for count in (1, 17)]
BRIEF = dict(total_timesteps=48, eval_every=0, checkpoint_every=0)


def assert_finite_weights(folder):
    weights = [value for value in saved(folder)["state"]["agent"].values() if isinstance(value, torch.Tensor)]
    assert weights and all(weight.isfinite().all() for weight in weights)


@pytest.mark.parametrize(("name", "env"), CASES, ids=str)
def test_it_trains_and_acts(name, env):
    """Toy itself asserts that each action is in its space."""
    assert_finite_weights(train(name, "run", env, **BRIEF))
    agent = load(name).load_agent("run")
    assert np.isfinite(final_return("run"))
    assert np.isfinite(agent.act(np.ones((2, *agent.sizes.obs_shape), np.uint8), stochastic=True)).all()


@each_script
def test_rewards_near_the_limit_of_float32(name):
    if name in OFF_POLICY:
        with pytest.raises(TrainingError, match="non-finite .* at step .*scale the rewards"):
            train(name, "run", {"reward": 1e30}, **{"norm_reward" if has(name, "norm_reward") else "normalize": False})
    else:
        assert_finite_weights(train(name, "run", {"reward": 1e30}, **BRIEF))


@each_kind
@pytest.mark.parametrize("fault", ["observation", "reward"])
def test_a_nan_midway_is_named_with_its_step(name, fault):
    with pytest.raises(TrainingError, match=rf"non-finite {fault} .*step \d+"):
        train(name, "run", {"fault": fault, "length": 7}, total_timesteps=400)
    assert_finite_weights("run")


@each_kind
def test_the_environments_own_exception_comes_through(name):
    with pytest.raises(ZeroDivisionError, match="own bug"):
        train(name, "run", {"fault": "raise"}, total_timesteps=400)
    assert_finite_weights("run")


@each_script
def test_every_episode_is_logged_with_its_own_raw_return(name):
    flags = dict(num_envs=4, num_steps=10) if name in ON_POLICY else dict(num_envs=4)
    flags = dict(num_children=6, survival_bonus=1) if name == "ga_eps" else flags
    episodes = table(train(name, "run", {"reward": 1}, total_timesteps=40, **flags) / "episodes.tsv")
    assert episodes["return"].tolist() == episodes["length"].tolist() == [5] * 8
    assert [value for _, value in scalars("run")["charts/episodic_return"]] == [5] * 8
    assert saved("run")["step"] == 40


@each_kind
def test_evaluation_repeats_and_never_changes_training(name):
    load("toy_envs").hooks["step"] = lambda: torch.rand(1)  # an environment that draws on the global generator
    often, never = train(name, "often", eval_every=16), train(name, "never", eval_every=0)
    torch.testing.assert_close(saved(often)["random"]["cpu"], saved(never)["random"]["cpu"])
    assert table(often / "episodes.tsv")["return"].tolist() == table(never / "episodes.tsv")["return"].tolist()
    assert play(name, often) == play(name, often) == play(name, never)
    assert len(table(never / "eval.tsv")["step"]) == 1


@each_script
def test_actions_use_each_dimensions_own_range(name):
    """The bounds are [−1, 1] and [10, 20]. An unscaled Gaussian would be clipped to 10 at every step."""
    play(
        name, train(name, "run", {"offset": -5}, **BRIEF), episodes=40, stochastic=True, save_trajectories="played.npz"
    )
    first, second = np.load("played.npz")["actions"].T
    assert (second > 10).mean() > 0.3 and (second < 20).mean() > 0.3
    assert name not in ON_POLICY or (first.min(), first.max(), second.min(), second.max()) == (-1, 1, 10, 20)


@one_script
def test_a_failing_evaluation_loses_no_training(name, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("common.harness.runs.run.evaluate", lambda *_: 1 / 0)
        train(name, "run", eval_every=0, checkpoint_every=0)
    assert np.mean(play(name, "run", episodes=2)) == final_return(undisturbed(name))


@one_script
def test_trajectories(name):
    returns = play(name, train(name, "run", {"offset": 1000}), episodes=3, save_trajectories="played.npz")
    data = np.load("played.npz")
    assert data["observations"][:, 0].tolist() == [1000, 1001, 1002, 1003, 1004] * 3
    assert data["episode"].tolist() == [0] * 5 + [1] * 5 + [2] * 5
    assert data["terminated"].tolist() == ([False] * 4 + [True]) * 3 and not data["truncated"].any()
    np.testing.assert_allclose(data["rewards"], np.sin(data["actions"].sum(1)), atol=1e-6)
    np.testing.assert_allclose(data["rewards"].reshape(3, 5).sum(1), returns)
    with pytest.raises(UsageError, match="played.npz exists"):
        play(name, "run", save_trajectories="played.npz")


@pytest.mark.parametrize("name", OFF_POLICY)
@pytest.mark.parametrize("end", ["truncated", "terminated"])
def test_the_buffer_has_the_true_transitions_and_only_a_termination_stops_bootstrapping(name, end):
    """The observation counts steps, in one reused array. No reset is stored, and no final observation is lost."""
    rows = raw_rows(train(name, "run", {"end": end}, **BRIEF | dict(total_timesteps=24)))
    counts, next_counts, terminated = rows[:, 0], rows[:, -4], rows[:, -1]
    assert next_counts[::2].tolist() == [1, 2, 3, 4, 5] * 2 + [1, 2] and (next_counts == counts + 1).all()
    assert (terminated == ((next_counts == 5) & (end == "terminated"))).all()

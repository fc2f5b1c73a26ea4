"""examples/measures.py, which draws an off-policy run from its folder."""

from pathlib import Path

import measures
import numpy as np
import pytest
import torch
from helpers import WITH_UNITS, files, load, raw_rows, spy, stored_run, train

from common.harness import UsageError

pytest.importorskip("matplotlib")


def test_the_area_is_the_share_of_pairs_in_the_right_order():
    assert measures.area_under_roc(np.array([1.0, 2, 4]), np.array([2.0, 5])) == pytest.approx((1 + 0.5 + 3) / 6)


@pytest.mark.parametrize("unit", [1, 1e6])
def test_the_unvisited_states_of_a_ring_are_off_it_in_any_units(unit):
    angles = np.random.uniform(0, 2 * np.pi, 3000)
    seen, unseen = measures.probes(np.column_stack([np.cos(angles), unit * np.sin(angles)]))
    off_seen, off_unseen = (np.abs(np.hypot(*(states / [1, unit]).T) - 1) for states in (seen, unseen))
    assert off_seen.max() < 1e-9 and off_unseen.min() > 1e-4 and len(unseen) > 1500


def test_a_lone_observation_has_no_unvisited_states():
    assert len(measures.probes(np.random.rand(500, 1))[1]) == 0


def test_the_covariance_is_that_of_the_actors_noise():
    ddpg = load("ddpg_replay")
    agent = ddpg.load_agent(train("ddpg_replay", "run")).requires_grad_(False)
    agent.actor.network[-1].bias += 0.7
    obs = torch.randn(1, agent.sizes.obs_dim)
    stds, correlations = measures.covariance(agent, obs)
    z = ddpg.reparameterize(*agent.actor.split(agent.actor(obs)), torch.randn(50_000, 2))
    torch.testing.assert_close(stds[0], z.std(0), rtol=0.02, atol=0)
    torch.testing.assert_close(correlations[0], z.T.corrcoef(), rtol=0, atol=0.02)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("name", WITH_UNITS)
def test_it_draws_the_raw_observations_and_changes_nothing_in_the_run(name, stored, monkeypatch):
    folder = Path(stored_run(name, "run") if stored else train(name, "run"))
    before, pictures = files(folder), spy(monkeypatch, measures, "Picture")
    measures.main(folder, over=(1, 0), out=Path("drawn.png"))
    (visited, _), picture = pictures[0]
    assert files(folder) == before and Path("drawn.png").exists()
    assert picture.visits.sum() == len(visited) and np.array_equal(picture.states[:, 1], picture.x.ravel())
    if not stored:
        np.testing.assert_allclose(visited, raw_rows(folder)[:, : visited.shape[1]])
        assert sum(bool(axes.get_title()) for axes in picture.figure.axes) == 6


@pytest.mark.parametrize(
    ("name", "flags", "options", "cause"),
    [
        ("ppo_kl", {}, {}, "a run of ppo_kl"),
        ("td3_uncertainty", {"uncertainty": False}, {}, "--no-uncertainty"),
        ("ddpg_replay", {}, {"over": (0, 99)}, "--over 0 99"),
        ("ddpg_replay", {"exploration": "gaussian"}, {"out": Path("no/such.png")}, "another --out"),
    ],
)
def test_what_cannot_be_drawn_is_refused_with_the_cause(name, flags, options, cause):
    with pytest.raises(UsageError, match=cause):
        measures.main(train(name, "run", **flags), **options)

import numpy as np
import pytest
import torch

from common.stats import RewardScaler, RunningStats, RunningUnits


def test_uneven_batches_against_numpy():
    data, stats = np.random.default_rng(0).normal(1e6, 3, (200, 4)), RunningStats((4,))
    for batch in np.split(data, [20, 21, 23, 60, 61]):
        stats.update(batch)
    np.testing.assert_allclose([stats.mean, stats.var], [data.mean(0), data.var(0)], rtol=1e-9)
    np.testing.assert_allclose(stats.normalize(data, 2), ((data - data.mean(0)) / data.std(0)).clip(-2, 2), atol=1e-6)


def test_the_running_return_spans_rollouts_and_stops_at_an_episodes_end():
    scaler = RewardScaler(1, 0.5)
    scaler(np.ones((2, 1)), np.array([[False], [False]]))
    scaled = scaler(np.ones((2, 1)), np.array([[True], [False]]))
    np.testing.assert_allclose(scaled, 1 / np.std([1, 1.5, 1.75, 1]), rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_running_units_are_numpys_on_all_the_data_in_any_unit(unit):
    rows = unit * (torch.randn(200, 3) * torch.tensor([1, 4, 0]) + torch.tensor([2, -1, 3]))
    centred, scaled = RunningUnits(3), RunningUnits(3, centred=False)
    for block in rows.split([20, 1, 1, 50, 128]):
        centred.update(block), scaled.update(block)
    data = rows.double().numpy()
    np.testing.assert_allclose(centred(rows)[:, :2], ((data - data.mean(0))[:, :2] / data.std(0)[:2]), atol=1e-5)
    np.testing.assert_allclose(scaled(rows), data / np.sqrt((data**2).mean(0)), atol=1e-5)
    assert not centred(rows)[:, 2].any() and centred(1e3 * rows)[:, 0].max() == 10 < scaled(1e3 * rows).max()


def test_advantages_are_divided_by_a_running_standard_deviation():
    scaler, calm = RewardScaler(1, 0.5), torch.tensor([2.0, 3, 4])
    assert [scaler.standardize(calm).tolist() for _ in range(30)][-1] == [-1, 0, 1]
    assert scaler.standardize(5 * calm)[2] == pytest.approx(5 / (0.95 + 0.05 * 25) ** 0.5)
    assert scaler.standardize(1e6 * calm)[2] == pytest.approx(20**0.5)  # it counts in full, as one rollout of 20
    assert [scaler.standardize(calm)[2] > 0.3 for _ in range(5)] == [False] * 4 + [True]


@pytest.mark.parametrize("constant", [0.1, 1e-9 / 3, 1.7e9 + 0.1])
def test_a_constant_has_no_variance_and_so_the_unit_1(constant):
    stats = RunningStats((1,))
    assert not stats.normalize(np.full((1, 1), constant)).any()
    for count in (3, 7, 11):
        stats.update(np.full((count, 1), constant))
    assert stats.std == 1 and not stats.normalize(np.full((1, 1), constant)).any()


@pytest.mark.parametrize("first", [True, False])
def test_an_outlier_at_most_doubles_a_standard_deviation_even_in_the_first_batch(first):
    data, stats = np.random.default_rng(0).normal(5, 2, (2, 200, 2)), RunningStats((2,))
    data[0 if first else 1, 7, 0] = -99_999
    for batch in data:
        stats.update(batch)
    assert 1.5 < stats.std[0] < 4.4 and abs(stats.mean[0] - 5) < 2.3
    assert (stats.mean[1], stats.std[1]) == pytest.approx((data[..., 1].mean(), data[..., 1].std()))


def test_a_scale_that_really_changes_by_a_million_is_followed_within_two_dozen_updates():
    generator, stats, units = np.random.default_rng(0), RunningStats(), RunningUnits(1, centred=False)
    scaler = RewardScaler(1, 0.5)
    for scale in [1] * 5 + [1e6] * 24:
        batch = scale * generator.normal(size=64)
        stats.update(batch), units.update(batch), scaler.standardize(torch.tensor(batch))
    assert all(3e5 < found < 1.2e6 for found in (stats.std, units.spread, scaler.advantage_var**0.5))


def test_an_outlier_among_constant_rewards_is_forgotten_and_then_bounded():
    units = RunningUnits(1, centred=False)
    for rewards in [[1.0] * 49, [-1e6], [1.0] * 1200]:
        units.update(np.array(rewards))
    assert units(torch.tensor([-1e6, 1])).tolist() == pytest.approx([-50, 1], rel=0.01)

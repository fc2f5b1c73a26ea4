import numpy as np

from common.stats import RewardScaler, RunningStats


def test_uneven_batches_against_numpy():
    data, stats = np.random.default_rng(0).normal(1e6, 3, (200, 4)), RunningStats((4,))
    for batch in np.split(data, [1, 3, 60, 61]):
        stats.update(batch)
    np.testing.assert_allclose([stats.mean, stats.var], [data.mean(0), data.var(0)], rtol=1e-9)
    np.testing.assert_allclose(stats.normalize(data, 2), ((data - data.mean(0)) / data.std(0)).clip(-2, 2), atol=1e-6)


def test_the_running_return_spans_rollouts_and_stops_at_an_episodes_end():
    scaler = RewardScaler(1, 0.5)
    scaler(np.ones((2, 1)), np.array([[False], [False]]))
    scaled = scaler(np.ones((2, 1)), np.array([[True], [False]]))
    np.testing.assert_allclose(scaled, 1 / np.std([1, 1.5, 1.75, 1]), rtol=1e-6)

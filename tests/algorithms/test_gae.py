import pytest
import torch

from common.gae import gae


@pytest.mark.parametrize("lam", [0.0, 0.7, 1.0])
def test_against_a_direct_sum_with_both_endings(lam):
    rewards, values, next_values = torch.randn(3, 30, 4, dtype=torch.float64)
    terminated, truncated = torch.rand(2, 30, 4) < 0.15
    expected = torch.zeros_like(rewards)
    for env in range(4):
        for start in range(30):
            for t in range(start, 30):
                future = 0 if terminated[t, env] else 0.9 * next_values[t, env]
                expected[start, env] += (0.9 * lam) ** (t - start) * (rewards[t, env] + future - values[t, env])
                if terminated[t, env] or truncated[t, env]:
                    break
    torch.testing.assert_close(
        gae(rewards, values, next_values, terminated, terminated | truncated, 0.9, lam), expected
    )


def test_discounting_runs_along_time():
    rewards, zeros, never = (
        torch.tensor([[1.0, 10], [2, 20], [4, 40]]),
        torch.zeros(3, 2),
        torch.zeros(3, 2, dtype=bool),
    )
    assert gae(rewards, zeros, zeros, never, never, 0.5, 1.0).tolist() == [[3, 30], [4, 40], [4, 40]]

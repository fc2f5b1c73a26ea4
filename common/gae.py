"""Generalized advantage estimation (Schulman et al., arXiv 1506.02438)."""

import torch
from torch import Tensor


def gae(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, done: Tensor, gamma: float, lam: float
) -> Tensor:
    """A_t = δ_t + γλ·A_{t+1} with δ_t = r_t + γ·V(s'_t) − V(s_t). Every tensor is (steps, envs).

    Only termination stops the bootstrap from V(s'); either ending (`done`) cuts the recursion. With λ = 1, A + V is
    the plain discounted return, bootstrapped where a time limit or the rollout's end cuts it.
    """
    deltas = rewards + gamma * next_values * ~terminated - values
    decays = gamma * lam * (~done).to(deltas.dtype)
    advantages, decay = deltas.numpy(force=True), decays.numpy(force=True)  # numpy is faster at many small steps
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return torch.as_tensor(advantages, device=deltas.device)

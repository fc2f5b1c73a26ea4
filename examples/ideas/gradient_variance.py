"""How noisy is the policy gradient, with each way of weighting the actions?

    python examples/ideas/gradient_variance.py

The policy stays as it began, and only the critic learns. Then each of many rollouts gives one estimate of the gradient.
"""

import dataclasses

import plain_ppo
import torch
import tyro
from experiment import by_seed, print_header, print_row
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from common import harness
from common.stats import RewardScaler

# The weight of an action: GAE's λ, and whether the critic's value is subtracted
WEIGHTS = {
    "The return that follows": (1.0, False),
    "That return less V(s)": (1.0, True),
    "GAE with λ = 0.8": (0.8, True),
    "GAE with λ = 0": (0.0, True),
}
ARGS = plain_ppo.Args("InvertedPendulum-v4", num_steps=32, env_workers=1)


def fit_critic(agent: plain_ppo.Agent, envs: harness.Envs, scaler: RewardScaler, rollouts: int) -> None:
    optimizer = torch.optim.Adam(agent.critic.parameters(), 1e-3)
    for _ in range(rollouts):
        batch = plain_ppo.collect(agent, envs, scaler, ARGS)
        for _ in range(20):
            optimizer.zero_grad()
            (agent.critic(batch.obs).squeeze(-1) - batch.returns).square().mean().backward()
            optimizer.step()


def policy_gradient(agent: plain_ppo.Agent, batch: plain_ppo.Batch, baseline: bool) -> Tensor:
    """mean(weight·∇log π(a|s)), over the actor's weights."""
    weights = batch.returns - baseline * agent.critic(batch.obs).squeeze(-1).detach()
    objective = (weights * agent.log_prob(batch.obs, batch.actions)).mean()
    return parameters_to_vector(torch.autograd.grad(objective, list(agent.actor.parameters())))


def variances_and_means(seed: int, rollouts: int = 40) -> dict[str, tuple[float, Tensor]]:
    """For each weight, the total variance of one rollout's estimate, and the mean of the estimates."""
    torch.manual_seed(seed)
    found = {}
    with harness.Envs(dataclasses.replace(ARGS, seed=seed), precise=True) as envs:
        agent, scaler = plain_ppo.Agent(envs.sizes, ARGS), RewardScaler(ARGS.num_envs, ARGS.gamma)
        fit_critic(agent, envs, scaler, rollouts)
        for name, (lam, baseline) in WEIGHTS.items():
            batches = [
                plain_ppo.collect(agent, envs, scaler, dataclasses.replace(ARGS, gae_lambda=lam))
                for _ in range(rollouts)
            ]
            gradients = torch.stack([policy_gradient(agent, batch, baseline) for batch in batches])
            found[name] = gradients.var(0).sum().item(), gradients.mean(0)
    return found


def main(seeds: tuple[int, ...] = (1, 2, 3)) -> None:
    torch.set_num_threads(1)
    runs = [variances_and_means(seed) for seed in seeds]
    first, unbiased, *_ = WEIGHTS
    print_header(
        "Weight of an action",
        "Variance, as a share of the first row's",
        "Norm of the mean gradient, as a share of the second row's",
    )
    for name in WEIGHTS:
        shares = [run[name][0] / run[first][0] for run in runs]
        lengths = [(run[name][1].norm() / run[unbiased][1].norm()).item() for run in runs]
        print_row(name, by_seed(shares, ".2f"), by_seed(lengths))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

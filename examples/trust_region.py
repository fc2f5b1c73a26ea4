"""One step of trpo.py on a policy with two weights: the trust region, its quadratic model, and the line search.

    python examples/trust_region.py

The task has one state, and pays −(a − 0.3)². The policy is N(μ, σ²) with θ = (μ, log σ). δ is far larger than in
training, so that the true region and its model differ enough to see.
"""

from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import tyro
from torch import Tensor, nn

import trpo
from common import harness


class TwoWeights(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.theta = nn.Parameter(torch.tensor([0.0, -0.7]))

    def forward(self, obs: Tensor) -> Tensor:
        return self.theta.expand(len(obs), 2)


def main(out: Path = Path("trust_region.png"), max_kl: float = 0.2) -> None:
    torch.manual_seed(1)
    args = trpo.Args(max_kl=max_kl, cg_damping=0.0)
    agent = trpo.Agent(harness.Sizes(obs_shape=(1,), act_dim=1), args)
    agent.actor = nn.Sequential(TwoWeights())
    theta = next(agent.actor.parameters()).detach()

    obs = torch.zeros(2000, 1)
    policy = agent.policy_with(theta, obs)
    actions = trpo.Gaussian.sample(policy)
    rewards = -((actions[:, 0] - 0.3) ** 2)
    no_masks, values, advantages = obs[:, :0], torch.zeros(len(obs)), rewards - rewards.mean()
    batch = trpo.Batch(obs, no_masks, actions, policy, values, advantages, advantages)

    measure = partial(trpo.surrogate_and_kl, agent=agent, batch=batch)
    step, gradient, _ = trpo.natural_step(theta, agent, batch, args)
    accepted, backtracks = trpo.line_search(measure, theta, step, args)
    refused = torch.stack([theta + args.backtrack_factor**n * step for n in range(backtracks)])

    grid = torch.meshgrid(torch.linspace(-0.6, 0.8, 60), torch.linspace(-1.35, -0.05, 60), indexing="xy")
    points = torch.stack(grid, dim=-1).view(-1, 2)
    surrogate, kl = torch.vmap(measure)(points)
    fisher = torch.autograd.functional.hessian(lambda weights: measure(weights)[1], theta)
    modelled_kl = 0.5 * ((points - theta) @ fisher * (points - theta)).sum(1)

    figure, axes = plt.subplots(figsize=(6.6, 6.2), layout="constrained")
    filled = axes.contourf(*grid, surrogate.view(60, 60), levels=14, cmap="Blues", alpha=0.6)
    figure.colorbar(filled, label="the surrogate L(θ)")
    for values, style, label in [(kl, "-", "true KL = δ"), (modelled_kl, "--", "its model: ½ΔθᵀFΔθ = δ")]:
        axes.contour(*grid, values.view(60, 60), levels=[args.max_kl], colors="black", linestyles=style)
        axes.plot([], [], "k" + style, label=label)
    uphill = theta + step.norm() * gradient / gradient.norm()
    axes.plot(*torch.stack([theta, uphill]).T, color="#E69F00", linewidth=2, label="the gradient g")
    axes.plot(*torch.stack([theta, theta + step]).T, color="#009E73", linewidth=2, label="the natural step, along F⁻¹g")
    axes.plot(*theta, "ko", label="the old policy")
    axes.plot(*refused.T, "X", color="#D55E00", markersize=9, label="refused by the line search")
    axes.plot(*accepted, "k*", markersize=13, label="accepted")
    axes.set(xlabel="μ", ylabel="log σ", title="One step of TRPO")
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(out, dpi=90)
    print(f"Drew {out}. The full step is {step.norm():.2f} long.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

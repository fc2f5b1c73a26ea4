"""The two measures of td3_uncertainty.py on a one-dimensional regression, with data in only two stretches.

    python examples/uncertainty_bands.py

The actor is fitted to a curve, without dropout as in the script, and RND's predictors see the same states.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # the scripts, in a clone that is not installed
import td3_uncertainty as td3
from common import harness

STRETCHES = [(-2.5, -1.0), (1.0, 2.0)]


def main(out: Path = Path("uncertainty_bands.png")) -> None:
    torch.manual_seed(1)
    torch.set_num_threads(1)
    args = td3.Args(hidden_size=64, posterior_samples=200)
    agent = td3.Agent(harness.Sizes(obs_shape=(1,), act_dim=1, low=(-1,), high=(1,)), args)
    obs = torch.cat([torch.linspace(low, high, 30) for low, high in STRETCHES])[:, None]
    actions = 0.6 * torch.sin(2 * obs) + 0.04 * torch.randn_like(obs)
    pairs = torch.cat([obs, actions], dim=1)

    optimizer = torch.optim.Adam([weight for weight in agent.parameters() if weight.requires_grad], 2e-3)
    for _ in range(1000):
        fit_loss = (agent.actor(obs) - actions).square().mean()
        imitation_loss, _ = td3.rnd_loss(agent.rnd, obs, pairs)
        td3.descend(optimizer, fit_loss + imitation_loss)

    posterior = td3.Posterior(agent.requires_grad_(False), args)
    posterior.redraw_masks()
    states = torch.linspace(-4.5, 4.5, 400)[:, None]
    samples = posterior(actor=states)["actor"][..., 0]  # (K, states)
    errors = td3.rnd_errors(agent.rnd, states, torch.cat([states, agent.actor(states)], dim=1))

    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(7.5, 5), height_ratios=[2, 1], layout="constrained")
    low, high = samples.quantile(torch.tensor([0.1, 0.9]), dim=0)
    top.fill_between(states[:, 0], low, high, color="#56B4E9", alpha=0.4, label="80% of the dropout samples")
    top.plot(states, agent.actor(states), color="#0072B2", label="the actor")
    top.plot(obs, actions, "k.", label="data")
    top.set(ylabel="action", title="What a network does not know: the data are in the grey stretches")
    top.legend(frameon=False, loc="lower center", ncols=3)
    top.set_ylim(-1.35, 1.05)
    bottom.plot(states, errors[:, 0], color="#D55E00")
    bottom.set(xlabel="state", ylabel="RND error")
    for axes in (top, bottom):
        for stretch in STRETCHES:
            axes.axvspan(*stretch, color="grey", alpha=0.12, linewidth=0)
    figure.savefig(out, dpi=90)
    print(f"Drew {out}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

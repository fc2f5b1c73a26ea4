"""The two measures of td3_uncertainty.py on a one-dimensional regression, with data in only two stretches.

    python examples/uncertainty_bands.py

The actor is fitted to a curve, with dropout and without, and RND's predictors see the same states.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
import tyro

import td3_uncertainty as td3
from common import harness

STRETCHES = [(-2.5, -1.0), (1.0, 2.0)]


def fit(obs: torch.Tensor, actions: torch.Tensor, args: td3.Args) -> td3.Agent:
    torch.manual_seed(1)
    agent = td3.Agent(harness.Sizes(obs_shape=(3,), act_dim=1, low=(-1,), high=(1,)), args)
    pairs = torch.cat([obs, actions], dim=1)
    optimizer = torch.optim.Adam([weight for weight in agent.parameters() if weight.requires_grad], 2e-3)
    for _ in range(1000):
        fit_loss = (td3.with_dropout(agent.actor, obs, agent.dropout) - actions).square().mean()
        imitation_loss, _ = td3.rnd_loss(agent.rnd, obs, pairs)
        optimizer.zero_grad()
        (fit_loss + imitation_loss).backward()
        optimizer.step()
    return agent.requires_grad_(False)


def observed(states: torch.Tensor) -> torch.Tensor:
    """Each state three times over: a mask that dropped a lone input would leave nothing to learn from."""
    return states[:, None].expand(-1, 3)


def main(out: Path = Path("uncertainty_bands.png")) -> None:
    torch.manual_seed(1)
    torch.set_num_threads(1)
    seen = torch.cat([torch.linspace(low, high, 30) for low, high in STRETCHES])
    actions = (0.6 * torch.sin(2 * seen) + 0.04 * torch.randn_like(seen))[:, None]
    states = torch.linspace(-4.5, 4.5, 400)
    obs = observed(states)

    figure, (top, middle, bottom) = plt.subplots(3, sharex=True, figsize=(7.5, 6), layout="constrained")
    for dropout, colour in [(False, "grey"), (True, "#0072B2")]:
        args = td3.Args(hidden_size=64, posterior_samples=500, dropout_rate=0.05, train_dropout=dropout)
        agent = fit(observed(seen), actions, args)
        posterior = td3.Posterior(agent, args)
        posterior.redraw_masks()
        samples = posterior(posterior.snapshot.actor, obs)[..., 0]  # (K, states)
        middle.plot(states, samples.std(0), color=colour, label=f"trained with{'' if dropout else 'out'} dropout")
    errors = td3.rnd_errors(agent.rnd, obs, torch.cat([obs, agent.actor(obs)], dim=1))

    low, high = samples.quantile(torch.tensor([0.1, 0.9]), dim=0)
    top.fill_between(states, low, high, color="#56B4E9", alpha=0.4, label="80% of the dropout samples")
    top.plot(states, agent.actor(obs), color="#0072B2", label="the actor")
    top.plot(seen, actions, "k.", label="data")
    top.set(
        ylabel="action", ylim=(-1.5, 1.05), title="What a network does not know: the data are in the grey stretches"
    )
    top.legend(frameon=False, loc="lower center", ncols=3)
    middle.set(ylabel="standard deviation", ylim=(0, None))
    middle.legend(frameon=False)
    bottom.plot(states, errors[:, 0], color="#D55E00")
    bottom.set(xlabel="state", ylabel="RND error")
    for axes in (top, middle, bottom):
        for stretch in STRETCHES:
            axes.axvspan(*stretch, color="grey", alpha=0.12, linewidth=0)
    figure.savefig(out, dpi=90)
    print(f"Drew {out}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

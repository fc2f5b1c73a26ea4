"""What the heads α and β of ddpg_replay.py do to its exploration, in two action dimensions.

    python examples/covariance_ellipses.py

Each panel has the ellipse of z = μ + D·C·ξ at two standard deviations, and samples of the action tanh(z).
"""

import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import tyro

import ddpg_replay as ddpg

ALPHAS = [(-3.0, -3.0), (-1.0, -3.0)]  # the log-variances, one pair for each row of panels
BETAS = [-0.9, 0.0, 0.5, 0.9]  # the correlation, one for each column


def main(out: Path = Path("covariance_ellipses.png")) -> None:
    torch.manual_seed(1)
    mu = torch.tensor([[0.3, 0.0]])
    noise = torch.randn(300, 2)
    angles = torch.linspace(0, 2 * math.pi, 100)
    circle = 2 * torch.stack([angles.cos(), angles.sin()], dim=1)

    figure, panels = plt.subplots(
        len(ALPHAS), len(BETAS), sharex=True, sharey=True, figsize=(9, 5), layout="constrained"
    )
    for row, alphas in enumerate(ALPHAS):
        for column, correlation in enumerate(BETAS):
            alpha = torch.tensor([alphas])
            beta = torch.tensor([[correlation]])
            actions = ddpg.reparameterize(mu, alpha, beta, noise).tanh()
            ellipse = ddpg.reparameterize(mu, alpha, beta, circle)

            axes = panels[row, column]
            axes.plot([-1, 1, 1, -1, -1], [-1, -1, 1, 1, -1], color="grey", linewidth=0.8, label="the bounds")
            axes.plot(*actions.T, ".", color="#0072B2", markersize=2.5, label="actions, tanh(z)")
            axes.plot(*ellipse.T, color="#D55E00", label="z, at two standard deviations")
            heads = f"α = ({alphas[0]:g}, {alphas[1]:g}), β = {correlation:g}"
            axes.set_title(f"{heads}\nlog det Σ = {ddpg.log_det(alpha, beta).item():.1f}", fontsize=10)
            axes.set_aspect("equal")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False, markerscale=3)
    figure.savefig(out, dpi=90)
    print(f"Drew {out}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

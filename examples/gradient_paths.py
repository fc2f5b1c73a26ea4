"""Three ways downhill for a Gaussian N(μ, σ²) with the weights θ = (μ, log σ), and the estimate of ppo_kwng.py.

    python examples/gradient_paths.py

The loss is the expected cost E[(x − 2)²] = (μ − 2)² + σ², which is least for a sure x = 2. Each direction is the
steepest for its own idea of a step's length: in the weights, in the KL divergence, or in the Wasserstein distance.
The picture has hardly any damping, and steps of equal length. The table shows what the script's damping leaves of it.
"""

from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import tyro
from torch import Tensor

import ppo_kwng

STARTS = [(-2.0, 0.4), (-1.0, 2.5)]  # (μ, σ)


def loss(theta: Tensor) -> Tensor:
    mean, log_std = theta
    return (mean - 2) ** 2 + (2 * log_std).exp()


def ordinary(theta: Tensor, gradient: Tensor) -> Tensor:
    return gradient


def fisher(theta: Tensor, gradient: Tensor) -> Tensor:
    """The Fisher matrix is diag(1/σ², 2)."""
    variance = (2 * theta[1]).exp()
    return torch.stack([gradient[0] * variance, gradient[1] / 2])


def wasserstein(theta: Tensor, gradient: Tensor) -> Tensor:
    """The Wasserstein information matrix is diag(1, σ²)."""
    variance = (2 * theta[1]).exp()
    return torch.stack([gradient[0], gradient[1] / variance])


def estimated(theta: Tensor, gradient: Tensor, damping: float = 1e-5, scale: float = 1) -> Tensor:
    """The same from 500 samples and 32 basis points, with no formula for the matrix. μ is `scale` times its weight."""
    noise = torch.randn(500, 1)

    def behaviour(weights: dict[str, Tensor]) -> Tensor:
        return scale * weights["mean"] + weights["log_std"].exp() * noise

    weights = {"mean": theta[:1], "log_std": theta[1:]}
    jacobian, derivatives = ppo_kwng.kernel_jacobian(behaviour, weights, torch.arange(32), "half")
    args = ppo_kwng.Args(kwng_float64=True)
    metric = ppo_kwng.make_metric(jacobian, derivatives, args)
    direction, _ = ppo_kwng.precondition(gradient, metric, damping)
    return direction


def follow(direction_at: Callable[[Tensor, Tensor], Tensor], start: tuple[float, float]) -> np.ndarray:
    """The points (μ, σ) of a descent in small steps, until the loss is nearly 0."""
    theta = torch.tensor([start[0], np.log(start[1])], dtype=torch.float32)
    path: list[list[float]] = []
    while loss(theta) > 0.01 and len(path) < 2000:
        path.append([theta[0].item(), theta[1].exp().item()])
        direction = direction_at(theta, torch.func.grad(loss)(theta))
        theta = theta - 0.02 * direction / direction.norm()
    return np.array(path)


def loss_after_sgd(damping: float | None, scale: float) -> float:
    """After 50 steps at a rate of 0.05 from the first start, with μ = scale·w. `None` follows the gradient."""
    scales = torch.tensor([scale, 1.0])
    theta = torch.tensor([STARTS[0][0], np.log(STARTS[0][1])], dtype=torch.float32) / scales
    for _ in range(50):
        gradient = scales * torch.func.grad(loss)(scales * theta)
        theta = theta - 0.05 * (gradient if damping is None else estimated(theta, gradient, damping, scale))
    return loss(scales * theta).item()


def main(out: Path = Path("gradient_paths.png")) -> None:
    torch.manual_seed(1)
    figure, axes = plt.subplots(figsize=(7.5, 5.2), layout="constrained")
    means, stds = np.meshgrid(np.linspace(-2.3, 2.6, 100), np.linspace(0, 2.7, 100))
    axes.contour(means, stds, np.hypot(means - 2, stds), levels=10, colors="lightgrey", linewidths=0.8)
    for label, direction_at, colour, style in [
        ("ordinary gradient", ordinary, "#E69F00", "-"),
        ("Fisher natural gradient", fisher, "#009E73", "-"),
        ("Wasserstein natural gradient", wasserstein, "#56B4E9", "-"),
        ("its kernel estimate (KWNG)", estimated, "black", ":"),
    ]:
        for start in STARTS:
            path = follow(direction_at, start)
            axes.plot(*path.T, style, color=colour, linewidth=2.2, label=label if start == STARTS[0] else None)
    axes.plot(*np.transpose(STARTS), "ko")
    axes.plot(2, 0, "k*", markersize=14, clip_on=False)
    axes.set(xlabel="μ", ylabel="σ", aspect="equal", title="From two policies (●) to the best one (★)")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(out, dpi=90)
    print(f"Drew {out}\n\n| Loss after 50 steps | μ = w | μ = 0.01·w |\n|---|---|---|")
    for label, damping in [("Gradient", None), ("KWNG, ε = 1e-8", 1e-8), ("KWNG, ε = 1", 1)]:
        print(f"| {label} | {loss_after_sgd(damping, 1):.4f} | {loss_after_sgd(damping, 0.01):.4f} |")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

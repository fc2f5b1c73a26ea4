"""What does the Wasserstein penalty do to one update, and does its dual estimate the right gradient?

    python examples/ideas/wasserstein_penalty.py

Both tables use the first rollout of a new policy on Hopper-v4, without clipping and without the natural gradient.
"""

import copy
from dataclasses import replace

import torch
import tyro
from experiment import by_seed, print_header, print_row
from torch import Tensor
from torch.nn.utils import parameters_to_vector

import ppo_kwng as kwng
from common import harness
from common.stats import RewardScaler

ARGS = kwng.Args(kwng=False, vector="sync")
EXACT = replace(ARGS, wasserstein="exact")
NO_CLIPPING = torch.tensor(1e3)


def first_rollout(seed: int) -> tuple[kwng.Agent, kwng.Batch]:
    torch.manual_seed(seed)
    with harness.Envs(replace(ARGS, seed=seed), precise=True) as envs:
        agent = kwng.Agent(envs.sizes, ARGS).requires_grad_(False)
        return agent, kwng.collect(agent, envs, RewardScaler(ARGS.num_envs, ARGS.gamma), ARGS)


def updated(agent: kwng.Agent, batch: kwng.Batch, coefficient: float) -> Tensor:
    """The weights θ after the script's update."""
    args = replace(ARGS, wasserstein_coef=coefficient)
    agent, batch = copy.deepcopy((agent, batch))
    theta = parameters_to_vector(agent.parameters())
    optimizers = kwng.make_optimizers(theta, agent, args)
    kwng.learn(agent, theta, optimizers, torch.tensor(1.0), batch, NO_CLIPPING, 0, args)
    return theta


def penalty(theta: Tensor, agent: kwng.Agent, batch: kwng.Batch, args: kwng.Args) -> Tensor:
    mean, std, _ = agent.forward_with(theta, batch.obs)
    noise = torch.randn_like(batch.old_noise)
    return kwng.wasserstein_penalty(mean, std, agent, batch, noise, args, args.dual_steps)[0]


def distance_moved(agent: kwng.Agent, batch: kwng.Batch, coefficient: float) -> float:
    return penalty(updated(agent, batch, coefficient), agent, batch, EXACT).sqrt().item()


def cosine(agent: kwng.Agent, batch: kwng.Batch, dual: kwng.Args, coefficient: float) -> float:
    """Between the dual's gradient and the exact one, where an update with this weight of the penalty ends."""
    theta = updated(agent, batch, coefficient)
    ours = torch.func.grad(penalty)(theta, agent, batch, dual)
    exact = torch.func.grad(penalty)(theta, agent, batch, EXACT)
    return torch.cosine_similarity(ours, exact, dim=0).item()


def slope_in_std(agent: kwng.Agent, batch: kwng.Batch, dual: kwng.Args) -> float:
    """Of the dual in log σ, before the policy has moved. There the exact distance has a slope of 0."""
    gradient = torch.func.grad(penalty)(parameters_to_vector(agent.parameters()), agent, batch, dual)
    return kwng.unflatten(gradient, agent)["log_std"].mean().item()


def main(seeds: tuple[int, ...] = (1, 2, 3)) -> None:
    torch.set_num_threads(1)
    rollouts = [first_rollout(seed) for seed in seeds]
    print_header("Weight of the penalty", "Wasserstein distance that the update moves")
    for coefficient in (0, 0.1, 1, 10):
        print_row(coefficient, by_seed([distance_moved(*rollout, coefficient) for rollout in rollouts]))

    print_header("The dual's noise", "Cosine after a small move", "After a large move", "Derivative in log σ")
    for title, shared_noise in [("Shared", True), ("Independent", False)]:
        dual = replace(ARGS, shared_noise=shared_noise)
        small = [cosine(*rollout, dual, coefficient=10) for rollout in rollouts]
        large = [cosine(*rollout, dual, coefficient=0.1) for rollout in rollouts]
        slopes = [slope_in_std(*rollout, dual) for rollout in rollouts]
        print_row(title, by_seed(small, ".4f"), by_seed(large), by_seed(slopes))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

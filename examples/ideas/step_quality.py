"""For the same change of behaviour, how much more does the natural gradient gain than the gradient?

    python examples/ideas/step_quality.py runs/<a run of ppo_kwng.py>

It collects rollouts with the saved policy. Each of the first 20 gives some directions. A direction's gain is the slope
of PPO's objective along it, for each unit of Wasserstein distance. It is measured twice: on the rollout that gave the
direction, and on 40 fresh ones.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
import tyro
from experiment import print_header, print_row
from torch import Tensor
from torch.nn.utils import parameters_to_vector

import ppo_kwng as kwng
from common import harness
from common.harness.errors import exit_status
from common.harness.runs.checkpoint import load_checkpoint
from common.stats import RewardScaler

DAMPINGS = (1, 0.01)


class Actor:
    """The saved policy as a function of the actor's weights alone."""

    def __init__(self, agent: kwng.Agent) -> None:
        self.agent = agent
        self.theta = parameters_to_vector(agent.parameters())
        self.weights, self.critic = kwng.split_off_critic(self.theta, agent)

    def policy(self, weights: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, std, _ = self.agent.forward_with(torch.cat([weights, self.critic]), obs)
        return mean, std

    def gradient(self, batch: kwng.Batch) -> Tensor:
        def objective(weights: Tensor) -> Tensor:
            log_probs = kwng.log_prob(*self.policy(weights, batch.obs), batch.actions)
            return (log_probs * batch.norm_advantages).mean()

        return torch.func.grad(objective)(self.weights)

    def length(self, direction: Tensor, obs: Tensor) -> Tensor:
        """The Wasserstein distance that a small step along `direction` moves the policy, per unit of that step."""
        small = 1e-3 / direction.norm()
        before, after = self.policy(self.weights, obs), self.policy(self.weights + small * direction, obs)
        return kwng.exact_wasserstein(*after, *before).sqrt() / small


def relative_gains(folder: Path, own: int = 20, fresh: int = 40) -> dict[float, list[float]]:
    """For each damping: its gains on its own rollout and on fresh ones, over the gradient's."""
    saved = harness.resolve(kwng.Args(play=str(folder)), kwng.ALGORITHM)
    args = replace(saved, vector="sync", separate_critic=True)
    actor = Actor(kwng.load_agent(folder).requires_grad_(False))
    scaler = RewardScaler(args.num_envs, args.gamma)
    scaler.load_state_dict(load_checkpoint(folder, kwng.ALGORITHM)["state"]["scaler"])
    torch.manual_seed(args.seed)
    with harness.Envs(args, precise=True) as envs:
        batches = [kwng.collect(actor.agent, envs, scaler, args) for _ in range(own + fresh)]
    states = torch.cat([batch.obs for batch in batches])[::30]
    fresh_gradient = torch.stack([actor.gradient(batch) for batch in batches[own:]]).mean(0)

    gains: dict[float | None, Tensor] = defaultdict(lambda: torch.zeros(2))
    for batch in batches[:own]:
        gradient = actor.gradient(batch)
        draws = kwng.with_noise(torch.randperm(len(batch.obs))[: args.kwng_states], batch)
        metric = kwng.estimate_metrics(actor.theta, actor.agent, batch, draws, args).actor
        assert metric is not None
        for damping in (None, *DAMPINGS):
            direction = gradient if damping is None else kwng.precondition(gradient, metric, damping)[0]
            slopes = torch.stack([gradient, fresh_gradient]) @ direction
            gains[damping] += slopes / actor.length(direction, states)
    return {damping: (gains[damping] / gains[None]).tolist() for damping in DAMPINGS}


def main(folder: tyro.conf.Positional[Path]) -> None:
    torch.set_num_threads(1)
    gains = relative_gains(folder)
    print_header("Natural gradient", "Ratio on its own rollout", "Ratio on fresh rollouts")
    for damping, (own, fresh) in gains.items():
        print_row(f"ε = {damping}", f"{own:.2f}", f"{fresh:.2f}")


if __name__ == "__main__":
    with exit_status():
        tyro.cli(main, description=__doc__)

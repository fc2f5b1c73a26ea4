"""PPO and nothing else: the place to start reading, or to start an on-policy algorithm of your own.

A Gaussian policy collects a rollout, and actions that turned out better than the critic expected are made likelier. The
rollout is reused for many steps, so the ratio of an action's new to its old probability is clipped near 1.
Schulman, Wolski, Dhariwal, Radford and Klimov, Proximal Policy Optimization Algorithms (arXiv 1707.06347).
This script needs the project readable-rl, which `pip install .` installs from its clone.

    python examples/plain_ppo.py --env-id Hopper-v4
    python examples/plain_ppo.py --play runs/<folder>
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common import harness
from common.gae import gae
from common.harness import AtMost, Count, Fraction, NonNegative, Positive
from common.stats import RewardScaler, RunningStats

ALGORITHM = "plain_ppo"


@dataclass
class Args(harness.VectorArgs):
    # PPO
    num_envs: Count = 16
    """environments stepped side by side"""
    num_steps: Count = 128
    """steps of each environment in a rollout"""
    num_minibatches: Count = 8
    """minibatches in an epoch"""
    update_epochs: Count = 10
    """passes over each rollout"""
    gamma: Fraction = 0.99
    """the discount factor"""
    gae_lambda: Fraction = 0.95
    """GAE's λ; 1 gives plain discounted returns"""
    clip_coef: Positive = 0.2
    """how far the probability ratio may leave 1"""
    vf_coef: NonNegative = 0.5
    """c_v, the weight of the value loss"""
    ent_coef: NonNegative = 0.01
    """c_e, the weight of the entropy bonus"""
    learning_rate: Positive = 6e-4
    """Adam's learning rate at the start; it falls linearly to 0"""
    max_grad_norm: Positive = 0.5
    """the bound on the gradient's norm"""
    hidden_size: Annotated[Count, AtMost(16_384)] = 64
    """units in each of the two hidden layers"""

    NETWORK = ("hidden_size",)  # --init-from keeps these flags


def orthogonal(layer: nn.Linear, gain: float) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, outputs: int, output_gain: float, hidden: int) -> nn.Sequential:
    first = orthogonal(nn.Linear(inputs, hidden), math.sqrt(2))
    second = orthogonal(nn.Linear(hidden, hidden), math.sqrt(2))
    last = orthogonal(nn.Linear(hidden, outputs), output_gain)
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), last)


class Agent(nn.Module):
    """A policy N(μ(s), σ²) and a critic V(s). `stretch` takes actions from [−1, 1] to the task's bounds."""

    def __init__(self, sizes: harness.Sizes, args: Args) -> None:
        super().__init__()
        self.sizes = sizes
        self.obs_stats = RunningStats(sizes.obs_shape)
        self.actor = mlp(sizes.obs_dim, sizes.act_dim, 0.01, args.hidden_size)
        self.log_std = nn.Parameter(torch.full((sizes.act_dim,), -0.5))
        self.critic = mlp(sizes.obs_dim, 1, 1.0, args.hidden_size)

    def observe(self, obs: np.ndarray) -> Tensor:
        """Raw observations as the networks read them."""
        return torch.as_tensor(self.obs_stats.normalize(obs), device=self.log_std.device)

    @harness.compilable  # only for speed: torch.compile, with --compile
    def sample(self, obs: Tensor) -> Tensor:
        mean = self.actor(obs)
        return mean + self.log_std.exp() * torch.randn_like(mean)

    def log_prob(self, obs: Tensor, actions: Tensor) -> Tensor:
        """log π(a|s) = Σ (−½·((a − μ(s))/σ)² − log σ − ½·log 2π), summed over the actions' last axis."""
        standardised = (actions - self.actor(obs)) / self.log_std.exp()
        return (-0.5 * standardised**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    @harness.any_batch
    @torch.no_grad()
    def act(self, obs: np.ndarray, stochastic: bool = False) -> np.ndarray:
        inputs = self.observe(obs)
        actions = self.sample(inputs) if stochastic else self.actor(inputs)
        return self.sizes.stretch(actions.cpu().numpy())

    def for_export(self, obs: Tensor) -> Tensor:
        """`act` in tensors alone, before the actions are stretched: what --export writes."""
        return self.actor(self.obs_stats.normalize_tensor(obs))


class Batch(NamedTuple):
    obs: Tensor  # (batch, obs)
    actions: Tensor  # (batch, act)
    old_log_probs: Tensor  # (batch,), under the policy that chose them
    advantages: Tensor  # (batch,), standardised
    returns: Tensor  # (batch,)


@torch.no_grad()
def collect(agent: Agent, envs: harness.Envs, scaler: RewardScaler, args: Args) -> Batch:
    """A rollout: take --num-steps in every environment, and work out how much better than expected each action was."""
    shape = (args.num_steps, args.num_envs)
    device = agent.log_std.device
    obs = torch.zeros(*shape, agent.sizes.obs_dim, device=device)
    actions = torch.zeros(*shape, agent.sizes.act_dim, device=device)
    next_obs = np.zeros(obs.shape, np.float32)  # where each action led, even at an episode's end
    rewards = np.zeros(shape)
    terminated = np.zeros(shape, bool)
    done = np.zeros(shape, bool)  # terminated, or cut off by a time limit

    for t in range(args.num_steps):
        obs[t] = agent.observe(envs.obs)
        actions[t] = agent.sample(obs[t])
        step = envs.step(agent.sizes.stretch(actions[t].cpu().numpy()))
        agent.obs_stats.update(envs.obs)
        next_obs[t] = agent.obs_stats.normalize(step.next_obs)
        rewards[t] = step.reward
        terminated[t] = step.terminated
        done[t] = step.terminated | step.truncated

    values = agent.critic(obs).squeeze(-1)  # (steps, envs)
    advantages = gae(
        rewards=torch.as_tensor(scaler(rewards, done), dtype=torch.float32, device=device),
        values=values,
        next_values=agent.critic(torch.as_tensor(next_obs, device=device)).squeeze(-1),
        terminated=torch.as_tensor(terminated, device=device),
        done=torch.as_tensor(done, device=device),
        gamma=args.gamma,
        lam=args.gae_lambda,
    )
    return Batch(  # from here on, steps and environments are one axis
        obs=obs.flatten(0, 1),
        actions=actions.flatten(0, 1),
        old_log_probs=agent.log_prob(obs, actions).flatten(),
        advantages=scaler.standardize(advantages).flatten(),
        returns=(advantages + values).flatten(),
    )


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """−min(ρA, clip(ρ)·A) + c_v·½(V − R)² − c_e·entropy, averaged over the batch; and a dictionary to log.

    ρ = π(a|s) / π_old(a|s), clipped to 1 ± --clip-coef.
    The entropy is Σ (log σ + ½·log 2πe). What is logged is free: here `losses/approx_kl`, the mean of ρ − 1 − log ρ.
    """
    ratio = (agent.log_prob(batch.obs, batch.actions) - batch.old_log_probs).exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * batch.advantages, clipped_ratio * batch.advantages).mean()
    value_loss = 0.5 * ((agent.critic(batch.obs).squeeze(-1) - batch.returns) ** 2).mean()
    entropy = (agent.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    approx_kl = (ratio - 1 - ratio.log()).mean()
    return loss, {"losses/value_loss": value_loss, "losses/entropy": entropy, "losses/approx_kl": approx_kl}


@harness.compilable
def compute_gradients(agent: Agent, minibatch: Batch, args: Args) -> dict[str, Tensor]:
    loss, logs = ppo_loss(agent, minibatch, args)
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    return {tag: value.detach() for tag, value in logs.items()}


def learn(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args) -> dict[str, Tensor]:
    """The epochs of one rollout, and what the last step logged."""
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(batch.obs), device=batch.obs.device).chunk(args.num_minibatches):
            minibatch = Batch(*[column[rows] for column in batch])
            optimizer.zero_grad()
            logs = compute_gradients(agent, minibatch, args)
            optimizer.step()
    return logs


def train(args: Args) -> Path:
    args = harness.resolve(args, ALGORITHM)  # checks the flags, and fills in a resumed run's
    harness.check_batch(args)
    with harness.Run(args, ALGORITHM) as run, harness.Envs(args, precise=True) as envs:
        if envs.sizes.discrete:
            raise harness.UsageError(f"{args.env_id} has discrete actions, not a Box: use ppo_kl.py")
        agent = Agent(envs.sizes, args).to(run.device)
        optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=harness.can_fuse(run.device))
        scaler = RewardScaler(args.num_envs, args.gamma)
        run.warm_start(agent, scaler)  # --init-from
        run.keep(envs.sizes, agent=agent, optimizer=optimizer, scaler=scaler, envs=envs)  # saved and resumed

        while not run.finished:
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - run.step / args.total_timesteps)
            batch = collect(agent, envs, scaler, args)
            run.advance(len(batch.obs), envs.pop_episodes())
            run.log(learn(agent, optimizer, batch, args))
            run.end_iteration(agent.act)  # evaluate, save, stop on a signal
    return run.folder


def load_agent(folder: str | Path, device: str | torch.device = "cpu") -> Agent:
    return harness.load_agent(Agent, Args, ALGORITHM, folder).to(device)


def play(args: Args) -> list[float]:
    return harness.play_run(load_agent, args, ALGORITHM)


if __name__ == "__main__":
    harness.main(Args, train, play, __doc__)

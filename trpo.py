"""Trust region policy optimization.

Each rollout buys one policy step: the natural gradient F⁻¹g of the surrogate, found by conjugate gradient without ever
forming the Fisher matrix F, and scaled so that the KL divergence from the old policy is δ to second order. A line
search then shortens the step until the true divergence is within δ and the surrogate has improved. Actions may be Box
or Discrete.

Schulman, Levine, Moritz, Jordan and Abbeel, Trust Region Policy Optimization (arXiv 1502.05477).

    python trpo.py --env-id CartPole-v1 --total-timesteps 1e5
    python trpo.py --env-id Hopper-v4
    python trpo.py --play runs/<folder> --capture-video
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from common.checkpoint import load_checkpoint, load_weights
from common.device import can_fuse, compiled, pick_device
from common.env import Sizes
from common.errors import UsageError, exit_status
from common.flags import Count, Fraction, NonNegative, Positive, VectorArgs, parse, resolve, restore
from common.gae import gae
from common.play import play_episodes
from common.run import Run
from common.stats import RewardScaler, RunningStats
from common.vector import Envs

ALGORITHM = "trpo"


@dataclass
class Args(VectorArgs):
    # Rollouts
    num_envs: Count = 16
    """environments stepped side by side"""
    num_steps: Count = 128
    """steps of each environment in a rollout"""
    gamma: Fraction = 0.99
    """the discount factor"""
    gae_lambda: Fraction = 0.95
    """GAE's λ; 1 gives plain discounted returns"""
    norm_obs: bool = True
    """normalise observations by their running mean and spread"""
    clip_obs: Positive = 10.0
    """the bound on a normalised observation"""
    norm_reward: bool = True
    """scale rewards by the spread of the running discounted return"""
    clip_reward: Positive = 10.0
    """the bound on a scaled reward"""

    # Networks
    hidden_size: Count = 64
    """units in each hidden layer"""
    num_layers: Count = 2
    """hidden layers in the actor and in the critic"""
    init_log_std: float = -0.5
    """log σ at the start"""

    # Trust region
    norm_adv: bool = True
    """standardise the advantages of each rollout"""
    max_kl: Positive = 0.01
    """δ, the bound on the mean KL divergence of a step"""
    cg_iterations: Count = 10
    """conjugate gradient iterations"""
    cg_damping: NonNegative = 0.1
    """the multiple of the identity that is added to F"""
    line_search_steps: Count = 10
    """step lengths to try before giving up"""
    backtrack_factor: Fraction = 0.8
    """what a refused step is multiplied by"""

    # Critic
    num_minibatches: Count = 8
    """minibatches in an epoch"""
    update_epochs: Count = 5
    """passes over each rollout"""
    learning_rate: Positive = 1e-3
    """Adam's step size"""
    critic_l2: NonNegative = 0.0
    """the weight of the critic's squared parameters in its loss"""


class Gaussian:
    """N(μ, diag σ²) for Box actions. A policy is a (batch, 2·act) tensor: μ, then log σ."""

    @staticmethod
    def sample(policy: Tensor) -> Tensor:
        mean, log_std = policy.chunk(2, -1)
        return mean + log_std.exp() * torch.randn_like(mean)

    @staticmethod
    def mode(policy: Tensor) -> Tensor:
        return policy.chunk(2, -1)[0]

    @staticmethod
    def log_prob(policy: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = policy.chunk(2, -1)
        return (-0.5 * ((actions - mean) / log_std.exp()) ** 2 - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    @staticmethod
    def entropy(policy: Tensor) -> Tensor:
        return (policy.chunk(2, -1)[1] + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)

    @staticmethod
    def kl(old: Tensor, new: Tensor) -> Tensor:
        (old_mean, old_log_std), (mean, log_std) = old.chunk(2, -1), new.chunk(2, -1)
        spread = ((2 * old_log_std).exp() + (old_mean - mean) ** 2) / (2 * log_std).exp()
        return (log_std - old_log_std + 0.5 * (spread - 1)).sum(-1)


class Categorical:
    """For Discrete actions. A policy is a (batch, act) tensor of logits."""

    @staticmethod
    def sample(policy: Tensor) -> Tensor:
        return (policy - (-torch.rand_like(policy).log()).log()).argmax(-1)  # the Gumbel-max trick: no host sync

    @staticmethod
    def mode(policy: Tensor) -> Tensor:
        return policy.argmax(-1)

    @staticmethod
    def log_prob(policy: Tensor, actions: Tensor) -> Tensor:
        return policy.log_softmax(-1).gather(-1, actions[:, None]).squeeze(-1)

    @staticmethod
    def entropy(policy: Tensor) -> Tensor:
        return -(policy.softmax(-1) * policy.log_softmax(-1)).sum(-1)

    @staticmethod
    def kl(old: Tensor, new: Tensor) -> Tensor:
        return (old.softmax(-1) * (old.log_softmax(-1) - new.log_softmax(-1))).sum(-1)


def mlp(inputs: int, outputs: int, output_gain: float, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in [inputs] + [args.hidden_size] * (args.num_layers - 1):
        layers += [orthogonal(nn.Linear(width, args.hidden_size), math.sqrt(2)), nn.Tanh()]
    return nn.Sequential(*layers, orthogonal(nn.Linear(args.hidden_size, outputs), output_gain))


def orthogonal(layer: nn.Linear, gain: float) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class FreeLogStd(nn.Module):
    """Appends a log σ that is the same in every state."""

    def __init__(self, size: int, start: float) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((size,), start))

    def forward(self, mean: Tensor) -> Tensor:
        return torch.cat([mean, self.log_std.expand_as(mean)], dim=-1)


def unflatten(theta: Tensor, network: nn.Module) -> dict[str, Tensor]:
    """The network's weights by name, as views of one vector θ."""
    shapes = {name: weight.shape for name, weight in network.named_parameters()}
    pieces = theta.split([shape.numel() for shape in shapes.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


class Agent(nn.Module):
    """A policy, a critic V(s), and the statistics of the observations."""

    def __init__(self, sizes: Sizes, args: Args) -> None:
        super().__init__()
        self.sizes, self.norm_obs, self.clip_obs = sizes, args.norm_obs, args.clip_obs
        self.obs_stats = RunningStats(sizes.obs_shape)
        self.distribution = Categorical if sizes.discrete else Gaussian
        self.actor = mlp(sizes.obs_dim, sizes.act_dim, 0.01, args)
        if not sizes.discrete:
            self.actor.append(FreeLogStd(sizes.act_dim, args.init_log_std))
        self.critic = mlp(sizes.obs_dim, 1, 1.0, args)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The policy, (batch, parameters), and V, (batch,)."""
        return self.actor(obs), self.critic(obs).squeeze(-1)

    def policy_with(self, theta: Tensor, obs: Tensor) -> Tensor:
        """The actor as a pure function of its weights in one vector θ, which is what the maths works on."""
        return torch.func.functional_call(self.actor, unflatten(theta, self.actor), obs)

    def observe(self, obs: np.ndarray, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them. Only training lets the statistics `learn`."""
        if self.norm_obs:
            if learn:
                self.obs_stats.update(obs)
            obs = self.obs_stats.normalize(obs, self.clip_obs)
        return torch.as_tensor(obs, dtype=torch.float32, device=next(self.parameters()).device)

    def sample(self, obs: Tensor) -> Tensor:
        return self.distribution.sample(self.actor(obs))

    @torch.no_grad()
    def act(self, obs: np.ndarray, stochastic: bool = False) -> np.ndarray:
        """Actions for a batch of raw observations."""
        policy = self.actor(self.observe(obs))
        actions = self.distribution.sample(policy) if stochastic else self.distribution.mode(policy)
        return self.sizes.stretch(actions.cpu().numpy())


class Batch(NamedTuple):
    obs: Tensor  # (batch, obs)
    actions: Tensor  # (batch, act), or (batch,) if discrete
    old_policy: Tensor  # (batch, parameters), the distribution that the actions were drawn from
    old_values: Tensor  # (batch,)
    advantages: Tensor  # (batch,)


# ---- The trust region step


def surrogate_and_kl(theta: Tensor, agent: Agent, batch: Batch) -> tuple[Tensor, Tensor]:
    """L(θ) = mean(ρA) with ρ = π_θ(a|s) / π_old(a|s), and the mean KL(old‖θ)."""
    policy, distribution = agent.policy_with(theta, batch.obs), agent.distribution
    log_ratio = distribution.log_prob(policy, batch.actions) - distribution.log_prob(batch.old_policy, batch.actions)
    return (log_ratio.exp() * batch.advantages).mean(), distribution.kl(batch.old_policy, policy).mean()


def fisher_product(kl: Tensor, theta: Tensor, damping: float) -> Callable[[Tensor], Tensor]:
    """v -> (F + damping·I)v. F is the Hessian of the KL at the old θ, so Fv = ∇(∇KL·v): one more backward pass."""
    (kl_gradient,) = torch.autograd.grad(kl, theta, create_graph=True)
    return lambda v: torch.autograd.grad(kl_gradient, theta, v, retain_graph=True)[0] + damping * v


def conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    """x with product(x) ≈ target, and the residual's norm. Once it has converged, further iterations stand still."""
    solution, residual, search = torch.zeros_like(target), target, target
    error = residual @ residual
    for _ in range(iterations):
        image = product(search)
        curvature = search @ image
        going = (error > 1e-20) & (curvature > 0)
        length = torch.where(going, error / curvature, 0)
        solution, residual = solution + length * search, residual - length * image
        old_error, error = error, residual @ residual
        search = residual + torch.where(going, error / old_error, 0) * search
    return solution, error.sqrt()


def natural_step(theta: Tensor, agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, Tensor, Tensor]:
    """The full step √(2δ / xᵀFx)·x with Fx = g (F damped), or 0 if there is none; g; and the solver's residual."""
    theta = theta.detach().requires_grad_()
    surrogate, kl = surrogate_and_kl(theta, agent, batch)
    (gradient,) = torch.autograd.grad(surrogate, theta, retain_graph=True)
    product = fisher_product(kl, theta, args.cg_damping)
    direction, residual = conjugate_gradient(product, gradient, args.cg_iterations)
    curvature = direction @ product(direction)
    return torch.where(curvature > 0, (2 * args.max_kl / curvature).sqrt() * direction, 0), gradient, residual


def line_search(
    measure: Callable[[Tensor], tuple[Tensor, Tensor]], theta: Tensor, step: Tensor, args: Args
) -> tuple[Tensor, int]:
    """The first shortened step that improves the surrogate within the KL bound, or θ itself; and the refused trials."""
    start, _ = measure(theta)
    for backtracks in range(args.line_search_steps):
        trial = theta + args.backtrack_factor**backtracks * step
        surrogate, kl = measure(trial)
        if surrogate.isfinite() & (surrogate > start) & (kl <= args.max_kl):  # the update's only wait for the host
            return trial, backtracks
    return theta, args.line_search_steps


def critic_loss(critic: nn.Module, obs: Tensor, returns: Tensor, l2: float) -> Tensor:
    """½·mean(V − R)² + l2·‖weights‖²"""
    loss = 0.5 * ((critic(obs).squeeze(-1) - returns) ** 2).mean()
    return loss + l2 * sum((weight**2).sum() for weight in critic.parameters()) if l2 else loss


# ---- Training


@torch.no_grad()
def collect(agent: Agent, envs: Envs, scale_rewards: RewardScaler, args: Args) -> Batch:
    """Play --num-steps in every environment, then work out the values and advantages in one batch."""
    rollout, steps, seen = [], [], agent.observe(envs.obs)
    for _ in range(args.num_steps):
        action = agent.sample(seen)
        steps.append(envs.step(agent.sizes.stretch(action.cpu().numpy())))
        # Both by the same statistics, or V(s') of this step and V(s) of the next would not cancel in GAE.
        seen_next, led_to = agent.observe(envs.obs, learn=True), agent.observe(steps[-1].next_obs)
        rollout.append((seen, action, led_to))
        seen = seen_next
    obs, actions, next_obs = map(torch.cat, zip(*rollout, strict=True))
    _, rewards, terminated, truncated = map(np.stack, zip(*steps, strict=True))

    on_device = partial(torch.as_tensor, device=obs.device)
    done = terminated | truncated  # (steps, envs), like the rewards
    rewards = scale_rewards(rewards, done) if args.norm_reward else rewards
    policy, values = agent(obs)
    next_values = agent(next_obs)[-1]
    advantages = gae(
        on_device(rewards, dtype=torch.float32),
        values.view(done.shape),
        next_values.view(done.shape),
        on_device(terminated),
        on_device(done),
        args.gamma,
        args.gae_lambda,
    )
    return Batch(obs, actions, policy, values, advantages.flatten())


def update_actor(agent: Agent, batch: Batch, args: Args) -> dict[str, Tensor | float]:
    """One trust region step. Trials are made on θ, so the actor only ever gets weights that have passed."""
    if args.norm_adv:
        standardised = (batch.advantages - batch.advantages.mean()) / (batch.advantages.std() + 1e-8)
        batch = batch._replace(advantages=standardised)
    measure = partial(surrogate_and_kl, agent=agent, batch=batch)
    theta = parameters_to_vector(agent.actor.parameters()).detach()
    step, gradient, residual = natural_step(theta, agent, batch, args)
    new_theta, backtracks = line_search(measure, theta, step, args)
    agent.actor.load_state_dict(unflatten(new_theta, agent.actor))

    (before, _), (after, kl) = measure(theta), measure(new_theta)
    return {
        "losses/policy_loss": -after,
        "losses/entropy": agent.distribution.entropy(batch.old_policy).mean(),
        "losses/kl": kl,
        "trpo/expected_improvement": gradient @ (new_theta - theta),
        "trpo/actual_improvement": after - before,
        "trpo/backtracks": backtracks,
        "trpo/rejected": backtracks == args.line_search_steps,
        "trpo/cg_residual": residual,
    }


def update_critic(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    args: Args,
    critic_loss: Callable[..., Tensor] = critic_loss,  # or compiled
) -> dict[str, Tensor]:
    returns, losses = batch.advantages + batch.old_values, []
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(batch.obs), device=batch.obs.device).chunk(args.num_minibatches):
            loss = critic_loss(agent.critic, batch.obs[rows], returns[rows], args.critic_l2)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    return {"losses/value_loss": torch.stack(losses).mean()}


def describe_batch(steps: int, seconds: float, returns: list[float]) -> dict[str, float]:
    """Only episodes that have ended count as returns."""
    summaries: dict[str, Callable[..., float]] = {"min": min, "mean": np.mean, "max": max, "total": sum}
    described = {f"batch/{name}_return": summary(returns) for name, summary in summaries.items() if returns}
    return described | {"batch/steps": steps, "batch/sampling_seconds": seconds}


def check(args: Args) -> None:
    size = args.num_envs * args.num_steps
    batch = f"the batch of {size} steps (--num-envs × --num-steps)"
    if size % args.num_minibatches or size < 2 * args.num_minibatches:
        raise UsageError(f"--num-minibatches {args.num_minibatches} must divide {batch} into parts of 2 or more")
    if args.total_timesteps < size:
        raise UsageError(f"--total-timesteps {args.total_timesteps} is less than {batch}: raise it")


def train(args: Args) -> Path:
    args = resolve(args, ALGORITHM)
    check(args)
    with Run(args, ALGORITHM) as run, Envs(args) as envs:
        agent = Agent(envs.sizes, args).to(run.device)
        weights = agent.critic.parameters()  # the actor has no optimizer
        optimizer = torch.optim.Adam(weights, args.learning_rate, eps=1e-5, fused=can_fuse(run.device))
        scaler = RewardScaler(args.num_envs, args.gamma, args.clip_reward)
        run.keep(envs.sizes, agent=agent, optimizer=optimizer, scaler=scaler, envs=envs)
        fast_loss = compiled(critic_loss, args.compile)

        while not run.finished:
            started = run.seconds
            batch, episodes = collect(agent, envs, scaler, args), envs.pop_episodes()
            run.advance(len(batch.obs), episodes)
            sampling = describe_batch(len(batch.obs), run.seconds - started, [episode.total for episode in episodes])
            metrics = update_actor(agent, batch, args) | update_critic(agent, optimizer, batch, args, fast_loss)
            run.log(metrics | sampling)
            if run.evaluation_due():
                run.evaluate(agent.act)
            run.save_if_due()
    return run.folder


def load_agent(folder: str | Path, device: str | torch.device = "cpu") -> Agent:
    checkpoint = load_checkpoint(folder, ALGORITHM)
    agent = Agent(Sizes(**checkpoint["sizes"]), restore(Args, checkpoint["args"]))
    load_weights(agent, checkpoint["state"]["agent"])
    return agent.to(device)


def play(args: Args) -> list[float]:
    args = resolve(args, ALGORITHM)
    agent = load_agent(str(args.play), pick_device(args))
    return play_episodes(partial(agent.act, stochastic=args.stochastic), agent.sizes, args)


if __name__ == "__main__":
    with exit_status():
        args = parse(Args, __doc__)
        play(args) if args.play else train(args)

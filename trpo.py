"""Trust region policy optimization.

Each rollout gives one policy step: the natural gradient F⁻¹g of the surrogate, found by conjugate gradient without ever
forming the Fisher matrix F, and scaled so that the KL divergence from the old policy is δ by its quadratic model. A
line search then shortens the step until the true divergence is within δ and the surrogate has improved. Actions may be
continuous or discrete.

Schulman, Levine, Moritz, Jordan and Abbeel, Trust Region Policy Optimization (arXiv 1502.05477).
This script needs the project readable-rl, which `pip install .` installs from its clone.

    python trpo.py --env-id CartPole-v1 --total-timesteps 1e5
    python trpo.py --env-id Hopper-v4
    python trpo.py --play runs/<folder> --capture-video
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from common import harness
from common.gae import gae
from common.harness import AtMost, Count, Fraction, NonNegative, Positive
from common.stats import RewardScaler, RunningStats, explained_variance

ALGORITHM = "trpo"
Named = dict[str, Tensor]  # weights by their names, or what to log by its tags


@dataclass
class Args(harness.VectorArgs):
    # Trust region
    norm_adv: bool = True
    """centre the advantages, and divide them by their running standard deviation"""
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
    """Adam's learning rate"""
    critic_l2: NonNegative = 0.0
    """the weight of the critic's squared parameters in its loss"""

    # Rollouts
    num_envs: Count = 16
    """environments stepped side by side"""
    num_steps: Annotated[Count, AtMost(10_000_000)] = 128
    """steps of each environment in a rollout"""
    gamma: Fraction = 0.99
    """the discount factor"""
    gae_lambda: Fraction = 0.95
    """GAE's λ; 1 gives plain discounted returns"""
    norm_obs: bool = True
    """normalise observations by their running mean and standard deviation"""
    clip_obs: Positive = 10.0
    """the bound on a normalised observation"""
    norm_reward: bool = True
    """scale rewards by the standard deviation of the running discounted return"""
    clip_reward: Positive | None = None
    """a bound on the scaled reward; it hides a rare large one"""

    # Networks
    hidden_size: Annotated[Count, AtMost(16_384)] = 64
    """units in each hidden layer"""
    num_layers: Annotated[Count, AtMost(1_000)] = 2
    """hidden layers in the actor and in the critic"""
    init_log_std: float = -0.5
    """log σ at the start"""

    CHANGEABLE = (*harness.VectorArgs.CHANGEABLE, "clip_reward")  # on a resume
    NETWORK = ("hidden_size", "num_layers", "init_log_std", "norm_obs", "clip_obs")  # --init-from keeps these

    def worth_compiling(self) -> bool:
        """Unless --compile or --no-compile is given, compile where the run has gradient steps enough to repay it."""
        rollouts = self.total_timesteps / (self.num_envs * self.num_steps)
        return rollouts * self.update_epochs * self.num_minibatches > 30_000


# ---- The networks


class Gaussian:
    """N(μ, diag σ²) for Box actions. A policy is a (batch, 2·act) tensor: μ, then log σ."""

    @staticmethod
    def sample(policy: Tensor) -> Tensor:
        mean, log_std = policy.chunk(2, -1)
        return mean + log_std.exp() * torch.randn_like(mean)

    @staticmethod
    def mode(policy: Tensor) -> Tensor:
        mean, _ = policy.chunk(2, -1)
        return mean

    @staticmethod
    def log_prob(policy: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = policy.chunk(2, -1)
        standardised = (actions - mean) / log_std.exp()
        return (-0.5 * standardised**2 - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    @staticmethod
    def entropy(policy: Tensor) -> Tensor:
        _, log_std = policy.chunk(2, -1)
        return (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)

    @staticmethod
    def kl(old: Tensor, new: Tensor) -> Tensor:
        """KL(old‖new) = Σ log(σ/σ_old) + (σ_old² + (μ_old − μ)²)/2σ² − ½"""
        old_mean, old_log_std = old.chunk(2, -1)
        mean, log_std = new.chunk(2, -1)
        squared_distance = (2 * old_log_std).exp() + (old_mean - mean) ** 2
        variance = (2 * log_std).exp()
        return (log_std - old_log_std + 0.5 * (squared_distance / variance - 1)).sum(-1)


class Categorical(nn.Module):
    """One for each part of a discrete action. A policy is a (batch, act) tensor: log-probabilities, part after part."""

    firsts: Tensor  # (parts,), where each part begins

    def __init__(self, sizes: harness.Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.register_buffer("firsts", torch.tensor((0, *sizes.choices[:-1])).cumsum(0), persistent=False)

    def forward(self, logits: Tensor, masks: Tensor | None) -> Tensor:
        """The policy that has these logits. An illegal choice is never drawn."""
        if masks is not None and masks.shape[1]:
            logits = logits.where(masks, harness.ILLEGAL)
        return torch.cat([block.log_softmax(-1).flatten(1) for block in self.sizes.blocks(logits)], dim=1)

    def sample(self, policy: Tensor) -> Tensor:
        """The Gumbel-max trick, for which a GPU need not wait for the host."""
        uniform = torch.rand_like(policy).clamp(min=1e-30)  # a 0 would rule out even the only legal choice
        return self.mode(policy - (-uniform.log()).log())

    def mode(self, policy: Tensor) -> Tensor:
        return torch.cat([block.argmax(-1) for block in self.sizes.blocks(policy)], dim=1)

    def log_prob(self, policy: Tensor, actions: Tensor) -> Tensor:
        return policy.gather(1, self.firsts + actions).sum(-1)

    def entropy(self, policy: Tensor) -> Tensor:
        return -(policy.exp() * policy).sum(-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        """KL(old‖new) = Σ p_old·log(p_old/p)"""
        return (old.exp() * (old - new)).sum(-1)


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return layer


def mlp(inputs: int, outputs: int, output_gain: float, args: Args) -> nn.Sequential:
    network = nn.Sequential()
    for _ in range(args.num_layers):
        network.append(orthogonal(nn.Linear(inputs, args.hidden_size), math.sqrt(2)))
        network.append(nn.Tanh())
        inputs = args.hidden_size
    return network.append(orthogonal(nn.Linear(inputs, outputs), output_gain))


class FreeLogStd(nn.Module):
    """Appends a log σ that is the same in every state."""

    def __init__(self, size: int, start: float) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((size,), start))

    def forward(self, mean: Tensor) -> Tensor:
        return torch.cat([mean, self.log_std.expand_as(mean)], dim=-1)


def unflatten(theta: Tensor, network: nn.Module) -> Named:
    """The network's weights by name, as views of one vector θ."""
    shapes = {name: weight.shape for name, weight in network.named_parameters()}
    pieces = theta.split([shape.numel() for shape in shapes.values()])
    return {name: piece.view(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}


class Agent(nn.Module):
    """A policy, a critic V(s), and the statistics of the observations."""

    def __init__(self, sizes: harness.Sizes, args: Args) -> None:
        super().__init__()
        self.sizes = sizes
        self.norm_obs = args.norm_obs
        self.clip_obs = args.clip_obs
        self.obs_stats = RunningStats(sizes.obs_shape)
        self.distribution = Categorical(sizes) if sizes.discrete else Gaussian()
        self.actor = mlp(sizes.obs_dim, sizes.act_dim, 0.01, args)
        if not sizes.discrete:
            self.actor.append(FreeLogStd(sizes.act_dim, args.init_log_std))
        self.critic = mlp(sizes.obs_dim, 1, 1.0, args)

    def as_policy(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        """The actor's outputs as the distribution takes them."""
        return self.distribution(outputs, masks) if isinstance(self.distribution, Categorical) else outputs

    def forward(self, obs: Tensor, masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The policy, and V, (batch,)."""
        return self.as_policy(self.actor(obs), masks), self.critic(obs).squeeze(-1)

    def policy_with(self, theta: Tensor, obs: Tensor, masks: Tensor | None = None) -> Tensor:
        """The actor as a pure function of its weights in one vector θ, which is what the maths works on."""
        return self.as_policy(torch.func.functional_call(self.actor, unflatten(theta, self.actor), obs), masks)

    def normalize(self, obs: np.ndarray) -> np.ndarray:
        return self.obs_stats.normalize(obs, self.clip_obs) if self.norm_obs else np.asarray(obs, np.float32)

    def observe(self, obs: np.ndarray, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them. Only training lets the statistics `learn`."""
        if learn and self.norm_obs:
            self.obs_stats.update(obs)
        return torch.as_tensor(self.normalize(obs), device=self.actor[0].weight.device)  # type: ignore[arg-type]

    @harness.compilable  # only for speed: torch.compile, with --compile
    def sample(self, obs: Tensor, masks: Tensor) -> Tensor:
        return self.distribution.sample(self.as_policy(self.actor(obs), masks))

    @harness.any_batch
    @torch.no_grad()
    def act(self, obs: np.ndarray, stochastic: bool = False, mask: np.ndarray | None = None) -> np.ndarray:
        """Actions for a batch of raw observations."""
        inputs = self.observe(obs)
        masks = None if mask is None else torch.as_tensor(mask, device=inputs.device)
        policy = self.as_policy(self.actor(inputs), masks)
        actions = self.distribution.sample(policy) if stochastic else self.distribution.mode(policy)
        return self.sizes.stretch(actions.cpu().numpy())

    def for_export(self, obs: Tensor, masks: Tensor | None = None) -> Tensor:
        """`act` in tensors alone, before the actions are stretched to the bounds: what --export writes."""
        inputs = self.obs_stats.normalize_tensor(obs, self.clip_obs) if self.norm_obs else obs
        return self.distribution.mode(self.as_policy(self.actor(inputs), masks))


# ---- Rollouts


class Batch(NamedTuple):
    obs: Tensor  # (batch, obs)
    masks: Tensor  # (batch, act), the legal choices; or (batch, 0)
    actions: Tensor  # (batch, act), or (batch, parts) if discrete
    old_policy: Tensor  # (batch, …), the distribution that the actions were drawn from
    old_values: Tensor  # (batch,)
    advantages: Tensor  # (batch,), so that the return is R = A + V_old
    norm_advantages: Tensor  # (batch,), the policy's A: after --norm-adv


@torch.no_grad()
def collect(agent: Agent, envs: harness.Envs, scaler: RewardScaler, args: Args) -> Batch:
    """A rollout: take --num-steps in every environment, then work out the values and advantages in one batch."""
    shape = (args.num_steps, args.num_envs)
    rewards = np.zeros(shape)
    terminated = np.zeros(shape, bool)
    done = np.zeros(shape, bool)  # terminated, or cut off by a time limit
    next_obs = np.zeros(shape + envs.obs.shape[1:], np.float32)  # where each action led, even at an episode's end
    obs = [agent.observe(envs.obs)]  # these three lists are on the device
    masks = []
    actions = []

    for t in range(args.num_steps):
        masks.append(torch.as_tensor(envs.masks, device=obs[t].device))
        actions.append(agent.sample(obs[t], masks[t]))
        step = envs.step(agent.sizes.stretch(actions[t].cpu().numpy()))
        obs.append(agent.observe(envs.obs, learn=True))
        # Normalise s' just as obs[t + 1] was, or this step's V(s') and the next one's V(s) would not cancel in GAE.
        next_obs[t] = agent.normalize(step.next_obs)
        rewards[t] = step.reward
        terminated[t] = step.terminated
        done[t] = step.terminated | step.truncated

    if args.norm_reward:
        rewards = scaler(rewards, done)
    batch_obs = torch.cat(obs[:-1])  # (steps·envs, obs)
    device = batch_obs.device
    batch_masks = torch.cat(masks)
    policy, values = agent(batch_obs, batch_masks)
    _, next_values = agent(torch.as_tensor(next_obs, device=device).flatten(0, 1), batch_masks)
    advantages = gae(
        rewards=torch.as_tensor(rewards, dtype=torch.float32, device=device),
        values=values.view(shape),
        next_values=next_values.view(shape),
        terminated=torch.as_tensor(terminated, device=device),
        done=torch.as_tensor(done, device=device),
        gamma=args.gamma,
        lam=args.gae_lambda,
    ).flatten()
    norm_advantages = scaler.standardize(advantages) if args.norm_adv else advantages
    return Batch(batch_obs, batch_masks, torch.cat(actions), policy, values, advantages, norm_advantages)


# ---- The actor: one step within the trust region


def surrogate_and_kl(theta: Tensor, agent: Agent, batch: Batch) -> tuple[Tensor, Tensor]:
    """L(θ) = mean(ρA) with ρ = π_θ(a|s) / π_old(a|s), and the mean KL(old‖θ)."""
    distribution = agent.distribution
    policy = agent.policy_with(theta, batch.obs, batch.masks)
    log_prob = distribution.log_prob(policy, batch.actions)
    old_log_prob = distribution.log_prob(batch.old_policy, batch.actions)
    ratio = (log_prob - old_log_prob).exp()
    surrogate = (ratio * batch.norm_advantages).mean()
    kl = distribution.kl(batch.old_policy, policy).mean()
    return surrogate, kl


def fisher_product(kl: Tensor, theta: Tensor, damping: float) -> Callable[[Tensor], Tensor]:
    """v -> (F + damping·I)v. F is the Hessian of the KL at the old θ, so Fv = ∇(∇KL·v): one more backward pass."""
    (kl_gradient,) = torch.autograd.grad(kl, theta, create_graph=True)

    def product(v: Tensor) -> Tensor:
        (fisher_v,) = torch.autograd.grad(kl_gradient, theta, grad_outputs=v, retain_graph=True)
        return fisher_v + damping * v

    return product


def conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    """x with Fx ≈ g, for F = `product` and g = `target`; and the norm of the residual r = g − Fx.

    From x = 0 and p = r = g, repeat: α = rᵀr / pᵀFp, x ← x + αp, r′ = r − αFp, p ← r′ + (r′ᵀr′ / rᵀr)·p, r ← r′.
    It stops moving once rᵀr is under 1e-20, or the curvature pᵀFp is not positive.
    """
    solution = torch.zeros_like(target)
    residual = target  # target − product(solution)
    search = target  # the direction of the next move, which undoes none of the earlier ones
    error = residual @ residual
    for _ in range(iterations):
        multiplied = product(search)
        curvature = search @ multiplied
        # Once it has converged it stands still. A `break` would read a tensor in Python, which stalls a GPU.
        going = (error > 1e-20) & (curvature > 0)
        length = torch.where(going, error / curvature, 0)
        solution = solution + length * search
        residual = residual - length * multiplied
        new_error = residual @ residual
        search = residual + torch.where(going, new_error / error, 0) * search
        error = new_error
    return solution, error.sqrt()


def natural_step(theta: Tensor, agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, Tensor, Tensor]:
    """The full step √(2δ / xᵀFx)·x with Fx = g (F damped), or 0 if there is none; g = ∇L; and the solver's residual."""
    theta = theta.detach().requires_grad_()
    surrogate, kl = surrogate_and_kl(theta, agent, batch)
    (gradient,) = torch.autograd.grad(surrogate, theta, retain_graph=True)
    product = fisher_product(kl, theta, args.cg_damping)
    direction, residual = conjugate_gradient(product, gradient, args.cg_iterations)

    # A step s·x has KL ≈ ½s²·xᵀFx, which we set to δ. The damping counts as curvature, so the KL comes out a bit less.
    curvature = direction @ product(direction)
    scale = (2 * args.max_kl / curvature).sqrt()
    step = torch.where(curvature > 0, scale * direction, 0)
    return step, gradient, residual


def line_search(
    measure: Callable[[Tensor], tuple[Tensor, Tensor]], theta: Tensor, step: Tensor, args: Args
) -> tuple[Tensor, int]:
    """The first shortened step that improves the surrogate within the KL bound, or θ itself; and the refused trials."""
    start, _ = measure(theta)
    for backtracks in range(args.line_search_steps):
        trial = theta + args.backtrack_factor**backtracks * step
        surrogate, kl = measure(trial)
        improved = surrogate.isfinite() & (surrogate > start)
        if improved & (kl <= args.max_kl):  # the one tensor that the update reads in Python
            return trial, backtracks
    return theta, args.line_search_steps


def update_actor(agent: Agent, batch: Batch, args: Args) -> dict[str, Tensor | float]:
    """One trust region step. Trials are made on θ, so the actor only ever gets weights that have passed."""
    measure = partial(surrogate_and_kl, agent=agent, batch=batch)
    theta = parameters_to_vector(agent.actor.parameters()).detach()
    step, gradient, residual = natural_step(theta, agent, batch, args)
    new_theta, backtracks = line_search(measure, theta, step, args)
    agent.actor.load_state_dict(unflatten(new_theta, agent.actor))

    before, _ = measure(theta)
    after, kl = measure(new_theta)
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


# ---- The critic: ordinary regression on the returns


def critic_loss(critic: nn.Module, obs: Tensor, returns: Tensor, l2: float) -> Tensor:
    """½·mean(V − R)² + l2·‖weights‖²"""
    values = critic(obs).squeeze(-1)
    loss = 0.5 * ((values - returns) ** 2).mean()
    if l2:
        loss = loss + l2 * sum((weight**2).sum() for weight in critic.parameters())
    return loss


@harness.compilable
def critic_gradients(critic: nn.Module, obs: Tensor, returns: Tensor, l2: float) -> Tensor:
    loss = critic_loss(critic, obs, returns, l2)
    loss.backward()
    return loss.detach()


def minibatches(batch: Batch, args: Args) -> Iterator[Tensor]:
    for _ in range(args.update_epochs):
        yield from torch.randperm(len(batch.obs), device=batch.obs.device).chunk(args.num_minibatches)


def fit_critic(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args) -> Named:
    returns = batch.advantages + batch.old_values
    losses = []
    for rows in minibatches(batch, args):
        optimizer.zero_grad()
        losses.append(critic_gradients(agent.critic, batch.obs[rows], returns[rows], args.critic_l2))
        optimizer.step()
    return {
        "losses/value_loss": torch.stack(losses).mean(),
        "losses/explained_variance": explained_variance(batch.old_values, returns),
    }


# ---- Diagnostics


def describe_batch(steps: int, seconds: float, returns: list[float]) -> dict[str, float]:
    logs = {"batch/steps": steps, "batch/sampling_seconds": seconds}
    if returns:  # of the episodes that have ended
        logs["batch/min_return"] = min(returns)
        logs["batch/mean_return"] = float(np.mean(returns))
        logs["batch/max_return"] = max(returns)
        logs["batch/total_return"] = sum(returns)
    return logs


# ---- Training


def train(args: Args) -> Path:
    args = harness.resolve(args, ALGORITHM)
    harness.check_batch(args)
    if not args.norm_reward:
        harness.note_idle(args, "with --no-norm-reward", "clip_reward")
    with harness.Run(args, ALGORITHM) as run, harness.Envs(args, precise=True) as envs:
        agent = Agent(envs.sizes, args).to(run.device)
        weights = agent.critic.parameters()  # the actor has no optimizer
        optimizer = torch.optim.Adam(weights, args.learning_rate, eps=1e-5, fused=harness.can_fuse(run.device))
        scaler = RewardScaler(args.num_envs, args.gamma, args.clip_reward)
        run.warm_start(agent, scaler)  # --init-from
        run.keep(envs.sizes, agent=agent, optimizer=optimizer, scaler=scaler, envs=envs)

        while not run.finished:
            started = run.seconds
            batch = collect(agent, envs, scaler, args)
            episodes = envs.pop_episodes()
            run.advance(len(batch.obs), episodes)
            returns = [episode.total for episode in episodes]
            run.log(describe_batch(len(batch.obs), run.seconds - started, returns))
            run.log(update_actor(agent, batch, args))
            run.log(fit_critic(agent, optimizer, batch, args))
            run.end_iteration(agent.act)  # evaluate, save, stop on a signal
    return run.folder


def load_agent(folder: str | Path, device: str | torch.device = "cpu") -> Agent:
    return harness.load_agent(Agent, Args, ALGORITHM, folder).to(device)


def play(args: Args) -> list[float]:
    return harness.play_run(load_agent, args, ALGORITHM)


if __name__ == "__main__":
    harness.main(Args, train, play, __doc__)

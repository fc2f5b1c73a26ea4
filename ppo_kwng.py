"""PPO with a Wasserstein penalty and the kernelized Wasserstein natural gradient (KWNG).

The ordinary gradient measures a step by how far the weights move. Here a step is measured by how far the policy's
behaviour moves, in the Wasserstein distance, and that is done twice. A penalty W in PPO's loss keeps the actions near
those of the policy that collected the batch. And the loss's gradient is multiplied by the inverse of a low-rank kernel
estimate of the Wasserstein information matrix, "the metric", before the optimizer sees it.

Moskovitz, Arbel, Huszar and Gretton, Efficient Wasserstein Natural Gradients for Reinforcement Learning
(arXiv 2010.05380); Arbel, Gretton, Li and Montúfar, Kernelized Wasserstein Natural Gradient (arXiv 1910.09652).
This script needs the project readable-rl, which `pip install .` installs from its clone.

    python ppo_kwng.py --env-id Hopper-v4 --cuda
    python ppo_kwng.py --env-id Hopper-v4 --no-kwng --wasserstein off    # plain PPO
    python ppo_kwng.py --play runs/<folder> --capture-video
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from common import harness
from common.features import RandomFeatures
from common.gae import gae
from common.harness import AtMost, Count, Fraction, NonNegative, Positive, Whole
from common.stats import RewardScaler, RunningStats, explained_variance

ALGORITHM = "ppo_kwng"
Named = dict[str, Tensor]  # weights by their names, or what to log by its tags


@dataclass
class Args(harness.VectorArgs):
    # Natural gradient
    kwng: bool = True
    """follow the Wasserstein natural gradient instead of the gradient"""
    kwng_networks: Literal["both", "actor", "critic"] = "both"
    """the networks whose metric is used; the other's is 0, which leaves its damping and its optimizer as they are"""
    kwng_state: bool = True
    """embed each state with one sampled action; otherwise all M actions and no state"""
    kwng_every: Literal["rollout", "minibatch"] = "rollout"
    """how often the metric is estimated"""
    kwng_states: Count = 256
    """the states that a rollout's metric is estimated from"""
    kwng_basis: Count = 64
    """m, the basis points, and so the rank of the metric; a separate critic's has half as many"""
    kwng_bandwidth: Literal["half", "mean", "sqrt"] = "half"
    """the kernel's h: half the mean squared distance, all of it, or its square root"""
    kwng_float64: bool = False
    """do the linear algebra in float64"""
    kwng_damping: Positive = 1.0
    """ε: directions in which the metric is larger than this are shortened"""
    kwng_damping_shape: Literal["columns", "identity"] = "identity"
    """Δ: the column norms of the whitened Jacobian, or the identity"""
    kwng_adapt_every: Whole = 0
    """gradient steps between adaptations of ε; 0 keeps it fixed"""
    kwng_critic_damping: Positive = 0.05
    """a separate critic's ε"""
    kwng_critic_step: Positive = 0.02
    """the length of a separate critic's steps in its metric, at the start"""

    # Wasserstein penalty
    wasserstein: Literal["dual", "exact", "off"] = "dual"
    """the penalty W: estimated by its random-feature dual, in closed form, or absent"""
    wasserstein_coef: NonNegative = 0.1
    """c_W, the weight of W"""
    num_action_samples: Annotated[Count, AtMost(10_000)] = 4
    """M, the actions sampled in each state"""
    num_features: Annotated[Count, AtMost(100_000)] = 32
    """D, the random features of the dual's test functions"""
    feature_bandwidth: Positive = 1.0
    """the length scale of those features"""
    dual_smoothing: Positive = 1.0
    """γ_W, the entropic smoothing of the dual"""
    dual_steps: Count = 3
    """T, the ascent steps on the test functions before each policy step"""
    dual_learning_rate: Positive = 0.05
    """η, their learning rate"""
    shared_noise: bool = True
    """sample the old and the new policy's actions with the same noise, which removes the dual's pull on σ"""

    # PPO
    num_minibatches: Count = 4
    """minibatches in an epoch"""
    update_epochs: Count = 5
    """passes over each rollout"""
    norm_adv: bool = True
    """centre the advantages, and divide them by their running standard deviation"""
    clip_coef: Positive = 0.3
    """how far the probability ratio may leave 1"""
    anneal_clip: bool = False
    """lower the clip range linearly to 0"""
    clip_vloss: bool = False
    """clip the value's change as well"""
    vf_coef: NonNegative = 0.5
    """c_v, the weight of the value loss"""
    ent_coef: NonNegative = 0.006
    """c_e, the weight of the entropy bonus"""

    # Optimizer
    separate_critic: bool = True
    """give the critic a metric, a clipping and an optimizer of its own; otherwise all weights share one of each"""
    optimizer: Literal["adam", "momentum", "sgd"] = "adam"
    """the optimizer that is handed the direction"""
    learning_rate: Positive = 2e-3
    """its learning rate at the start"""
    critic_learning_rate: Positive = 5e-3
    """a separate critic's learning rate at the start, with --no-kwng"""
    anneal_lr: bool = True
    """lower the learning rates linearly to 0"""
    lr_decay_every: Whole = 0
    """divide the learning rates by --lr-decay-factor after every so many rollouts; 0 never does"""
    lr_decay_factor: Positive = 2.0
    """what they are divided by"""
    max_grad_norm: Positive = 0.5
    """the bound on the direction's norm"""

    # Rollouts
    num_envs: Count = 16
    """environments stepped side by side"""
    num_steps: Annotated[Count, AtMost(10_000_000)] = 128
    """steps of each environment in a rollout"""
    gamma: Fraction = 0.995
    """the discount factor"""
    gae_lambda: Fraction = 0.97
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
    init_log_std: float = -0.6
    """log σ at the start"""

    # The machine
    compile: bool = True
    """compile the update with torch.compile"""

    CHANGEABLE = (*harness.VectorArgs.CHANGEABLE, "clip_reward")  # on a resume
    # What --init-from takes from the run that it starts from
    NETWORK = ("hidden_size", "num_layers", "init_log_std", "norm_obs", "clip_obs", "num_features", "feature_bandwidth")


# ---- The networks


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


def reparameterize(mean: Tensor, std: Tensor, noise: Tensor) -> Tensor:
    """x_j = μ + σ·ξ_j, (batch, samples, act)."""
    return mean[:, None] + std[:, None] * noise


def unflatten(theta: Tensor, network: nn.Module) -> Named:
    """The network's weights by name, as views of one vector θ."""
    shapes = {name: weight.shape for name, weight in network.named_parameters()}
    pieces = theta.split([shape.numel() for shape in shapes.values()])
    return {name: piece.view(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}


class Agent(nn.Module):
    """A diagonal Gaussian policy N(μ(s), σ²), a critic V(s), and the statistics of the observations."""

    def __init__(self, sizes: harness.Sizes, args: Args) -> None:
        super().__init__()
        self.sizes = sizes
        self.norm_obs = args.norm_obs
        self.clip_obs = args.clip_obs
        self.obs_stats = RunningStats(sizes.obs_shape)
        self.actor = mlp(sizes.obs_dim, sizes.act_dim, 0.01, args)
        self.log_std = nn.Parameter(torch.full((sizes.act_dim,), args.init_log_std))
        self.critic = mlp(sizes.obs_dim, 1, 1.0, args)  # keep it last, so that its weights end θ
        self.features = RandomFeatures(sizes.act_dim, args.num_features, args.feature_bandwidth)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean = self.actor(obs)  # (batch, act)
        std = self.log_std.exp().expand_as(mean)  # (batch, act)
        values = self.critic(obs).squeeze(-1)  # (batch,)
        return mean, std, values

    def forward_with(self, theta: Tensor, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`forward` as a pure function of all the weights in one vector θ, which is what the maths works on."""
        return torch.func.functional_call(self, unflatten(theta, self), obs)

    def normalize(self, obs: np.ndarray) -> np.ndarray:
        return self.obs_stats.normalize(obs, self.clip_obs) if self.norm_obs else np.asarray(obs, np.float32)

    def observe(self, obs: np.ndarray, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them. Only training lets the statistics `learn`."""
        if learn and self.norm_obs:
            self.obs_stats.update(obs)
        return torch.as_tensor(self.normalize(obs), device=self.log_std.device)

    @harness.compilable  # only for speed: torch.compile, with --compile
    def sample(self, obs: Tensor) -> Tensor:
        mean = self.actor(obs)
        return mean + self.log_std.exp() * torch.randn_like(mean)

    @harness.any_batch
    @torch.no_grad()
    def act(self, obs: np.ndarray, stochastic: bool = False) -> np.ndarray:
        """Actions for a batch of raw observations."""
        inputs = self.observe(obs)
        actions = self.sample(inputs) if stochastic else self.actor(inputs)
        return self.sizes.stretch(actions.cpu().numpy())

    def for_export(self, obs: Tensor) -> Tensor:
        """`act` in tensors alone, before the actions are stretched to the bounds: what --export writes."""
        inputs = self.obs_stats.normalize_tensor(obs, self.clip_obs) if self.norm_obs else obs
        return self.actor(inputs)


# ---- PPO


class Batch(NamedTuple):
    obs: Tensor  # (batch, obs)
    actions: Tensor  # (batch, act)
    old_mean: Tensor  # (batch, act), of the policy that collected the batch
    old_std: Tensor  # (batch, act)
    old_values: Tensor  # (batch,)
    advantages: Tensor  # (batch,), so that the return is R = A + V_old
    norm_advantages: Tensor  # (batch,), the policy's A: after --norm-adv
    # The rest is for the Wasserstein penalty.
    old_noise: Tensor  # (batch, samples, act), which makes the old policy's actions y for the whole update
    old_features: Tensor  # (batch, samples, features), φ(y)
    beta: Tensor  # (batch, 2, features): each state's own test functions, β₁ and β₂


@torch.no_grad()
def collect(agent: Agent, envs: harness.Envs, scaler: RewardScaler, args: Args) -> Batch:
    """A rollout: take --num-steps in every environment, then work out the values and advantages in one batch."""
    shape = (args.num_steps, args.num_envs)
    rewards = np.zeros(shape)
    terminated = np.zeros(shape, bool)
    done = np.zeros(shape, bool)  # terminated, or cut off by a time limit
    next_obs = np.zeros(shape + envs.obs.shape[1:], np.float32)  # where each action led, even at an episode's end
    obs = [agent.observe(envs.obs)]  # these two lists are on the device
    actions = []

    for t in range(args.num_steps):
        actions.append(agent.sample(obs[t]))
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
    mean, std, values = agent(batch_obs)
    _, _, next_values = agent(torch.as_tensor(next_obs, device=device).flatten(0, 1))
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
    old_noise = torch.randn(len(batch_obs), args.num_action_samples, agent.sizes.act_dim, device=device)
    return Batch(
        obs=batch_obs,
        actions=torch.cat(actions),
        old_mean=mean,
        old_std=std.contiguous(),
        old_values=values,
        advantages=advantages,
        norm_advantages=norm_advantages,
        old_noise=old_noise,
        old_features=agent.features(reparameterize(mean, std, old_noise)),
        beta=torch.zeros(len(batch_obs), 2, args.num_features, device=device),
    )


def log_prob(mean: Tensor, std: Tensor, actions: Tensor) -> Tensor:
    standardised = (actions - mean) / std
    return (-0.5 * standardised**2 - std.log() - 0.5 * math.log(2 * math.pi)).sum(-1)


def ppo_loss(mean: Tensor, std: Tensor, values: Tensor, batch: Batch, clip: Tensor, args: Args) -> tuple[Tensor, Named]:
    """−min(ρA, clip(ρ)·A) + c_v·½(V − R)² − c_e·entropy, with ρ = π(a|s) / π_old(a|s); and what to log."""
    advantages = batch.norm_advantages
    old_log_prob = log_prob(batch.old_mean, batch.old_std, batch.actions)
    log_ratio = log_prob(mean, std, batch.actions) - old_log_prob
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - clip, 1 + clip)
    policy_loss = -torch.min(ratio * advantages, clipped_ratio * advantages).mean()

    returns = batch.advantages + batch.old_values
    errors = (values - returns) ** 2
    if args.clip_vloss:
        clipped_values = values.clamp(batch.old_values - clip, batch.old_values + clip)
        errors = torch.max(errors, (clipped_values - returns) ** 2)
    value_loss = 0.5 * errors.mean()

    entropy = (std.log() + 0.5 * math.log(2 * math.pi * math.e)).sum(-1).mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": ((ratio - 1).abs() > clip).float().mean(),
    }


# ---- The first idea: a Wasserstein penalty W
# `exact_wasserstein` is the idea. The dual (Pacchiano et al., arXiv 1906.04349) estimates the same from samples alone.
# With the default shared noise, both have nearly the same gradient: skip the dual on a first reading.


def exact_wasserstein(mean: Tensor, std: Tensor, old_mean: Tensor, old_std: Tensor) -> Tensor:
    """The squared distance between diagonal Gaussians, ‖Δμ‖² + ‖Δσ‖², averaged over states."""
    return ((mean - old_mean) ** 2 + (std - old_std) ** 2).sum(-1).mean()


def potentials(beta: Tensor, phi: tuple[Tensor, Tensor]) -> Tensor:
    """f₁ + f₂, (batch, samples), for the test functions f₁ = β₁·φ(x_j) and f₂ = β₂·φ(y_j)."""
    phi_x, phi_y = phi  # each (batch, samples, features)
    return (phi_x * beta[:, :1] + phi_y * beta[:, 1:]).sum(-1)


def transport_density(potential: Tensor, cost: Tensor, smoothing: float) -> Tensor:
    """exp((f₁ + f₂ − c)/γ_W) from the sum of the test functions, capped so that one bad ascent step cannot overflow."""
    return ((potential - cost) / smoothing).clamp(max=5).exp()


def dual_wasserstein(beta: Tensor, phi: tuple[Tensor, Tensor], cost: Tensor, smoothing: float) -> Tensor:
    """W = mean[f₁ + f₂ − γ_W·exp((f₁ + f₂ − c)/γ_W)], with the cost c = ‖x_j − y_j‖², (batch, samples).

    Its maximum over β is a transport cost minus γ_W, so W sits near −γ_W. For independent x and y that is the entropic
    cost. For x and y that share their noise it is mean c, which for diagonal Gaussians is the exact squared distance.
    """
    both = potentials(beta, phi)
    return (both - smoothing * transport_density(both, cost, smoothing)).mean()


def dual_ascent(
    beta: Tensor, phi: tuple[Tensor, Tensor], cost: Tensor, smoothing: float, rate: float, steps: int
) -> Tensor:
    """Raise each state's W over its own β: β += η·mean_j[(1 − exp((f₁ + f₂ − c)/γ_W))·φ_j]."""
    for _ in range(steps):
        slack = 1 - transport_density(potentials(beta, phi), cost, smoothing)  # (batch, samples)
        slopes = [(slack[..., None] * features).mean(1) for features in phi]  # for β₁ and β₂
        beta = beta + rate * torch.stack(slopes, dim=1)
    return beta


def wasserstein_penalty(
    mean: Tensor, std: Tensor, agent: Agent, batch: Batch, noise: Tensor, args: Args, dual_steps: int
) -> tuple[Tensor, Tensor]:
    """W between the policy (μ, σ) and the one that collected the batch; and β after its ascent."""
    if args.wasserstein == "exact":
        return exact_wasserstein(mean, std, batch.old_mean, batch.old_std), batch.beta
    x = reparameterize(mean, std, batch.old_noise if args.shared_noise else noise)
    y = reparameterize(batch.old_mean, batch.old_std, batch.old_noise)
    phi = agent.features(x), batch.old_features
    cost = ((x - y) ** 2).sum(-1)
    with torch.no_grad():  # to the policy, β is a constant
        beta = dual_ascent(batch.beta, phi, cost, args.dual_smoothing, args.dual_learning_rate, dual_steps)
    return dual_wasserstein(beta, phi, cost, args.dual_smoothing), beta


class Draws(NamedTuple):
    """Random rows of the batch, and noise for their actions."""

    rows: Tensor  # (minibatch,), in a random order
    noise: Tensor  # (minibatch, samples, act), ξ


def with_noise(rows: Tensor, batch: Batch) -> Draws:
    return Draws(rows, noise=torch.randn_like(batch.old_noise[: len(rows)]))


def objective(
    theta: Tensor, agent: Agent, batch: Batch, draws: Draws, clip: Tensor, args: Args, dual_steps: int
) -> tuple[Tensor, tuple[Tensor, Named]]:
    """On one minibatch: PPO's loss + c_W·W, and beside it (β after its ascent, what to log)."""
    minibatch = Batch(*[column[draws.rows] for column in batch])
    mean, std, values = agent.forward_with(theta, minibatch.obs)
    loss, logs = ppo_loss(mean, std, values, minibatch, clip, args)
    logs["wasserstein/exact"] = exact_wasserstein(mean, std, minibatch.old_mean, minibatch.old_std)

    beta = minibatch.beta
    if args.wasserstein != "off":
        penalty, beta = wasserstein_penalty(mean, std, agent, minibatch, draws.noise, args, dual_steps)
        loss = loss + args.wasserstein_coef * penalty
        logs[f"wasserstein/{args.wasserstein}"] = penalty
    logs["losses/total"] = loss
    return loss, (beta, logs)


# ---- The second idea: the natural gradient (BᵀB + εΔ)⁻¹g, where g is the loss's gradient and BᵀB the metric


def embed(mean: Tensor, std: Tensor, values: Tensor, noise: Tensor, obs: Tensor) -> Tensor:
    """The behaviour in each state, z = (s, x, V(s)), (batch, dim). A step is measured by how far it moves these points.

    Any differentiable function will do. A network that it leaves out follows its ordinary gradient.
    """
    actions = reparameterize(mean, std, noise).flatten(1)
    return torch.cat([obs, actions, values[:, None]], dim=1)


def kernel_derivatives(z: Tensor, coordinates: Tensor, bandwidth: str) -> Tensor:
    """C[a, n] = ∂²k(u_a, z_n)/∂u_i∂z = k·(e_i/h − (u_a − z_n)_i·(u_a − z_n)/h²), (basis, batch, dim).

    The kernel is k(u, z) = exp(−‖u − z‖²/2h). Basis point u_a watches coordinate i = coordinates[a].
    """
    basis = z[: len(coordinates)]  # a random choice, since the rows come shuffled
    offsets = basis[:, None] - z  # (basis, batch, dim)
    distances = (offsets**2).sum(-1, keepdim=True)
    mean_distance = distances.mean()
    h = {"half": mean_distance / 2, "mean": mean_distance, "sqrt": mean_distance.sqrt()}[bandwidth]
    kernel = torch.exp(-distances / (2 * h))

    every_coordinate = torch.arange(z.shape[1], device=z.device)
    unit = (every_coordinate == coordinates[:, None, None]).to(z.dtype)  # e_i, (basis, 1, dim)
    along_unit = (offsets * unit).sum(-1, keepdim=True)
    return kernel * (unit / h - along_unit * offsets / h**2)


def movable_coordinates(behaviour: Callable[[Named], Tensor], weights: Named, z: Tensor, indices: Tensor) -> Tensor:
    """Count `indices` round the coordinates of z that these weights can move.

    A basis point would be wasted on any other, such as the state's. To find them, shift every weight and compare.
    """
    shifted = behaviour({name: weight + 0.1 for name, weight in weights.items()})
    moves = (shifted != z).any(0)
    moving_first = (~moves).int().argsort(stable=True)
    return moving_first[indices % moves.sum().clamp(min=1)]


def kernel_jacobian(
    behaviour: Callable[[Named], Tensor], weights: Named, indices: Tensor, bandwidth: str
) -> tuple[Tensor, Tensor]:
    """J[a] = mean_n C[a, n]·∂z_n/∂weights, (basis, weights), for z = behaviour(weights); and C."""
    # `vjp` runs the function and returns its backward pass, which takes any v shaped like z to v·∂z/∂weights.
    z, backward = torch.func.vjp(behaviour, weights)  # type: ignore[misc]
    coordinates = movable_coordinates(behaviour, weights, z, indices)
    derivatives = kernel_derivatives(z, coordinates, bandwidth)
    # `vmap` runs that backward pass for every basis point's v = C[a]/n, as one batch.
    (jacobians,) = torch.vmap(backward)(derivatives / len(z))
    return torch.cat([jacobian.flatten(1) for jacobian in jacobians.values()], dim=1), derivatives


def whiten(derivatives: Tensor, jacobian: Tensor) -> tuple[Tensor, Tensor]:
    """B = chol(K)⁻¹·J with K = mean_n C[:, n]·C[:, n]ᵀ, so that BᵀB = JᵀK⁻¹J; and whether that worked."""
    flat = derivatives.flatten(1)
    overlaps = flat @ flat.T / derivatives.shape[1]  # K, (basis, basis)
    identity = torch.eye(len(overlaps), dtype=overlaps.dtype, device=overlaps.device)
    jitter = 1e-4 * overlaps.diagonal().mean()
    factor, info = torch.linalg.cholesky_ex(overlaps + jitter * identity)
    # Inverting the small factor and multiplying is faster than solving for every column of J.
    inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
    return inverse @ jacobian, info == 0


class Metric(NamedTuple):
    """BᵀB, which is never formed. With these parts a natural gradient costs two thin products."""

    whitened: Tensor  # (basis, weights), B
    delta: Tensor  # (weights,), the diagonal of Δ
    gram: Tensor  # (basis, basis), BΔ⁻¹Bᵀ
    sound: Tensor  # whether K could be factorised


def make_metric(jacobian: Tensor, derivatives: Tensor, args: Args) -> Metric:
    dtype = torch.float64 if args.kwng_float64 else jacobian.dtype
    whitened, sound = whiten(derivatives.to(dtype), jacobian.to(dtype))
    delta = torch.ones_like(whitened[0])
    if args.kwng_damping_shape == "columns":
        norms = (whitened**2).sum(0).sqrt()
        # A weight that moves no embedding gets the mean: at 0 it would take the whole clipped step.
        delta = torch.where(norms > 0, norms, norms.mean()) + 1e-8
    return Metric(whitened, delta, (whitened / delta) @ whitened.T, sound)


def damped_solve(metric: Metric, gradient: Tensor, damping: Tensor | float) -> tuple[Tensor, Tensor]:
    """(BᵀB + εΔ)⁻¹g = (1/ε)·Δ⁻¹(g − Bᵀ(εI + BΔ⁻¹Bᵀ)⁻¹BΔ⁻¹g), by Woodbury's identity; and whether the solve worked.

    The system is only basis × basis. `torch.linalg.solve_ex` solves it, and its `info` is 0 unless it is singular.
    """
    whitened, delta, gram, _ = metric
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    projected = whitened @ (gradient / delta)[:, None]  # (basis, 1): as matrices, both thin products compile well
    solution, info = torch.linalg.solve_ex(damping * identity + gram, projected)
    removed = (solution.T @ whitened)[0]
    return (gradient - removed) / (damping * delta), info == 0


def precondition(gradient: Tensor, metric: Metric, damping: Tensor | float) -> tuple[Tensor, Tensor]:
    """The natural gradient if it can be trusted, and otherwise g; and whether it could."""
    natural, solved = damped_solve(metric, gradient, damping)
    natural = natural.to(gradient.dtype)  # after --kwng-float64
    downhill = natural @ gradient > 0
    trusted = metric.sound & solved & natural.norm().isfinite() & downhill
    return torch.where(trusted, natural, gradient), trusted


class Metrics(NamedTuple):
    actor: Metric | None = None  # with --no-separate-critic it is for all of θ, and with --no-kwng there is none
    critic: Metric | None = None


def estimate_metrics(theta: Tensor, agent: Agent, batch: Batch, draws: Draws, args: Args) -> Metrics:
    weights = unflatten(theta, agent)
    obs = batch.obs[draws.rows]
    indices = torch.arange(args.kwng_basis, device=obs.device)  # many basis points take the coordinates in turn
    if args.kwng_every == "minibatch":  # and a few draw theirs
        indices = torch.randint_like(indices, 2**31 - 1)

    def behaviour(varied: Named) -> Tensor:
        mean, std, values = torch.func.functional_call(agent, weights | varied, obs)
        if args.kwng_state:
            return embed(mean, std, values, draws.noise[:, :1], obs)
        no_state = obs.new_zeros(len(obs), 0)
        return embed(mean, std, values, draws.noise, no_state)

    def estimate(varied: Named, basis: int, used: bool = True) -> Metric:
        basis = min(basis, len(obs))
        jacobian, derivatives = kernel_jacobian(behaviour, varied, indices[:basis], args.kwng_bandwidth)
        return make_metric(jacobian if used else 0 * jacobian, derivatives, args)

    if not args.separate_critic:  # the authors' single metric
        return Metrics(estimate(weights, args.kwng_basis))
    critic = {name: weight for name, weight in weights.items() if name.startswith("critic.")}
    actor = {name: weight for name, weight in weights.items() if name not in critic}
    for_actor = estimate(actor, args.kwng_basis, used=args.kwng_networks != "critic")
    for_critic = estimate(critic, math.ceil(args.kwng_basis / 2), used=args.kwng_networks != "actor")
    return Metrics(for_actor, for_critic)


def adapt_damping(damping: Tensor, reduction: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
    """Levenberg–Marquardt on the gain 2·(loss before − loss after)/(−g·Δθ): the new ε, and the gain (NaN if uphill)."""
    gain = torch.where(predicted > 0, 2 * reduction / predicted, torch.nan)
    damping = torch.where(gain < 0.25, damping / 0.85, damping)
    damping = torch.where(gain > 0.75, damping * 0.85, damping)
    return damping.clamp(1e-10, 1e5), gain


# ---- The update

Optimizers = dict[str, torch.optim.Optimizer]  # the actor's and the critic's, or one for all of θ


def split_off_critic(vector: Tensor, agent: Agent) -> tuple[Tensor, Tensor]:
    """Views of the actor's part and the critic's part of a vector like θ."""
    critic_size = sum(weight.numel() for weight in agent.critic.parameters())
    return vector[:-critic_size], vector[-critic_size:]


def clip_norm(direction: Tensor, bound: float) -> Tensor:
    return direction * (bound / (direction.norm() + 1e-6)).clamp(max=1)


def unit_length(natural: Tensor, gradient: Tensor) -> Tensor:
    """u = G⁻¹g, scaled to length 1 in the damped metric G. Its squared length there is uᵀGu = u·g."""
    return natural / (natural @ gradient).clamp(min=1e-20).sqrt()


def actor_direction(gradient: Tensor, metric: Metric | None, damping: Tensor, args: Args, logs: Named) -> Tensor:
    """The natural gradient, clipped. This function and the next add to `logs`."""
    if metric is None:
        return clip_norm(gradient, args.max_grad_norm)
    natural, trusted = precondition(gradient, metric, damping)
    logs["kwng/cosine"] = torch.cosine_similarity(natural, gradient, dim=0)
    logs["kwng/fallback_share"] = 1 - trusted.float()
    return clip_norm(natural, args.max_grad_norm)


def critic_direction(gradient: Tensor, metric: Metric | None, args: Args, logs: Named) -> Tensor:
    """The natural gradient, with a length of 1 in its metric."""
    if metric is None:
        return clip_norm(gradient, args.max_grad_norm)
    natural, trusted = precondition(gradient, metric, args.kwng_critic_damping)
    logs["kwng/critic_cosine"] = torch.cosine_similarity(natural, gradient, dim=0)
    logs["kwng/critic_fallback_share"] = 1 - trusted.float()
    return unit_length(natural, gradient)


@harness.compilable
def descent_directions(
    theta: Tensor, agent: Agent, batch: Batch, draws: Draws, clip: Tensor, damping: Tensor, metrics: Metrics, args: Args
) -> tuple[list[Tensor], Tensor, Tensor, Named]:
    """A direction for each optimizer; the loss's gradient g; β after its ascent; and what to log."""
    differentiate = torch.func.grad(objective, has_aux=True)
    gradient, (beta, logs) = differentiate(theta, agent, batch, draws, clip, args, args.dual_steps)
    if args.kwng and args.kwng_every == "minibatch":
        metrics = estimate_metrics(theta, agent, batch, draws, args)
    if not args.separate_critic:  # the authors' way: all of θ is treated as the actor
        return [actor_direction(gradient, metrics.actor, damping, args, logs)], gradient, beta, logs

    actor_gradient, critic_gradient = split_off_critic(gradient, agent)
    for_actor = actor_direction(actor_gradient, metrics.actor, damping, args, logs)
    for_critic = critic_direction(critic_gradient, metrics.critic, args, logs)
    return [for_actor, for_critic], gradient, beta, logs


@harness.compilable
def descend(optimizers: Optimizers, directions: list[Tensor]) -> None:
    """Each optimizer holds one stretch of θ, and takes its direction for the gradient."""
    for optimizer, direction in zip(optimizers.values(), directions, strict=True):
        (weights,) = optimizer.param_groups[0]["params"]
        weights.grad = direction
        optimizer.step()


def draw_minibatches(batch: Batch, args: Args) -> Iterator[Draws]:
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(batch.obs), device=batch.obs.device).chunk(args.num_minibatches):
            yield with_noise(rows, batch)


def adapt(damping: Tensor, reduction: Tensor, predicted: Tensor) -> Named:
    """Change ε in place, and return what to log."""
    new_damping, gain = adapt_damping(damping, reduction, predicted)
    damping.copy_(new_damping)
    return {"kwng/damping": new_damping, "kwng/rho": gain}


def penalty_share(theta: Tensor, gradient: Tensor, agent: Agent, batch: Batch, draws: Draws, args: Args) -> Tensor:
    """‖c_W·∇W‖ / ‖g‖ on one minibatch, over the weights that W depends on."""
    minibatch = Batch(*[column[draws.rows] for column in batch])

    def penalty(theta: Tensor) -> Tensor:
        mean, std, _ = agent.forward_with(theta, minibatch.obs)
        return wasserstein_penalty(mean, std, agent, minibatch, draws.noise, args, dual_steps=0)[0]

    pull = args.wasserstein_coef * torch.func.grad(penalty)(theta)
    return pull.norm() / (gradient * (pull != 0)).norm().clamp(min=1e-12)


def learn(
    agent: Agent,
    theta: Tensor,
    optimizers: Optimizers,
    damping: Tensor,
    batch: Batch,
    clip: Tensor,
    first: int,
    args: Args,
) -> Named:
    """The epochs of one rollout, whose gradient steps count on from `first`.

    No tensor is read in Python, by an `if` or `.item()`, which would stall a GPU.
    The optimizers move θ in place, through their views of it. The agent's own weights follow only at the end.
    """
    metrics = Metrics()
    if args.kwng and args.kwng_every == "rollout":
        rows = torch.randperm(len(batch.obs), device=theta.device)[: args.kwng_states]
        metrics = estimate_metrics(theta, agent, batch, with_noise(rows, batch), args)
    history = defaultdict(list)
    for number, draws in enumerate(draw_minibatches(batch, args), first):
        before = theta.clone()
        directions, gradient, beta, logs = descent_directions(before, agent, batch, draws, clip, damping, metrics, args)
        descend(optimizers, directions)
        batch.beta.index_copy_(0, draws.rows, beta)
        if args.kwng and args.kwng_adapt_every and number % args.kwng_adapt_every == 0:
            loss_after, _ = objective(theta, agent, batch, draws, clip, args, dual_steps=0)
            logs |= adapt(damping, logs["losses/total"] - loss_after, predicted=gradient @ (before - theta))
        for tag, value in logs.items():
            history[tag].append(value)
    agent.load_state_dict(unflatten(theta, agent), strict=False)  # θ holds the weights, not the statistics

    logs = {tag: torch.stack(values).mean() for tag, values in history.items()}
    if "kwng/rho" in history:  # the gain is NaN where a step went uphill; a NaN anywhere else must show
        logs["kwng/rho"] = torch.stack(history["kwng/rho"]).nanmean()
    if args.wasserstein != "off":
        logs["wasserstein/gradient_share"] = penalty_share(before, gradient, agent, batch, draws, args)
    logs["losses/explained_variance"] = explained_variance(batch.old_values, batch.advantages + batch.old_values)
    logs["charts/std"] = batch.old_std.mean()
    return logs


# ---- Training


def make_optimizer(theta: Tensor, rate: float, args: Args) -> torch.optim.Optimizer:
    if args.optimizer == "adam":
        return torch.optim.Adam([theta], rate, eps=1e-5, fused=harness.can_fuse(theta.device))
    momentum = 0.9 if args.optimizer == "momentum" else 0.0
    return torch.optim.SGD([theta], rate, momentum)


def make_optimizers(theta: Tensor, agent: Agent, args: Args) -> Optimizers:
    if not args.separate_critic:
        return {"optimizer": make_optimizer(theta, args.learning_rate, args)}
    actor, critic = split_off_critic(theta, agent)
    if args.kwng:
        # A running average of its unit steps. Adam, which rescales weight by weight, would change their length in the
        # metric. That suits the actor, whose noisy gradient needs Adam and whose steps PPO's clipping bounds.
        for_critic: torch.optim.Optimizer = torch.optim.SGD([critic], args.kwng_critic_step, 0.8, dampening=0.8)
    else:
        for_critic = make_optimizer(critic, args.critic_learning_rate, args)
    return {"optimizer": make_optimizer(actor, args.learning_rate, args), "critic_optimizer": for_critic}


def schedule(step: int, args: Args) -> tuple[float, float]:
    """For the rollout that starts at `step`: the share of each learning rate that is left, and the clip range."""
    remaining = 1 - step / args.total_timesteps
    share = remaining if args.anneal_lr else 1.0
    if args.lr_decay_every:
        rollouts = step // (args.num_envs * args.num_steps)
        share *= args.lr_decay_factor ** -(rollouts // args.lr_decay_every)
    clip_coef = args.clip_coef * remaining if args.anneal_clip else args.clip_coef
    return share, clip_coef


def check(args: Args) -> None:
    """Refuse what cannot run, and name the changed flags that the chosen modes leave idle."""
    harness.check_batch(args)
    states = args.num_envs * args.num_steps // (args.num_minibatches if args.kwng_every == "minibatch" else 1)
    if args.kwng and args.kwng_basis > max(states, Args.kwng_basis):  # the default is just cut to a small batch's size
        raise harness.UsageError(f"--kwng-basis {args.kwng_basis} is more than the metric's {states} states: lower it")
    if args.kwng and args.kwng_every == "rollout" and args.kwng_states < args.kwng_basis:
        raise harness.UsageError(f"--kwng-states {args.kwng_states} cannot hold the --kwng-basis of {args.kwng_basis}")
    if args.kwng_float64 and str(args.device).startswith("mps"):
        raise harness.UsageError("--device mps has no float64: drop --kwng-float64")
    if not args.norm_reward:
        harness.note_idle(args, "with --no-norm-reward", "clip_reward")
    if not args.kwng:
        harness.note_idle(args, "with --no-kwng", "kwng_*")
    elif args.separate_critic and args.vf_coef:  # a weight of 0 does freeze it
        harness.note_idle(args, "on a critic whose steps have --kwng-critic-step", "critic_learning_rate", "vf_coef")
    if not args.separate_critic:
        harness.note_idle(args, "with --no-separate-critic", "*critic_*", "kwng_networks")
    if args.kwng_every == "minibatch":
        harness.note_idle(args, "with --kwng-every minibatch", "kwng_states")
    if args.wasserstein != "dual":
        harness.note_idle(args, "without --wasserstein dual", "dual_*", "*feature*", "shared_noise")
    if args.wasserstein != "dual" and (args.kwng_state or not args.kwng):
        harness.note_idle(args, "without --wasserstein dual or --no-kwng-state", "num_action_samples")
    if args.wasserstein == "off":
        harness.note_idle(args, "with --wasserstein off", "wasserstein_coef")


def train(args: Args) -> Path:
    args = harness.resolve(args, ALGORITHM)
    check(args)
    with harness.Run(args, ALGORITHM) as run, harness.Envs(args, precise=True) as envs:
        if envs.sizes.discrete:
            raise harness.UsageError(f"{args.env_id} has discrete actions, not a Box: use ppo_kl.py or trpo.py")
        agent = Agent(envs.sizes, args).to(run.device)
        agent.requires_grad_(False)  # the gradients are taken through θ
        scaler = RewardScaler(args.num_envs, args.gamma, args.clip_reward)
        run.warm_start(agent, scaler)  # --init-from
        theta = parameters_to_vector(agent.parameters())
        optimizers = make_optimizers(theta, agent, args)
        damping = torch.tensor(args.kwng_damping, device=run.device)
        run.keep(envs.sizes, agent=agent, theta=theta, damping=damping, scaler=scaler, envs=envs, **optimizers)

        while not run.finished:
            theta.copy_(parameters_to_vector(agent.parameters()))  # so that weights put into the agent take effect
            share, clip_coef = schedule(run.step, args)
            for optimizer in optimizers.values():
                optimizer.param_groups[0]["lr"] = share * optimizer.defaults["lr"]
            batch = collect(agent, envs, scaler, args)
            first = run.step // len(batch.obs) * args.update_epochs * args.num_minibatches
            run.advance(len(batch.obs), envs.pop_episodes())
            clip = torch.tensor(clip_coef, device=run.device)  # a tensor, or each new value would compile anew
            logs = learn(agent, theta, optimizers, damping, batch, clip, first, args)
            run.log({**logs, "charts/learning_rate": share * args.learning_rate})
            run.end_iteration(agent.act)  # evaluate, save, stop on a signal
    return run.folder


def load_agent(folder: str | Path, device: str | torch.device = "cpu") -> Agent:
    return harness.load_agent(Agent, Args, ALGORITHM, folder).to(device)


def play(args: Args) -> list[float]:
    return harness.play_run(load_agent, args, ALGORITHM)


if __name__ == "__main__":
    harness.main(Args, train, play, __doc__)

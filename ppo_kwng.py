"""PPO with a Wasserstein penalty and the kernelized Wasserstein natural gradient (KWNG).

The ordinary gradient measures a step by how far the weights move. Here a step is measured by how far the policy's
behaviour moves, in the Wasserstein distance, and that is done twice. A penalty W in PPO's loss keeps the actions near
those of the policy that collected the batch. And the loss's gradient is multiplied by the inverse of a low-rank kernel
estimate of the Wasserstein information matrix before the optimizer sees it.

Moskovitz, Arbel, Huszar and Gretton, Efficient Wasserstein Natural Gradients for Reinforcement Learning
(arXiv 2010.05380); Arbel, Gretton, Li and Montúfar, Kernelized Wasserstein Natural Gradient (arXiv 1910.09652).

    python ppo_kwng.py --env-id Hopper-v4 --cuda
    python ppo_kwng.py --env-id Hopper-v4 --no-kwng --wasserstein off    # plain PPO
    python ppo_kwng.py --play runs/<folder> --capture-video
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from common.checkpoint import load_checkpoint, load_weights
from common.device import can_fuse, compiled, pick_device
from common.env import Sizes
from common.errors import UsageError, exit_status
from common.features import RandomFeatures
from common.flags import Count, Fraction, NonNegative, Positive, VectorArgs, Whole, parse, resolve, restore
from common.gae import gae
from common.play import play_episodes
from common.run import Run
from common.stats import RewardScaler, RunningStats
from common.vector import Envs

ALGORITHM = "ppo_kwng"


@dataclass
class Args(VectorArgs):
    compile: bool = True
    """compile the update with torch.compile"""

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

    # PPO
    num_minibatches: Count = 8
    """minibatches in an epoch"""
    update_epochs: Count = 10
    """passes over each rollout"""
    norm_adv: bool = True
    """standardise the advantages of each minibatch"""
    clip_coef: Positive = 0.2
    """how far the probability ratio may leave 1"""
    anneal_clip: bool = False
    """lower the clip range linearly to 0"""
    clip_vloss: bool = False
    """clip the value's change as well"""
    vf_coef: NonNegative = 0.5
    """the weight of the value loss"""
    ent_coef: NonNegative = 0.01
    """the weight of the entropy bonus"""

    # Optimizer
    optimizer: Literal["adam", "momentum", "sgd"] = "adam"
    """the optimizer that is handed the direction"""
    learning_rate: Positive = 6e-4
    """the step size at the start"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    lr_decay_every: Whole = 0
    """divide the learning rate by --lr-decay-factor after every so many rollouts; 0 never does"""
    lr_decay_factor: Positive = 2.0
    """what the learning rate is divided by"""
    max_grad_norm: Positive = 0.5
    """the bound on the direction's norm"""

    # Wasserstein penalty
    wasserstein: Literal["dual", "exact", "off"] = "dual"
    """the penalty W: estimated by its random-feature dual, in closed form, or absent"""
    wasserstein_coef: NonNegative = 0.01
    """the weight of W"""
    num_action_samples: Count = 4
    """M, the actions sampled in each state, for the dual and for the embedding"""
    num_features: Count = 32
    """D, the random features of the dual's test functions"""
    feature_bandwidth: Positive = 1.0
    """the length scale of those features"""
    dual_smoothing: Positive = 1.0
    """γ_W, the entropic smoothing of the dual"""
    dual_steps: Count = 3
    """T, the ascent steps on the test functions before each policy step"""
    dual_learning_rate: Positive = 0.05
    """η, their step size"""
    shared_noise: bool = True
    """sample the old and the new policy's actions with the same noise, which removes the dual's pull on σ"""

    # Natural gradient
    kwng: bool = True
    """follow the Wasserstein natural gradient instead of the gradient"""
    kwng_basis: Count = 5
    """m, the basis points, and so the rank of the estimated matrix"""
    kwng_bandwidth: Literal["mean", "sqrt"] = "mean"
    """the kernel's h: the mean squared distance, or its square root"""
    kwng_float64: bool = False
    """do the linear algebra in float64"""
    kwng_damping: Positive = 1e-5
    """ε at the start"""
    kwng_damping_shape: Literal["columns", "identity"] = "columns"
    """Δ: the column norms of the whitened Jacobian, or the identity"""
    kwng_adapt_every: Whole = 5
    """gradient steps between adaptations of ε; 0 keeps it fixed"""


def mlp(inputs: int, outputs: int, output_gain: float, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in [inputs] + [args.hidden_size] * (args.num_layers - 1):
        layers += [orthogonal(nn.Linear(width, args.hidden_size), math.sqrt(2)), nn.Tanh()]
    return nn.Sequential(*layers, orthogonal(nn.Linear(args.hidden_size, outputs), output_gain))


def orthogonal(layer: nn.Linear, gain: float) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def unflatten(theta: Tensor, network: nn.Module) -> dict[str, Tensor]:
    """The network's weights by name, as views of one vector θ."""
    shapes = {name: weight.shape for name, weight in network.named_parameters()}
    pieces = theta.split([shape.numel() for shape in shapes.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


class Agent(nn.Module):
    """A diagonal Gaussian policy N(μ(s), σ²), a critic V(s), and the statistics of the observations."""

    def __init__(self, sizes: Sizes, args: Args) -> None:
        super().__init__()
        self.sizes, self.norm_obs, self.clip_obs = sizes, args.norm_obs, args.clip_obs
        self.obs_stats = RunningStats(sizes.obs_shape)
        self.actor = mlp(sizes.obs_dim, sizes.act_dim, 0.01, args)
        self.log_std = nn.Parameter(torch.full((sizes.act_dim,), args.init_log_std))
        self.critic = mlp(sizes.obs_dim, 1, 1.0, args)
        self.features = RandomFeatures(sizes.act_dim, args.num_features, args.feature_bandwidth)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """μ and σ, each (batch, act), and V, (batch,)."""
        mean = self.actor(obs)
        return mean, self.log_std.exp().expand_as(mean), self.critic(obs).squeeze(-1)

    def forward_with(self, theta: Tensor, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`forward` as a pure function of all the weights in one vector θ, which is what the maths works on."""
        return torch.func.functional_call(self, unflatten(theta, self), obs)

    def observe(self, obs: np.ndarray, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them. Only training lets the statistics `learn`."""
        if self.norm_obs:
            if learn:
                self.obs_stats.update(obs)
            obs = self.obs_stats.normalize(obs, self.clip_obs)
        return torch.as_tensor(obs, dtype=torch.float32, device=self.log_std.device)

    def sample(self, obs: Tensor) -> Tensor:
        mean = self.actor(obs)
        return mean + self.log_std.exp() * torch.randn_like(mean)

    @torch.no_grad()
    def act(self, obs: np.ndarray, stochastic: bool = False) -> np.ndarray:
        """Actions for a batch of raw observations."""
        seen = self.observe(obs)
        return self.sizes.stretch((self.sample(seen) if stochastic else self.actor(seen)).cpu().numpy())


class Batch(NamedTuple):
    obs: Tensor  # (batch, obs)
    actions: Tensor  # (batch, act)
    old_mean: Tensor  # (batch, act), of the policy that collected the batch
    old_std: Tensor  # (batch, act)
    old_values: Tensor  # (batch,)
    advantages: Tensor  # (batch,)
    old_noise: Tensor  # (batch, samples, act), which makes the old policy's actions y for the whole update
    old_features: Tensor  # (batch, samples, features), φ(y)
    beta: Tensor  # (batch, 2, features): each state's own test functions β₁ and β₂


class Draws(NamedTuple):
    """The randomness of one gradient step, drawn outside the compiled function."""

    rows: Tensor  # (minibatch,), the rows of the batch
    noise: Tensor  # (minibatch, samples, act), ξ
    coordinates: Tensor  # (basis,), the coordinate i_a of each basis point


# ---- PPO


def log_prob(mean: Tensor, std: Tensor, actions: Tensor) -> Tensor:
    return (-0.5 * ((actions - mean) / std) ** 2 - std.log() - 0.5 * math.log(2 * math.pi)).sum(-1)


def ppo_loss(
    mean: Tensor, std: Tensor, values: Tensor, batch: Batch, clip: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """−min(ρA, clip(ρ)·A) + c_v·½(V − R)² − c_e·entropy, with ρ = π(a|s) / π_old(a|s)."""
    advantages, returns = batch.advantages, batch.advantages + batch.old_values
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    log_ratio = log_prob(mean, std, batch.actions) - log_prob(batch.old_mean, batch.old_std, batch.actions)
    ratio = log_ratio.exp()
    policy_loss = -torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()

    errors = (values - returns) ** 2
    if args.clip_vloss:
        errors = torch.max(errors, (values.clamp(batch.old_values - clip, batch.old_values + clip) - returns) ** 2)
    value_loss = 0.5 * errors.mean()
    entropy = (std.log() + 0.5 * math.log(2 * math.pi * math.e)).sum(-1).mean()
    return policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": ((ratio - 1).abs() > clip).float().mean(),
    }


# ---- The Wasserstein penalty


def reparameterize(mean: Tensor, std: Tensor, noise: Tensor) -> Tensor:
    """x_j = μ + σ·ξ_j, (batch, samples, act)."""
    return mean[:, None] + std[:, None] * noise


def exact_wasserstein(mean: Tensor, std: Tensor, old_mean: Tensor, old_std: Tensor) -> Tensor:
    """The squared distance between diagonal Gaussians, ‖Δμ‖² + ‖Δσ‖², averaged over states."""
    return ((mean - old_mean) ** 2 + (std - old_std) ** 2).sum(-1).mean()


def potentials(beta: Tensor, phi: tuple[Tensor, Tensor]) -> Tensor:
    """f + g, (batch, samples): the test functions f = β₁·φ(x_j) and g = β₂·φ(y_j). `phi` is (φ(x), φ(y))."""
    return (phi[0] * beta[:, :1] + phi[1] * beta[:, 1:]).sum(-1)


def transport_density(f_plus_g: Tensor, cost: Tensor, smoothing: float) -> Tensor:
    """exp((f + g − c)/γ_W), capped so that one bad ascent step cannot overflow."""
    return ((f_plus_g - cost) / smoothing).clamp(max=5).exp()


def dual_wasserstein(beta: Tensor, phi: tuple[Tensor, Tensor], cost: Tensor, smoothing: float) -> Tensor:
    """W = mean[f + g − γ_W·exp((f + g − c)/γ_W)], with the cost c = ‖x_j − y_j‖², (batch, samples).

    Its maximum over β is a transport cost minus γ_W, so W sits near −γ_W. For independent x and y that is the entropic
    cost. For x and y that share their noise it is mean c, which for diagonal Gaussians is the exact squared distance.
    """
    f_plus_g = potentials(beta, phi)
    return (f_plus_g - smoothing * transport_density(f_plus_g, cost, smoothing)).mean()


def dual_ascent(
    beta: Tensor, phi: tuple[Tensor, Tensor], cost: Tensor, smoothing: float, rate: float, steps: int
) -> Tensor:
    """Raise each state's W over its own β: β += η·mean_j[(1 − exp((f + g − c)/γ_W))·φ_j]."""
    for _ in range(steps):
        weights = 1 - transport_density(potentials(beta, phi), cost, smoothing)  # (batch, samples)
        beta = beta + rate * torch.stack([(weights[..., None] * side).mean(1) for side in phi], dim=1)
    return beta


# ---- The natural gradient


def embed(mean: Tensor, std: Tensor, values: Tensor, noise: Tensor) -> Tensor:
    """The behaviour in each state, z = (x_1, …, x_M, V(s)). Steps are measured by how far they move these points."""
    return torch.cat([reparameterize(mean, std, noise).flatten(1), values[:, None]], dim=1)


def kernel_derivatives(z: Tensor, coordinates: Tensor, bandwidth: str) -> Tensor:
    """C[a, n] = ∂²k(u_a, z_n)/∂u_{i_a}∂z = k·(e_{i_a}/h − (u_a − z_n)_{i_a}·(u_a − z_n)/h²), (basis, batch, dim).

    The kernel is k(u, z) = exp(−‖u − z‖²/2h), and the basis points u_a are the first embeddings: rows come shuffled.
    """
    offsets = z[: len(coordinates), None] - z  # (basis, batch, dim)
    distances = (offsets**2).sum(-1, keepdim=True)
    h = distances.mean() if bandwidth == "mean" else distances.mean().sqrt()
    unit = (torch.arange(z.shape[1], device=z.device) == coordinates[:, None, None]).to(z.dtype)  # e_{i_a}
    along_unit = (offsets * unit).sum(-1, keepdim=True)
    return torch.exp(-distances / (2 * h)) * (unit / h - along_unit * offsets / h**2)


def whiten(derivatives: Tensor, jacobian: Tensor) -> tuple[Tensor, Tensor]:
    """B = chol(K)⁻¹·J with K = mean_n C[:, n]·C[:, n]ᵀ, and whether that worked. BᵀB ≈ the information matrix."""
    gram = derivatives.flatten(1) @ derivatives.flatten(1).T / derivatives.shape[1]
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    factor, info = torch.linalg.cholesky_ex(gram + 1e-4 * gram.diagonal().mean() * identity)
    # Inverting the tiny factor and multiplying is faster than solving for every column of J.
    return torch.linalg.solve_triangular(factor, identity, upper=False) @ jacobian, info == 0


def woodbury(whitened: Tensor, gradient: Tensor, damping: Tensor, shape: str) -> tuple[Tensor, Tensor]:
    """(BᵀB + εΔ)⁻¹g = (1/ε)·Δ⁻¹(g − Bᵀ(εI + BΔ⁻¹Bᵀ)⁻¹BΔ⁻¹g), and whether that worked. Only m×m is solved."""
    delta = (whitened**2).sum(0).sqrt() + 1e-8 if shape == "columns" else torch.ones_like(gradient)
    scaled = whitened / delta  # BΔ⁻¹, (basis, weights)
    identity = torch.eye(len(whitened), dtype=gradient.dtype, device=gradient.device)
    solution, info = torch.linalg.solve_ex(damping * identity + scaled @ whitened.T, scaled @ gradient)
    return (gradient - solution @ whitened) / (damping * delta), info == 0


def natural_direction(
    gradient: Tensor, jacobian: Tensor, derivatives: Tensor, damping: Tensor, args: Args
) -> tuple[Tensor, Tensor]:
    """The natural gradient if it can be trusted, and otherwise g; and whether it could."""
    dtype = torch.float64 if args.kwng_float64 else gradient.dtype
    whitened, factorised = whiten(derivatives.to(dtype), jacobian.to(dtype))
    natural, solved = woodbury(whitened, gradient.to(dtype), damping.to(dtype), args.kwng_damping_shape)
    natural = natural.to(gradient.dtype)
    trusted = factorised & solved & natural.norm().isfinite() & (natural @ gradient > 0)
    return torch.where(trusted, natural, gradient), trusted


def adapt_damping(damping: Tensor, reduction: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
    """Levenberg–Marquardt on ρ = 2·(loss before − loss after)/(−g·Δθ): the new ε, and ρ (NaN if uphill)."""
    rho = torch.where(predicted > 0, 2 * reduction / predicted, torch.nan)
    damping = torch.where(rho < 0.25, damping / 0.85, torch.where(rho > 0.75, 0.85 * damping, damping))
    return damping.clamp(1e-10, 1e5), rho


# ---- One gradient step

Descent = tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]


def objective(
    theta: Tensor, agent: Agent, batch: Batch, draws: Draws, clip: Tensor, args: Args, dual_steps: int
) -> tuple[Tensor, tuple[Tensor, dict[str, Tensor]]]:
    """On one minibatch: the loss, and (β after its ascent, the metrics)."""
    batch = Batch(*[column[draws.rows] for column in batch])
    mean, std, values = agent.forward_with(theta, batch.obs)
    loss, metrics = ppo_loss(mean, std, values, batch, clip, args)

    beta = batch.beta
    metrics["wasserstein/exact"] = exact_wasserstein(mean, std, batch.old_mean, batch.old_std)
    if args.wasserstein == "dual":
        x = reparameterize(mean, std, batch.old_noise if args.shared_noise else draws.noise)
        y = reparameterize(batch.old_mean, batch.old_std, batch.old_noise)
        phi, cost = (agent.features(x), batch.old_features), ((x - y) ** 2).sum(-1)
        with torch.no_grad():
            beta = dual_ascent(beta, phi, cost, args.dual_smoothing, args.dual_learning_rate, dual_steps)
        metrics["wasserstein/dual"] = dual_wasserstein(beta, phi, cost, args.dual_smoothing)
    if args.wasserstein != "off":
        loss = loss + args.wasserstein_coef * metrics[f"wasserstein/{args.wasserstein}"]
    return loss, (beta, metrics | {"losses/total": loss})


def descent_direction(
    theta: Tensor, agent: Agent, batch: Batch, draws: Draws, clip: Tensor, damping: Tensor, args: Args
) -> Descent:
    """The direction for the optimizer, the loss's gradient g, the minibatch's new β, and the metrics."""
    differentiate = torch.func.grad(objective, has_aux=True)
    gradient, (beta, metrics) = differentiate(theta, agent, batch, draws, clip, args, args.dual_steps)
    direction = gradient
    if args.kwng:
        z, backward = torch.func.vjp(  # type: ignore[misc]
            lambda weights: embed(*agent.forward_with(weights, batch.obs[draws.rows]), draws.noise), theta
        )
        derivatives = kernel_derivatives(z, draws.coordinates, args.kwng_bandwidth)
        # J[a] = mean_n C[a, n]·∂z_n/∂θ, (basis, weights): one backward pass for each basis point, run as a batch.
        (jacobian,) = torch.vmap(backward)(derivatives / len(z))
        direction, trusted = natural_direction(gradient, jacobian, derivatives, damping, args)
        metrics["kwng/fallback_share"] = 1 - trusted.float()
        metrics["kwng/cosine"] = torch.cosine_similarity(direction, gradient, dim=0)
    direction = direction * (args.max_grad_norm / (direction.norm() + 1e-6)).clamp(max=1)
    return direction, gradient, beta, metrics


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
    mean, std, values = agent(obs)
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
    old_noise = torch.randn(len(obs), args.num_action_samples, agent.sizes.act_dim, device=obs.device)
    old_features = agent.features(reparameterize(mean, std, old_noise))
    beta = torch.zeros(len(obs), 2, args.num_features, device=obs.device)
    return Batch(obs, actions, mean, std.contiguous(), values, advantages.flatten(), old_noise, old_features, beta)


def draw_minibatches(batch: Batch, args: Args) -> Iterator[Draws]:
    device, samples = batch.obs.device, batch.old_noise.shape[1:]
    width = embed(batch.old_mean, batch.old_std, batch.old_values, batch.old_noise).shape[1]
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(batch.obs), device=device).chunk(args.num_minibatches):
            noise = torch.randn(len(rows), *samples, device=device)
            yield Draws(rows, noise, torch.randint(width, (args.kwng_basis,), device=device))


def update(
    agent: Agent,
    theta: Tensor,
    optimizer: torch.optim.Optimizer,
    damping: Tensor,
    batch: Batch,
    clip: Tensor,
    args: Args,
    descent_direction: Callable[..., Descent] = descent_direction,  # or compiled
    objective: Callable[..., tuple[Tensor, object]] = objective,  # likewise
) -> dict[str, Tensor]:
    """The epochs of one rollout. They move θ and ε, hand θ to the agent, and never wait for the host."""
    history = defaultdict(list)
    for number, draws in enumerate(draw_minibatches(batch, args)):
        theta.grad, gradient, beta, metrics = descent_direction(
            theta.detach(), agent, batch, draws, clip, damping, args
        )
        batch.beta.index_copy_(0, draws.rows, beta)
        before = theta.clone()
        optimizer.step()
        if args.kwng and args.kwng_adapt_every and number % args.kwng_adapt_every == 0:
            loss_after, _ = objective(theta.detach(), agent, batch, draws, clip, args, dual_steps=0)
            reduction, predicted = metrics["losses/total"] - loss_after, gradient @ (before - theta)
            new_damping, metrics["kwng/rho"] = adapt_damping(damping, reduction, predicted)
            damping.copy_(new_damping)
            metrics["kwng/damping"] = new_damping
        for tag, value in metrics.items():
            history[tag].append(value)
    agent.load_state_dict(unflatten(theta, agent), strict=False)  # θ holds the weights, not the statistics
    # ρ is NaN where a step went uphill; a NaN anywhere else must show.
    return {tag: (torch.nanmean if tag == "kwng/rho" else torch.mean)(torch.stack(v)) for tag, v in history.items()}


def make_optimizer(theta: Tensor, args: Args) -> torch.optim.Optimizer:
    if args.optimizer == "adam":
        return torch.optim.Adam([theta], args.learning_rate, eps=1e-5, fused=can_fuse(theta.device))
    return torch.optim.SGD([theta], args.learning_rate, momentum=0.9 if args.optimizer == "momentum" else 0.0)


def schedule(step: int, args: Args) -> tuple[float, float]:
    """The learning rate and the clip range of the rollout that starts at `step`."""
    remaining = 1 - step / args.total_timesteps
    decays = step // (args.num_envs * args.num_steps * args.lr_decay_every) if args.lr_decay_every else 0
    learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1) * args.lr_decay_factor**-decays
    return learning_rate, args.clip_coef * (remaining if args.anneal_clip else 1)


def check(args: Args) -> None:
    size = args.num_envs * args.num_steps
    batch = f"the batch of {size} steps (--num-envs × --num-steps)"
    if size % args.num_minibatches or size < 2 * args.num_minibatches:
        raise UsageError(f"--num-minibatches {args.num_minibatches} must divide {batch} into parts of 2 or more")
    if args.total_timesteps < size:
        raise UsageError(f"--total-timesteps {args.total_timesteps} is less than {batch}: raise it")
    if args.kwng and args.kwng_basis > size // args.num_minibatches:
        raise UsageError(f"--kwng-basis {args.kwng_basis} is more than a minibatch: lower it or --num-minibatches")


def train(args: Args) -> Path:
    args = resolve(args, ALGORITHM)
    check(args)
    with Run(args, ALGORITHM) as run, Envs(args) as envs:
        if envs.sizes.discrete:
            raise UsageError(
                f"{args.env_id} has discrete actions and this script needs a Box: use ppo_kl.py or trpo.py"
            )
        agent = Agent(envs.sizes, args).to(run.device).requires_grad_(False)  # the gradients are taken through θ
        theta = parameters_to_vector(agent.parameters())
        optimizer = make_optimizer(theta, args)
        damping = torch.tensor(args.kwng_damping, device=run.device)
        scaler = RewardScaler(args.num_envs, args.gamma, args.clip_reward)
        run.keep(envs.sizes, agent=agent, theta=theta, optimizer=optimizer, damping=damping, scaler=scaler, envs=envs)
        fast_direction, fast_objective = compiled(descent_direction, args.compile), compiled(objective, args.compile)

        while not run.finished:
            learning_rate, clip_coef = schedule(run.step, args)
            optimizer.param_groups[0]["lr"] = learning_rate
            clip = torch.tensor(clip_coef, device=run.device)  # a tensor, or each new value would compile anew
            batch = collect(agent, envs, scaler, args)
            run.advance(len(batch.obs), envs.pop_episodes())
            metrics = update(agent, theta, optimizer, damping, batch, clip, args, fast_direction, fast_objective)
            run.log({**metrics, "charts/learning_rate": learning_rate, "charts/std": batch.old_std.mean()})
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

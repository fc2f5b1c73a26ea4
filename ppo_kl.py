"""PPO with a clipped surrogate and an adaptive KL penalty: the baseline, in ordinary PyTorch.

Each rollout is reused for several epochs of minibatch steps. Two devices keep the policy near the one that collected
it: the probability ratio is clipped, and the exact KL divergence is penalised with a weight β that adapts so that the
divergence stays near a target. Either can be switched off. Actions may be continuous or discrete; images get a CNN.

Schulman, Wolski, Dhariwal, Radford and Klimov, Proximal Policy Optimization Algorithms (arXiv 1707.06347).
This script needs the project readable-rl, which `pip install .` installs from its clone.

    python ppo_kl.py --env-id CartPole-v1 --total-timesteps 1e5
    python ppo_kl.py --env-id Hopper-v4
    python ppo_kl.py --play runs/<folder> --capture-video
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common import harness
from common.gae import gae
from common.harness import AtMost, Count, Fraction, NonNegative, Positive
from common.stats import RewardScaler, RunningStats, explained_variance

ALGORITHM = "ppo_kl"
Named = dict[str, Tensor]  # what to log, by its tags


@dataclass
class Args(harness.VectorArgs):
    # PPO
    num_minibatches: Count = 8
    """minibatches in an epoch"""
    update_epochs: Count = 10
    """passes over each rollout"""
    norm_adv: bool = True
    """centre the advantages, and divide them by their running standard deviation"""
    clip: bool = True
    """clip the probability ratio"""
    clip_coef: Positive = 0.2
    """how far the probability ratio may leave 1"""
    clip_vloss: bool = False
    """clip the value's change as well"""
    vf_coef: NonNegative = 0.5
    """c_v, the weight of the value loss"""
    ent_coef: NonNegative = 0.01
    """c_e, the weight of the entropy bonus"""

    # KL penalty
    kl_penalty: bool = True
    """penalise the KL divergence from the policy that collected the batch"""
    kl_coef: Positive = 0.2
    """β at the start"""
    target_kl: Positive = 0.01
    """the divergence that β steers towards; it does not stop the epochs"""

    # Optimizer
    learning_rate: Positive = 6e-4
    """Adam's learning rate at the start"""
    critic_learning_rate: NonNegative = 0.0
    """the critic's; with 0, and on images, it is --learning-rate"""
    anneal_lr: bool = True
    """lower the learning rates linearly to 0"""
    max_grad_norm: Positive = 0.5
    """the bound on the gradient's norm"""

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
    activation: Literal["tanh", "relu"] = "tanh"
    """the hidden layers' nonlinearity"""
    state_dependent_std: bool = False
    """make log σ an output of the actor instead of a free parameter"""
    critic: bool = True
    """learn V(s); without it the advantage is the discounted return"""

    CHANGEABLE = (*harness.VectorArgs.CHANGEABLE, "clip_reward")  # on a resume
    # What --init-from takes from the run that it starts from
    NETWORK = (
        *("hidden_size", "num_layers", "init_log_std", "norm_obs", "clip_obs"),
        *("activation", "state_dependent_std", "critic"),
    )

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
        network.append(nn.Tanh() if args.activation == "tanh" else nn.ReLU())
        inputs = args.hidden_size
    return network.append(orthogonal(nn.Linear(inputs, outputs), output_gain))


class Contrast(nn.Module):
    """--norm-obs on images. A background that never changes would drown a small ball, so the mean picture is taken off.

    All pixels share one standard deviation, or one that is nearly constant would be blown up.
    """

    mean: Tensor
    std: Tensor
    rollouts: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(1, *shape))
        self.register_buffer("std", torch.ones(()))
        self.register_buffer("rollouts", torch.zeros(()))

    def update(self, pixels: Tensor) -> None:
        """Follow about the last 100 rollouts. The floor keeps every input within ±50."""
        share = 1 / self.rollouts.add_(1).clamp(max=100)
        self.mean.lerp_(pixels.mean(0), share)
        self.std.lerp_((pixels - self.mean).square().mean().sqrt().clamp(min=0.02), share)

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.sub_(self.mean).div_(self.std)


class NatureCNN(nn.Module):
    """uint8 images (batch, channels, height, width) -> (batch, 512), as in Mnih et al. (2015)."""

    def __init__(self, sizes: harness.Sizes, normalize: bool) -> None:
        super().__init__()
        self.sizes = sizes
        self.contrast = Contrast(sizes.obs_shape) if normalize else nn.Identity()
        gain = math.sqrt(2)
        self.layers = nn.Sequential(
            orthogonal(nn.Conv2d(sizes.obs_shape[0], 32, kernel_size=8, stride=4), gain),
            nn.ReLU(inplace=True),
            orthogonal(nn.Conv2d(32, 64, kernel_size=4, stride=2), gain),
            nn.ReLU(inplace=True),
            orthogonal(nn.Conv2d(64, 64, kernel_size=3, stride=1), gain),
            nn.ReLU(inplace=True),
            nn.Flatten(),
        )
        width = self.layers(torch.zeros(1, *sizes.obs_shape)).numel()
        self.layers.append(orthogonal(nn.Linear(width, 512), gain))
        self.layers.append(nn.ReLU())
        self.to(memory_format=torch.channels_last)  # type: ignore  # convolutions are fastest so

    def forward(self, images: Tensor) -> Tensor:
        return self.read(images.contiguous(memory_format=torch.channels_last))

    def read(self, images: Tensor) -> Tensor:
        return self.layers(self.contrast(self.sizes.pixels(images)))


class FreeLogStd(nn.Module):
    """Appends a log σ that is the same in every state."""

    def __init__(self, size: int, start: float) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((size,), start))

    def forward(self, mean: Tensor) -> Tensor:
        return torch.cat([mean, self.log_std.expand_as(mean)], dim=-1)


class BoundedLogStd(nn.Module):
    """Shifts the network's own log σ, the second half of its output, to its starting value and bounds it."""

    def __init__(self, start: float) -> None:
        super().__init__()
        self.start = start

    def forward(self, outputs: Tensor) -> Tensor:
        mean, log_std = outputs.chunk(2, -1)
        log_std = (log_std + self.start).clamp(-5, 2)
        return torch.cat([mean, log_std], dim=-1)


class Agent(nn.Module):
    """A policy, a critic V(s), and the statistics of the observations. On images the two share one CNN."""

    def __init__(self, sizes: harness.Sizes, args: Args) -> None:
        super().__init__()
        self.sizes = sizes
        self.norm_obs = args.norm_obs and not sizes.image
        self.clip_obs = args.clip_obs
        self.obs_stats = RunningStats(() if sizes.image else sizes.obs_shape)
        self.distribution = Categorical(sizes) if sizes.discrete else Gaussian()
        self.encoder = NatureCNN(sizes, args.norm_obs) if sizes.image else nn.Identity()

        def head(outputs: int, gain: float) -> nn.Sequential:
            if sizes.image:
                return nn.Sequential(orthogonal(nn.Linear(512, outputs), gain))
            return mlp(sizes.obs_dim, outputs, gain, args)

        if sizes.discrete:
            self.actor = head(sizes.act_dim, 0.01)
        elif args.state_dependent_std:
            self.actor = head(2 * sizes.act_dim, 0.01)
            self.actor.append(BoundedLogStd(args.init_log_std))
        else:
            self.actor = head(sizes.act_dim, 0.01)
            self.actor.append(FreeLogStd(sizes.act_dim, args.init_log_std))
        self.critic = head(1, 1.0) if args.critic else None

    def as_policy(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        """The actor's outputs as the distribution takes them."""
        return self.distribution(outputs, masks) if isinstance(self.distribution, Categorical) else outputs

    def heads(self, features: Tensor, masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The policy, and V, (batch,), which is 0 without a critic."""
        values = features.new_zeros(len(features)) if self.critic is None else self.critic(features).squeeze(-1)
        return self.as_policy(self.actor(features), masks), values

    def forward(self, obs: Tensor, masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.heads(self.encoder(obs), masks)

    def normalize(self, obs: np.ndarray) -> np.ndarray:
        if self.sizes.image:  # they stay uint8
            return obs
        return self.obs_stats.normalize(obs, self.clip_obs) if self.norm_obs else np.asarray(obs, np.float32)

    def observe(self, obs: np.ndarray, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them. Only training lets the statistics `learn`."""
        if learn and self.norm_obs:
            self.obs_stats.update(obs)
        return torch.as_tensor(self.normalize(obs), device=self.actor[0].weight.device)  # type: ignore[arg-type]

    @harness.compilable  # only for speed: torch.compile, with --compile
    def sample(self, features: Tensor, masks: Tensor) -> Tensor:
        return self.distribution.sample(self.as_policy(self.actor(features), masks))

    @harness.any_batch
    @torch.no_grad()
    def act(self, obs: np.ndarray, stochastic: bool = False, mask: np.ndarray | None = None) -> np.ndarray:
        """Actions for a batch of raw observations."""
        inputs = self.observe(obs)
        masks = None if mask is None else torch.as_tensor(mask, device=inputs.device)
        policy = self.as_policy(self.actor(self.encoder(inputs)), masks)
        actions = self.distribution.sample(policy) if stochastic else self.distribution.mode(policy)
        return self.sizes.stretch(actions.cpu().numpy())

    def for_export(self, obs: Tensor, masks: Tensor | None = None) -> Tensor:
        """`act` in tensors alone, before the actions are stretched to the bounds: what --export writes."""
        inputs = self.obs_stats.normalize_tensor(obs, self.clip_obs) if self.norm_obs else obs
        features = self.encoder.read(obs) if self.sizes.image else inputs.float()  # type: ignore
        return self.distribution.mode(self.as_policy(self.actor(features), masks))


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
    next_obs = np.zeros(shape + envs.obs.shape[1:], np.uint8 if agent.sizes.image else np.float32)  # s', also at an end
    obs = [agent.observe(envs.obs)]  # these four lists are on the device
    features = []  # so that a CNN reads each observation only once
    masks = []
    actions = []

    for t in range(args.num_steps):
        masks.append(torch.as_tensor(envs.masks, device=obs[t].device))
        features.append(agent.encoder(obs[t]))
        actions.append(agent.sample(features[t], masks[t]))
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
    policy, values = agent.heads(torch.cat(features), batch_masks)
    next_values = values.view(shape).roll(-1, dims=0)  # V(s') is the next step's V(s),
    ends = np.vstack([done[:-1], np.ones(args.num_envs, bool)])  # except where an episode or the rollout ends
    _, next_values[ends] = agent(torch.as_tensor(next_obs[ends], device=device))
    advantages = gae(
        rewards=torch.as_tensor(rewards, dtype=torch.float32, device=device),
        values=values.view(shape),
        next_values=next_values,
        terminated=torch.as_tensor(terminated, device=device),
        done=torch.as_tensor(done, device=device),
        gamma=args.gamma,
        lam=args.gae_lambda if args.critic else 1.0,  # with V = 0 and λ = 1, GAE is the discounted return
    ).flatten()
    norm_advantages = scaler.standardize(advantages) if args.norm_adv else advantages
    return Batch(batch_obs, batch_masks, torch.cat(actions), policy, values, advantages, norm_advantages)


# ---- PPO


def ppo_loss(agent: Agent, batch: Batch, rows: Tensor, beta: Tensor, args: Args) -> tuple[Tensor, Named]:
    """−min(ρA, clip(ρ)·A) + β·KL(old‖new) + c_v·½(V − R)² − c_e·entropy on some rows; and a dictionary to log.

    Each term is a mean over the rows. A is `norm_advantages`, and R = `advantages` + V_old.
    """
    minibatch = Batch(*[column.index_select(0, rows) for column in batch])
    policy, values = agent(minibatch.obs, minibatch.masks)
    distribution = agent.distribution
    clip = args.clip_coef

    advantages = minibatch.norm_advantages
    old_log_prob = distribution.log_prob(minibatch.old_policy, minibatch.actions)
    log_ratio = distribution.log_prob(policy, minibatch.actions) - old_log_prob
    ratio = log_ratio.exp()  # ρ = π(a|s) / π_old(a|s)
    clipped_ratio = ratio.clamp(1 - clip, 1 + clip) if args.clip else ratio
    policy_loss = -torch.min(ratio * advantages, clipped_ratio * advantages).mean()
    kl = distribution.kl(minibatch.old_policy, policy).mean()

    returns = minibatch.advantages + minibatch.old_values
    errors = (values - returns) ** 2
    if args.clip_vloss:
        clipped_values = values.clamp(minibatch.old_values - clip, minibatch.old_values + clip)
        errors = torch.max(errors, (clipped_values - returns) ** 2)
    value_loss = 0.5 * errors.mean()

    entropy = distribution.entropy(policy).mean()
    loss = policy_loss + beta * kl + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {
        "losses/policy_loss": policy_loss.detach(),
        "losses/value_loss": value_loss.detach(),
        "losses/entropy": entropy.detach(),
        "losses/approx_kl": (ratio - 1 - log_ratio).mean().detach(),
        "losses/clipfrac": ((ratio - 1).abs() > clip).float().mean(),
    }


@harness.compilable
def compute_gradients(agent: Agent, batch: Batch, rows: Tensor, beta: Tensor, args: Args) -> Named:
    loss, logs = ppo_loss(agent, batch, rows, beta, args)
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    return logs


def adapt_beta(beta: Tensor, kl: Tensor, target: float) -> Tensor:
    """β·1.5 if KL > 2·target, and β/2 if KL < target/2."""
    beta = torch.where(kl > 2 * target, 1.5 * beta, beta)
    beta = torch.where(kl < target / 2, beta / 2, beta)
    return beta.clamp(1e-4, 1e2)  # so that it can return from either end in a few rollouts


def minibatches(batch: Batch, args: Args) -> Iterator[Tensor]:
    for _ in range(args.update_epochs):
        yield from torch.randperm(len(batch.obs), device=batch.obs.device).chunk(args.num_minibatches)


def learn(agent: Agent, optimizer: torch.optim.Optimizer, beta: Tensor, batch: Batch, args: Args) -> Named:
    """The epochs of one rollout. No tensor is read in Python, by an `if` or `.item()`, which would stall a GPU."""
    history = []
    for rows in minibatches(batch, args):
        optimizer.zero_grad()
        history.append(compute_gradients(agent, batch, rows, beta, args))
        optimizer.step()

    with torch.no_grad():  # β adapts to how far the policy has moved
        some = slice(None, None, 11 if agent.sizes.image else 1)  # a CNN is too slow to read every row again
        policy, _ = agent(batch.obs[some], batch.masks[some])
    kl = agent.distribution.kl(batch.old_policy[some], policy).mean()
    if agent.sizes.image and args.norm_obs:  # only now, so that the update has read the images as the rollout did
        agent.encoder.contrast.update(agent.sizes.pixels(batch.obs[some]))  # type: ignore
    if args.kl_penalty:
        beta.copy_(adapt_beta(beta, kl, args.target_kl))
    logs = {tag: torch.stack([step[tag] for step in history]).mean() for tag in history[0]}
    logs["losses/explained_variance"] = explained_variance(batch.old_values, batch.advantages + batch.old_values)
    return logs | {"losses/kl": kl, "kl/beta": beta}


# ---- Training


def make_optimizer(agent: Agent, device: torch.device, args: Args) -> torch.optim.Optimizer:
    """Adam, with a second group of weights for a critic that has a network and a rate of its own."""
    groups = [{"params": agent.parameters()}]
    if agent.critic is None or agent.sizes.image:
        harness.note_idle(args, "unless the critic is a network of its own", "critic_learning_rate")
    elif args.critic_learning_rate:
        groups = [{"params": agent.actor.parameters()}, {"params": agent.critic.parameters()}]
    return torch.optim.Adam(groups, args.learning_rate, eps=1e-5, fused=harness.can_fuse(device))


def check(args: Args) -> None:
    harness.check_batch(args)
    if not args.norm_reward:
        harness.note_idle(args, "with --no-norm-reward", "clip_reward")
    if not args.kl_penalty:
        harness.note_idle(args, "with --no-kl-penalty", "kl_coef", "target_kl")
    if not (args.clip or args.clip_vloss):
        harness.note_idle(args, "with --no-clip", "clip_coef")
    if not args.critic:
        harness.note_idle(args, "with --no-critic", "gae_lambda", "vf_coef", "clip_vloss")


def train(args: Args) -> Path:
    args = harness.resolve(args, ALGORITHM)
    check(args)
    with harness.Run(args, ALGORITHM) as run, harness.Envs(args, images=True, precise=True) as envs:
        agent = Agent(envs.sizes, args).to(run.device)
        optimizer = make_optimizer(agent, run.device, args)
        beta = torch.tensor(args.kl_coef if args.kl_penalty else 0.0, device=run.device)
        scaler = RewardScaler(args.num_envs, args.gamma, args.clip_reward)
        run.warm_start(agent, scaler)  # --init-from
        run.keep(envs.sizes, agent=agent, optimizer=optimizer, beta=beta, scaler=scaler, envs=envs)

        while not run.finished:
            remaining = 1 - run.step / args.total_timesteps if args.anneal_lr else 1
            rates = [args.learning_rate * remaining, args.critic_learning_rate * remaining]
            for group, rate in zip(optimizer.param_groups, rates, strict=False):
                group["lr"] = rate
            batch = collect(agent, envs, scaler, args)
            run.advance(len(batch.obs), envs.pop_episodes())
            logs = learn(agent, optimizer, beta, batch, args)
            run.log({**logs, "charts/learning_rate": rates[0]})
            run.end_iteration(agent.act)  # evaluate, save, stop on a signal
    return run.folder


def load_agent(folder: str | Path, device: str | torch.device = "cpu") -> Agent:
    return harness.load_agent(Agent, Args, ALGORITHM, folder).to(device)


def play(args: Args) -> list[float]:
    return harness.play_run(load_agent, args, ALGORITHM)


if __name__ == "__main__":
    harness.main(Args, train, play, __doc__)

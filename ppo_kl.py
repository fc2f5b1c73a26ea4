"""PPO with a clipped surrogate and an adaptive KL penalty: the baseline, in ordinary PyTorch.

Each rollout is reused for several epochs of minibatch steps. Two devices keep the policy near the one that collected
it: the probability ratio is clipped, and the exact KL divergence is penalised with a weight β that adapts so that the
divergence stays near a target. Either can be switched off. Actions may be Box or Discrete; images get a CNN.

Schulman, Wolski, Dhariwal, Radford and Klimov, Proximal Policy Optimization Algorithms (arXiv 1707.06347).

    python ppo_kl.py --env-id CartPole-v1 --total-timesteps 1e5
    python ppo_kl.py --env-id Hopper-v4
    python ppo_kl.py --play runs/<folder> --capture-video
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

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

ALGORITHM = "ppo_kl"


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
    activation: Literal["tanh", "relu"] = "tanh"
    """the hidden layers' nonlinearity"""
    state_dependent_std: bool = False
    """make log σ an output of the actor instead of a free parameter"""
    critic: bool = True
    """learn V(s); without it the advantage is the discounted return"""

    # PPO
    num_minibatches: Count = 8
    """minibatches in an epoch"""
    update_epochs: Count = 10
    """passes over each rollout"""
    norm_adv: bool = True
    """standardise the advantages of each minibatch"""
    clip: bool = True
    """clip the probability ratio"""
    clip_coef: Positive = 0.2
    """how far the probability ratio may leave 1"""
    clip_vloss: bool = False
    """clip the value's change as well"""
    vf_coef: NonNegative = 0.5
    """the weight of the value loss"""
    ent_coef: NonNegative = 0.01
    """the weight of the entropy bonus"""

    # Optimizer
    learning_rate: Positive = 6e-4
    """the step size at the start"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    max_grad_norm: Positive = 0.5
    """the bound on the gradient's norm"""

    # KL penalty
    kl_penalty: bool = True
    """penalise the KL divergence from the policy that collected the batch"""
    kl_coef: Positive = 0.2
    """β at the start"""
    target_kl: Positive = 0.01
    """the divergence that β steers towards"""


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
    activation = nn.Tanh if args.activation == "tanh" else nn.ReLU
    layers: list[nn.Module] = []
    for width in [inputs] + [args.hidden_size] * (args.num_layers - 1):
        layers += [orthogonal(nn.Linear(width, args.hidden_size), math.sqrt(2)), activation()]
    return nn.Sequential(*layers, orthogonal(nn.Linear(args.hidden_size, outputs), output_gain))


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return layer


class NatureCNN(nn.Module):
    """uint8 images (batch, channels, height, width) -> (batch, 512), as in Mnih et al. (2015)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs, kernel, stride in [(shape[0], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]:
            self.layers.extend([orthogonal(nn.Conv2d(inputs, outputs, kernel, stride), math.sqrt(2)), nn.ReLU()])
        width = self.layers(torch.zeros(1, *shape)).numel()
        self.layers.extend([nn.Flatten(), orthogonal(nn.Linear(width, 512), math.sqrt(2)), nn.ReLU()])

    def forward(self, images: Tensor) -> Tensor:
        # In chunks, so that a whole rollout never exists as floats.
        return torch.cat([self.layers(chunk / 255) for chunk in images.split(256)])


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
        return torch.cat([mean, (log_std + self.start).clamp(-5, 2)], dim=-1)


class Agent(nn.Module):
    """A policy, a critic V(s), and the statistics of the observations. On images the two share one CNN."""

    def __init__(self, sizes: Sizes, args: Args) -> None:
        super().__init__()
        self.sizes, self.norm_obs, self.clip_obs = sizes, args.norm_obs, args.clip_obs
        self.obs_stats = RunningStats(() if sizes.image else sizes.obs_shape)
        self.distribution = Categorical if sizes.discrete else Gaussian
        self.encoder = NatureCNN(sizes.obs_shape) if sizes.image else nn.Identity()

        def head(outputs: int, gain: float) -> nn.Sequential:
            if sizes.image:
                return nn.Sequential(orthogonal(nn.Linear(512, outputs), gain))
            return mlp(sizes.obs_dim, outputs, gain, args)

        if sizes.discrete:
            self.actor = head(sizes.act_dim, 0.01)
        elif args.state_dependent_std:
            self.actor = head(2 * sizes.act_dim, 0.01).append(BoundedLogStd(args.init_log_std))
        else:
            self.actor = head(sizes.act_dim, 0.01).append(FreeLogStd(sizes.act_dim, args.init_log_std))
        self.critic = head(1, 1.0) if args.critic else None

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The policy, (batch, parameters), and V, (batch,), which is 0 without a critic."""
        features = self.encoder(obs)
        values = self.critic(features).squeeze(-1) if self.critic is not None else features.new_zeros(len(obs))
        return self.actor(features), values

    def observe(self, obs: np.ndarray, learn: bool = False) -> Tensor:
        """Raw observations as the networks take them. Only training lets the statistics `learn`."""
        if self.sizes.image:  # stored as uint8
            return torch.as_tensor(obs, device=next(self.parameters()).device)
        if self.norm_obs:
            if learn:
                self.obs_stats.update(obs)
            obs = self.obs_stats.normalize(obs, self.clip_obs)
        return torch.as_tensor(obs, dtype=torch.float32, device=next(self.parameters()).device)

    def sample(self, obs: Tensor) -> Tensor:
        return self.distribution.sample(self.actor(self.encoder(obs)))

    @torch.no_grad()
    def act(self, obs: np.ndarray, stochastic: bool = False) -> np.ndarray:
        """Actions for a batch of raw observations."""
        policy = self.actor(self.encoder(self.observe(obs)))
        actions = self.distribution.sample(policy) if stochastic else self.distribution.mode(policy)
        return self.sizes.stretch(actions.cpu().numpy())


class Batch(NamedTuple):
    obs: Tensor  # (batch, obs)
    actions: Tensor  # (batch, act), or (batch,) if discrete
    old_policy: Tensor  # (batch, parameters), the distribution that the actions were drawn from
    old_values: Tensor  # (batch,)
    advantages: Tensor  # (batch,)


# ---- PPO


def ppo_loss(agent: Agent, batch: Batch, rows: Tensor, beta: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """−min(ρA, clip(ρ)·A) + β·KL(old‖new) + c_v·½(V − R)² − c_e·entropy on some rows, with ρ = π(a|s) / π_old(a|s)."""
    obs, actions, old_policy, old_values, advantages = [column[rows] for column in batch]
    policy, values = agent(obs)
    distribution, clip, returns = agent.distribution, args.clip_coef, advantages + old_values
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    ratio = (distribution.log_prob(policy, actions) - distribution.log_prob(old_policy, actions)).exp()
    clipped_ratio = ratio.clamp(1 - clip, 1 + clip) if args.clip else ratio
    policy_loss = -torch.min(ratio * advantages, clipped_ratio * advantages).mean()
    kl = distribution.kl(old_policy, policy).mean()

    errors = (values - returns) ** 2
    if args.clip_vloss:
        errors = torch.max(errors, (values.clamp(old_values - clip, old_values + clip) - returns) ** 2)
    value_loss = 0.5 * errors.mean()
    entropy = distribution.entropy(policy).mean()
    return policy_loss + beta * kl + args.vf_coef * value_loss - args.ent_coef * entropy, {
        "losses/policy_loss": policy_loss.detach(),
        "losses/value_loss": value_loss.detach(),
        "losses/entropy": entropy.detach(),
        "losses/clipfrac": ((ratio - 1).abs() > clip).float().mean(),
    }


def adapt_beta(beta: Tensor, kl: Tensor, target: float) -> Tensor:
    """β·1.5 if KL > 2·target, and β/2 if KL < target/2. The bounds let it return from either end in a few rollouts."""
    return torch.where(kl > 2 * target, 1.5 * beta, torch.where(kl < target / 2, beta / 2, beta)).clamp(1e-4, 1e2)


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
        args.gae_lambda if args.critic else 1.0,  # with V = 0 and λ = 1, GAE is the discounted return
    )
    return Batch(obs, actions, policy, values, advantages.flatten())


def update(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    beta: Tensor,
    batch: Batch,
    args: Args,
    ppo_loss: Callable[..., tuple[Tensor, dict[str, Tensor]]] = ppo_loss,  # or compiled
) -> dict[str, Tensor]:
    """The epochs of one rollout, and then β's adaptation. They never wait for the host."""
    history, weights = defaultdict(list), list(agent.parameters())
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(batch.obs), device=batch.obs.device).chunk(args.num_minibatches):
            loss, metrics = ppo_loss(agent, batch, rows, beta, args)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(weights, args.max_grad_norm, foreach=can_fuse(loss.device))
            optimizer.step()
            for tag, value in metrics.items():
                history[tag].append(value)

    with torch.no_grad():
        kl = agent.distribution.kl(batch.old_policy, agent(batch.obs)[0]).mean()
    if args.kl_penalty:
        beta.copy_(adapt_beta(beta, kl, args.target_kl))
    return {tag: torch.stack(values).mean() for tag, values in history.items()} | {"losses/kl": kl, "kl/beta": beta}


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
    with Run(args, ALGORITHM) as run, Envs(args, images=True) as envs:
        agent = Agent(envs.sizes, args).to(run.device)
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=can_fuse(run.device))
        beta = torch.tensor(args.kl_coef if args.kl_penalty else 0.0, device=run.device)
        scaler = RewardScaler(args.num_envs, args.gamma, args.clip_reward)
        run.keep(envs.sizes, agent=agent, optimizer=optimizer, beta=beta, scaler=scaler, envs=envs)
        fast_loss = compiled(ppo_loss, args.compile)

        while not run.finished:
            learning_rate = args.learning_rate * (1 - run.step / args.total_timesteps if args.anneal_lr else 1)
            optimizer.param_groups[0]["lr"] = learning_rate
            batch = collect(agent, envs, scaler, args)
            run.advance(len(batch.obs), envs.pop_episodes())
            metrics = update(agent, optimizer, beta, batch, args, fast_loss)
            run.log({**metrics, "charts/learning_rate": learning_rate})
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

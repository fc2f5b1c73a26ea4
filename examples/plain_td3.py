"""Plain TD3: the place to start reading, or to start an off-policy algorithm of your own.

Two critics learn the value of actions from a replay buffer, and a deterministic actor climbs the first. Three devices
keep it from exploiting their errors: the smaller of the two values, noise on the target's action, and a delayed actor.
Fujimoto, van Hoof and Meger, Addressing Function Approximation Error in Actor-Critic Methods (arXiv 1802.09477).

It adds two things to the paper's algorithm, so that one set of defaults fits many tasks: it normalises observations and
rewards, and it penalises an actor whose tanh saturates.
This script needs the project readable-rl, which `pip install .` installs from its clone.

    python examples/plain_td3.py --env-id Pendulum-v1 --total-timesteps 2e4
    python examples/plain_td3.py --play runs/<folder>
"""

import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common import harness
from common.harness import AtMost, Count, Fraction, NonNegative, Positive, Whole
from common.stats import RunningUnits

ALGORITHM = "plain_td3"


@dataclass
class Args(harness.VectorArgs):
    # TD3. Noise is in units of half the action range.
    exploration_noise: NonNegative = 0.1
    """the standard deviation of the noise on the actions in training"""
    policy_noise: NonNegative = 0.2
    """the standard deviation of the noise that smooths the target"""
    noise_clip: NonNegative = 0.5
    """the bound on that noise"""
    policy_frequency: Count = 2
    """updates of the critics for each one of the actor and the targets"""
    gamma: Fraction = 0.99
    """the discount factor"""
    tau: Fraction = 0.005
    """how far the target networks move towards the live ones in an update"""
    learning_rate: Positive = 1e-3
    """Adam's learning rate"""
    hidden_size: Annotated[Count, AtMost(16_384)] = 256
    """units in each of the two hidden layers"""
    buffer_size: Count = 1_000_000
    """transitions that the buffer holds"""
    batch_size: Annotated[Count, AtMost(1_000_000)] = 128
    """transitions in an update"""
    learning_starts: Whole = 5_000
    """steps of random warm-up"""
    normalize: bool = True
    """normalise observations and scale rewards by running statistics, so that the task's units do not matter"""

    NETWORK = ("hidden_size", "normalize")  # --init-from keeps these flags

    def fitted_defaults(self) -> dict[str, Any]:
        """Unless --learning-starts is given, the warm-up takes at most half of the budget."""
        return {"learning_starts": min(self.learning_starts, self.total_timesteps // 2)}


def mlp(inputs: int, outputs: int, hidden: int) -> nn.Sequential:
    first = nn.Linear(inputs, hidden)
    second = nn.Linear(hidden, hidden)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Linear(hidden, outputs))


class Agent(nn.Module):
    """The actor and the twin critics. Their actions are in [−1, 1], which `stretch` takes to the task's bounds."""

    def __init__(self, sizes: harness.Sizes, args: Args) -> None:
        super().__init__()
        self.sizes = sizes
        self.exploration_noise = args.exploration_noise
        self.obs_units = RunningUnits(sizes.obs_dim, args.normalize)
        self.reward_units = RunningUnits(1, args.normalize, centred=False)  # a shift would change the best policy
        self.actor = mlp(sizes.obs_dim, sizes.act_dim, args.hidden_size).append(nn.Tanh())
        self.critics = nn.ModuleList(mlp(sizes.obs_dim + sizes.act_dim, 1, args.hidden_size) for _ in range(2))

    def observe(self, obs: np.ndarray) -> Tensor:
        """Raw observations as the networks read them."""
        return self.obs_units(torch.as_tensor(self.obs_units.shift(obs), device=self.obs_units.mean.device))

    @harness.compilable  # only for speed: torch.compile, with --compile
    @torch.no_grad()
    def sample(self, obs: Tensor) -> Tensor:
        actions = self.actor(obs)
        return (actions + self.exploration_noise * torch.randn_like(actions)).clamp(-1, 1)

    def greedy(self, obs: Tensor) -> Tensor:
        return self.actor(obs)

    def for_export(self, obs: Tensor) -> Tensor:
        """`act` in tensors alone, before the actions are stretched: what --export writes."""
        return self.greedy(self.obs_units.normalize_tensor(obs))

    @harness.any_batch
    @torch.no_grad()
    def act(self, obs: np.ndarray, stochastic: bool = False) -> np.ndarray:
        inputs = self.observe(obs)
        actions = self.sample(inputs) if stochastic else self.greedy(inputs)
        return self.sizes.stretch(actions.cpu().numpy())


class Batch(NamedTuple):
    obs: Tensor  # (batch, obs)
    actions: Tensor  # (batch, act)
    rewards: Tensor  # (batch, 1)
    next_obs: Tensor  # (batch, obs)
    terminated: Tensor  # (batch, 1); a time limit is no termination


class ReplayBuffer:
    """First in, first out. A transition is one row, with the fields of `Batch` side by side."""

    def __init__(self, capacity: int, sizes: harness.Sizes, device: torch.device) -> None:
        self.widths = [sizes.obs_dim, sizes.act_dim, 1, sizes.obs_dim, 1]
        harness.require_memory(4 * capacity * sum(self.widths), device, "the buffer", cure="lower --buffer-size")
        self.rows = torch.empty(capacity, sum(self.widths), device=device)
        self.added = 0  # ever, so the next row is added % capacity

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, *columns: Any) -> None:
        new = torch.as_tensor(np.column_stack(columns), dtype=torch.float32, device=self.rows.device)
        places = self.added + torch.arange(len(new), device=new.device)
        self.rows[places % len(self.rows)] = new
        self.added += len(new)

    def sample(self, count: int, agent: Agent) -> Batch:
        """Normalised by today's statistics, however long ago they were stored."""
        places = torch.randint(len(self), (count,), device=self.rows.device)
        obs, actions, rewards, next_obs, terminated = self.rows[places].split(self.widths, dim=1)
        return Batch(agent.obs_units(obs), actions, agent.reward_units(rewards), agent.obs_units(next_obs), terminated)

    def observations(self) -> tuple[Tensor, Tensor]:
        """Every stored obs and next_obs. These are views, so writing to them changes the buffer."""
        obs, _, _, next_obs, _ = self.rows[: len(self)].split(self.widths, dim=1)
        return obs, next_obs

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows[: len(self)], "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows[: len(state["rows"])] = state["rows"]
        self.added = int(state["added"])


@torch.no_grad()
def td_target(target: Agent, batch: Batch, args: Args) -> Tensor:
    """y = r + γ·(1 − terminated)·min_i Q_i(s', a'), where Q_i and π are the networks of `target`.

    a' = π(s') + clip(--policy-noise·ξ, ±--noise-clip) with ξ ~ N(0, I), and a' is itself clipped to ±1.
    """
    noise = (args.policy_noise * torch.randn_like(batch.actions)).clamp(-args.noise_clip, args.noise_clip)
    next_actions = (target.actor(batch.next_obs) + noise).clamp(-1, 1)
    next_pairs = torch.cat([batch.next_obs, next_actions], dim=1)
    next_values = torch.min(target.critics[0](next_pairs), target.critics[1](next_pairs))
    return batch.rewards + args.gamma * (1 - batch.terminated) * next_values


def critic_loss(agent: Agent, batch: Batch, targets: Tensor) -> Tensor:
    """(Q₁ − y)² + (Q₂ − y)²"""
    pairs = torch.cat([batch.obs, batch.actions], dim=1)
    q1_loss = nn.functional.mse_loss(agent.critics[0](pairs), targets)
    q2_loss = nn.functional.mse_loss(agent.critics[1](pairs), targets)
    return q1_loss + q2_loss


def saturation(z: Tensor) -> Tensor:
    """How far z is past ±2.5, squared. Out there tanh z is flat, and no gradient of Q could bring the actor back."""
    return (z.abs() - 2.5).relu().square().mean()


def actor_loss(agent: Agent, obs: Tensor) -> Tensor:
    """−Q₁(s, π(s)), where π(s) = tanh z, and a penalty on saturation."""
    z = agent.actor[:-1](obs)
    pairs = torch.cat([obs, z.tanh()], dim=1)
    return -agent.critics[0](pairs).mean() + 0.1 * saturation(z)


@harness.compilable
def critic_gradients(agent: Agent, target: Agent, batch: Batch, args: Args) -> dict[str, Tensor]:
    loss = critic_loss(agent, batch, td_target(target, batch, args))
    loss.backward()
    return {"losses/qf_loss": loss.detach()}


@harness.compilable
def actor_gradients(agent: Agent, batch: Batch, args: Args) -> dict[str, Tensor]:
    loss = actor_loss(agent, batch.obs)
    loss.backward(inputs=list(agent.actor.parameters()))  # through the critic, but not into its weights
    return {"losses/actor_loss": loss.detach()}


def learn(agent: Agent, target: Agent, optimizers: dict, batch: Batch, actors_turn: bool, args: Args) -> dict:
    """One TD3 update, and what to log."""
    optimizers["critics"].zero_grad()
    logs = critic_gradients(agent, target, batch, args)
    optimizers["critics"].step()
    if actors_turn:  # the actor waits for the critics to settle
        optimizers["actor"].zero_grad()
        logs |= actor_gradients(agent, batch, args)
        optimizers["actor"].step()
        for slow, live in zip(target.parameters(), agent.parameters(), strict=True):
            slow.lerp_(live.detach(), args.tau)  # slow ← (1 − τ)·slow + τ·live
    return logs


def train(args: Args) -> Path:
    args = harness.resolve(args, ALGORITHM)  # checks the flags, and fills in a resumed run's
    with harness.Run(args, ALGORITHM) as run, harness.Envs(args, precise=True) as envs:
        if not envs.sizes.bounded:
            raise harness.UsageError(f"{args.env_id} has discrete or unbounded actions: use ppo_kl.py")
        if args.total_timesteps < args.learning_starts + args.num_envs:
            raise harness.UsageError(f"--total-timesteps ends within --learning-starts {args.learning_starts}")
        agent = Agent(envs.sizes, args).to(run.device)
        run.warm_start(agent)  # --init-from
        target = copy.deepcopy(agent).requires_grad_(False)
        adam = partial(torch.optim.Adam, lr=args.learning_rate, fused=harness.can_fuse(run.device))
        optimizers = {"actor": adam(agent.actor.parameters()), "critics": adam(agent.critics.parameters())}
        buffer = ReplayBuffer(args.buffer_size, envs.sizes, run.device)
        run.keep(envs.sizes, agent=agent, target=target, buffer=buffer, envs=envs, **optimizers)  # saved and resumed
        value_layers = [critic[-1] for critic in (*agent.critics, *target.critics)]  # they follow the rewards' scale
        logs: dict[str, Tensor] = {}

        while not run.finished:
            obs = envs.obs
            warm_up = run.step < args.learning_starts and not args.init_from
            if warm_up:
                actions = np.random.uniform(-1, 1, (args.num_envs, envs.sizes.act_dim))
            else:
                actions = agent.sample(agent.observe(obs)).cpu().numpy()
            step = envs.step(envs.sizes.stretch(actions))
            run.advance(args.num_envs, envs.pop_episodes())

            agent.obs_units.replace_wild_origin(obs, step.next_obs, stored=buffer.observations)
            obs = agent.obs_units.shift(obs)  # less a fixed origin, so that float32 holds it
            buffer.add(obs, actions, step.reward, agent.obs_units.shift(step.next_obs), step.terminated)
            agent.obs_units.track(obs)
            agent.reward_units.track(step.reward, [] if warm_up else value_layers)  # untrained ones have no scale yet

            if run.step > args.learning_starts:
                for number in range(run.step - args.num_envs, run.step):  # one update for each new transition
                    batch = buffer.sample(args.batch_size, agent)
                    logs |= learn(agent, target, optimizers, batch, number % args.policy_frequency == 0, args)
            if run.every(100):
                run.log(logs)
            run.end_iteration(agent.act)  # evaluate, save, stop on a signal
    return run.folder


def load_agent(folder: str | Path, device: str | torch.device = "cpu") -> Agent:
    return harness.load_agent(Agent, Args, ALGORITHM, folder).to(device)


def play(args: Args) -> list[float]:
    return harness.play_run(load_agent, args, ALGORITHM)


if __name__ == "__main__":
    harness.main(Args, train, play, __doc__)

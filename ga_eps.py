"""A (μ + λ) genetic algorithm over policy weights, with ε-greedy rollouts. No gradients are taken.

Each generation breeds λ children from μ parents, by simulated binary crossover and Gaussian mutation, plays them, and
keeps the champion and the best μ − 1 others. The leaders are played again, so that one lucky episode does not rule for
ever. The population is one tensor, and one batched pass acts for every living episode. A child is just (two parents,
σ, a seed), so any worker can rebuild it, and the result does not depend on how many there are.

Deb and Agrawal, Simulated Binary Crossover for Continuous Search Space (1995); related: Such et al., Deep
Neuroevolution (arXiv 1712.06567).
This script needs the project readable-rl, which `pip install .` installs from its clone.

    python ga_eps.py --env-id CartPole-v1 --total-timesteps 3e5
    python ga_eps.py --env-id Hopper-v4 --total-timesteps 2e6 --survival-bonus 1
    python ga_eps.py --play runs/<folder> --capture-video
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, SupportsFloat

import numpy as np
import torch
from torch import Tensor, nn

from common import harness
from common.harness import AtMost, Count, Fraction, NonNegative, Positive, Whole
from common.stats import RunningStats

ALGORITHM = "ga_eps"


@dataclass
class Args(harness.RunArgs):
    # Breeding
    num_parents: Annotated[Count, AtMost(100_000)] = 10
    """μ, the survivors of a generation"""
    num_children: Annotated[Count, AtMost(100_000)] = 32
    """λ, the children of a generation"""
    crossover: Literal["gene", "genome", "none"] = "gene"
    """a β for each gene, which is taken from either side; one β for the genome; or a copy of one parent"""
    crossover_eta: NonNegative = 20.0
    """η: the larger, the nearer a child's gene is to a parent's"""
    mutation_std: NonNegative = 0.8
    """σ, the standard deviation of the noise that is added to every gene of the first child, at the start"""
    mutation_range: Positive = 16.0
    """the first child's σ over the last child's; 1 gives all children the same"""
    mutation_decay: Fraction = 0.8
    """the share of σ that is gone by the end of the budget; it falls linearly"""

    # Fitness
    fitness: Literal["return", "accumulated"] = "return"
    """Σ r_t, or Σ (t + 1)·r_t, which favours late reward"""
    survival_bonus: float = 0.0
    """what the environment pays just for staying alive; it is taken off each reward for fitness only"""
    child_episodes: Annotated[Count, AtMost(10_000)] = 1
    """episodes that each child plays"""
    num_leaders: Count = 3
    """parents that are played again in every generation: the champion and its challengers"""
    leader_episodes: Annotated[Count, AtMost(10_000)] = 3
    """episodes that each of them plays"""

    # Exploration in rollouts
    start_e: Fraction = 0.1
    """ε, the chance of a uniformly random action, at the start"""
    end_e: Fraction = 0.0
    """ε at the end of its schedule"""
    exploration_fraction: Fraction = 0.5
    """the share of the budget over which ε falls"""
    box_epsilon: bool = False
    """apply ε to Box actions too"""
    action_noise: NonNegative = 0.01
    """the standard deviation of the noise on Box actions, in units of half their range"""

    # Policy
    policy: Literal["linear", "mlp"] = "linear"
    """the network; on images it sits on top of a small CNN"""
    hidden_size: Annotated[Count, AtMost(16_384)] = 32
    """units in each of the MLP's two hidden layers"""
    norm_obs: bool = True
    """normalise observations by statistics that the whole population shares"""

    # Where the episodes are played. At most, this changes the rounding.
    num_envs: Count = 64
    """the most episodes that a process plays side by side"""
    ray_address: str | None = None
    """play on Ray: local starts an instance; auto or HOST:PORT joins a cluster"""
    num_workers: Whole = 0
    """Ray workers, one core each; 0 is two for local, and every core of a cluster"""

    cuda: bool = False
    """use the GPU if there is one, and with it one process instead of every core"""

    # The task
    env_id: str = "Swimmer-v4"
    """a Gymnasium id, or module:Id for your own environment"""

    CHANGEABLE = (*harness.RunArgs.CHANGEABLE, "num_envs", "ray_address", "num_workers")  # on a resume
    NETWORK = ("policy", "hidden_size", "num_parents", "norm_obs")  # --init-from keeps these

    def longest_episode(self) -> int:
        """Without a time limit a policy can loop for ever. Episodes are cut here, so a generation fits the budget."""
        episodes = self.num_children * self.child_episodes + self.num_leaders * self.leader_episodes
        return self.total_timesteps // episodes


# ---- The networks, a population at a time

CONVOLUTIONS = [(8, 8, 4), (16, 4, 2)]  # the channels, kernel and stride of each layer of the CNN
CLIP = 5  # the bound on a normalised observation
Layer = tuple[Tensor, Tensor]  # weights, (genomes, inputs, outputs), and biases, (genomes, 1, outputs)


def layer_shapes(sizes: harness.Sizes, args: Args) -> list[tuple[int, int]]:
    """(inputs, outputs) of each layer. A genome holds each layer's weights and then its biases, layer after layer."""
    shapes = []
    width = sizes.obs_dim
    if sizes.image:
        channels, rows, columns = sizes.obs_shape
        for outputs, kernel, stride in CONVOLUTIONS:
            shapes.append((channels * kernel**2, outputs))  # a convolution is a linear layer on each patch
            channels = outputs
            rows = (rows - kernel) // stride + 1
            columns = (columns - kernel) // stride + 1
        width = channels * rows * columns
    hidden = [args.hidden_size] * 2 if args.policy == "mlp" else []
    return shapes + list(pairwise([width, *hidden, sizes.act_dim]))


def unpack(genomes: Tensor, shapes: list[tuple[int, int]]) -> list[Layer]:
    pieces = genomes.split([(inputs + 1) * outputs for inputs, outputs in shapes], dim=1)
    layers = []
    for piece, (inputs, outputs) in zip(pieces, shapes, strict=True):
        matrix = piece.unflatten(1, (inputs + 1, outputs))
        layers.append((matrix[:, :-1].contiguous(), matrix[:, -1:].contiguous()))
    return layers


def convolve(layers: list[Layer], maps: Tensor) -> Tensor:
    """Genome g's CNN on image g: (genomes, channels, rows, columns) -> the same, smaller."""
    for (weights, biases), (_, kernel, stride) in zip(layers, CONVOLUTIONS, strict=True):
        windows = maps.unfold(2, kernel, stride).unfold(3, kernel, stride)
        patches = windows.permute(0, 2, 3, 1, 4, 5).flatten(3)  # (genomes, rows, columns, channels·kernel²)
        outputs = torch.baddbmm(biases, patches.flatten(1, 2), weights).relu()
        maps = outputs.transpose(1, 2).unflatten(2, patches.shape[1:3])
    return maps


def forward(layers: list[Layer], obs: Tensor) -> Tensor:
    """Genome g's outputs for observation g: (genomes, act)."""
    if obs.dim() == 4:
        obs = convolve(layers[: len(CONVOLUTIONS)], obs)
        layers = layers[len(CONVOLUTIONS) :]
    hidden = obs.flatten(1)[:, None]  # (genomes, 1, inputs)
    for weights, biases in layers[:-1]:
        # `baddbmm` is biases + hidden @ weights for each genome, and rounds the same however many there are.
        hidden = torch.baddbmm(biases, hidden, weights).tanh()
    weights, biases = layers[-1]
    return torch.baddbmm(biases, hidden, weights)[:, 0]


class Agent(nn.Module):
    """The parents, what is known of their fitness, and the observation statistics.

    Row 0 is the champion, who acts: the best proven, who need not be the fittest. The rest follow, fittest first.
    """

    genomes: Tensor  # (parents, genes)

    def __init__(self, sizes: harness.Sizes, args: Args) -> None:
        super().__init__()
        self.sizes = sizes
        self.args = args
        self.kind = "MLP" if args.policy == "mlp" else "linear policy"  # for the run's first lines
        self.shapes = layer_shapes(sizes, args)
        self.obs_stats = RunningStats(() if sizes.image else sizes.obs_shape)
        genes = []
        for inputs, outputs in self.shapes:
            layer = torch.randn(args.num_parents, (inputs + 1) * outputs)
            genes.append(0.1 * layer / math.sqrt(inputs + 1))  # small, so that the timid mutations count from the start
        self.register_buffer("genomes", torch.cat(genes, dim=1))
        self.fitness = np.zeros(args.num_parents)  # the mean over each parent's episodes; meaningless if it has none
        self.plays = np.zeros(args.num_parents, np.int64)  # how many those were
        self.generation = 0

    def get_extra_state(self) -> dict[str, Any]:
        """torch saves this beside the tensors."""
        return {"generation": self.generation, "fitness": self.fitness.tolist(), "plays": self.plays.tolist()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.generation = state["generation"]
        self.fitness = np.array(state["fitness"])
        self.plays = np.array(state["plays"])

    def observe(self, obs: np.ndarray) -> Tensor:
        if self.sizes.image:
            return self.sizes.pixels(torch.as_tensor(obs, device=self.genomes.device))
        if self.args.norm_obs:
            obs = self.obs_stats.normalize(obs, CLIP)
        return torch.as_tensor(obs, dtype=torch.float32, device=self.genomes.device)

    def as_policy(self, outputs: Tensor, masks: Any) -> Tensor:
        """Actions in [−1, 1]; or logits, (rows, parts, choices), which are `harness.ILLEGAL` where the mask says so."""
        if not self.sizes.discrete:
            return outputs.tanh()
        return self.sizes.by_part(outputs, torch.as_tensor(masks, device=outputs.device) if self.sizes.masked else None)

    def choose(self, policy: np.ndarray, epsilon: float, generators: list[np.random.Generator]) -> np.ndarray:
        """The greedy actions. A row that has a generator is noisy, and with probability ε uniformly random."""
        discrete = self.sizes.discrete
        actions = policy.argmax(-1) if discrete else policy.copy()
        for row, generator in enumerate(generators):
            if epsilon and generator.random() < epsilon:
                draws = generator.uniform(-1, 1, policy[row].shape)
                actions[row] = np.where(policy[row] > harness.ILLEGAL, draws, -2).argmax(-1) if discrete else draws
            elif not discrete:
                actions[row] += generator.normal(0, self.args.action_noise, self.sizes.act_dim)
        return self.sizes.stretch(actions)

    @harness.any_batch
    def act(self, obs: np.ndarray, stochastic: bool = False, mask: np.ndarray | None = None) -> np.ndarray:
        """The champion's actions for a batch of raw observations."""
        champion = unpack(self.genomes[:1].expand(len(obs), -1), self.shapes)
        policy = self.as_policy(forward(champion, self.observe(obs)), mask).cpu().numpy()
        generators = []
        if stochastic:
            generators = [np.random.default_rng(np.random.randint(2**31))] * len(obs)
        return self.choose(policy, epsilon_at(0, self.sizes, self.args), generators)

    def for_export(self, obs: Tensor, masks: Tensor | None = None) -> Tensor:
        """`act` in tensors alone, before the actions are stretched to the bounds: what --export writes."""
        if self.sizes.image:
            obs = self.sizes.pixels(obs)
        elif self.args.norm_obs:
            obs = self.obs_stats.normalize_tensor(obs, CLIP)
        champion = unpack(self.genomes[:1].expand(obs.shape[0], -1), self.shapes)
        policy = self.as_policy(forward(champion, obs), masks)
        return policy.argmax(-1) if self.sizes.discrete else policy


# ---- Breeding


class Task(NamedTuple):
    """One episode of one genome. Without a second parent, the genome is the first parent as it is."""

    first: int
    second: int | None
    genome_seed: int
    episode_seed: int
    mutation_std: float = 0.0


def plan(generation: int, step: int, args: Args) -> list[Task]:
    """The episodes of a generation: the children's, then the leaders'. The leaders are the top --num-leaders rows."""
    boldest = args.mutation_std * (1 - args.mutation_decay * step / args.total_timesteps)
    # σ falls from child to child in equal ratios: the bold ones can leave a poor gait while the timid ones refine it.
    stds = boldest / np.geomspace(1, args.mutation_range, args.num_children)
    tasks = []
    for child, std in enumerate(stds):
        seed = harness.derive_seed(args.seed, generation, child)
        generator = np.random.default_rng([seed, 1])  # a stream apart from the one that `breed` gets from this seed
        first, second = generator.choice(args.num_parents, 2, replace=False).tolist()
        for episode in range(args.child_episodes):
            tasks.append(Task(first, second, seed, harness.derive_seed(seed, episode), std))
    for leader in range(args.num_leaders):
        seed = harness.derive_seed(args.seed, generation, args.num_children + leader)
        for episode in range(args.leader_episodes):
            tasks.append(Task(leader, None, seed, harness.derive_seed(seed, episode)))
    return tasks


def spread_factor(u: np.ndarray, eta: float) -> np.ndarray:
    """Simulated binary crossover's β from a uniform u: (2u)^{1/(η+1)} for u ≤ ½, and (2(1 − u))^{−1/(η+1)} above."""
    return np.where(u <= 0.5, 2 * u, 0.5 / (1 - u)) ** (1 / (eta + 1))


def cross(first: Tensor, second: Tensor, beta: Tensor) -> Tensor:
    """½[(1 + β)·p₁ + (1 − β)·p₂]: p₁ at β = 1, their mean at 0, and p₂ at −1."""
    return 0.5 * ((1 + beta) * first + (1 - beta) * second)


def breed(parents: Tensor, task: Task, args: Args) -> Tensor:
    """The task's genome. Its noise comes from the seed, on the CPU, so that every worker makes the same child."""
    if task.second is None:
        return parents[task.first]
    generator = np.random.default_rng(task.genome_seed)
    genes = parents.shape[1]
    if args.crossover == "gene":
        beta = spread_factor(generator.random(genes), args.crossover_eta)
        beta *= generator.choice([-1, 1], genes)  # each gene comes from near either parent
    elif args.crossover == "genome":
        beta = spread_factor(generator.random(1), args.crossover_eta)
    else:
        beta = np.ones(1)
    on_device = partial(torch.as_tensor, dtype=torch.float32, device=parents.device)
    child = cross(parents[task.first], parents[task.second], on_device(beta))
    mutation = task.mutation_std * on_device(generator.standard_normal(genes))
    return child + mutation


# ---- Playing


class Outcome(NamedTuple):
    total: float  # the raw return
    length: int
    fitness: dict[str, float]  # by each rule of --fitness
    novelty: float  # the policy's entropy, summed over the episode; it is only logged
    obs_moments: tuple[Any, Any] | None  # the mean and variance of what it saw
    info: Mapping[str, float] = {}  # what is logged of the episode's last `info`


def score(rewards: np.ndarray, seen: RunningStats, novelty: float, args: Args) -> Outcome:
    earned = rewards - args.survival_bonus
    times = np.arange(1, len(earned) + 1)
    fitness = {"return": earned.sum(), "accumulated": (times * earned).sum()}
    return Outcome(rewards.sum(), len(rewards), fitness, novelty, (seen.mean, seen.var) if seen.count else None)


def epsilon_at(step: int, sizes: harness.Sizes, args: Args) -> float:
    if not (sizes.discrete or args.box_epsilon):
        return 0.0
    falling_steps = max(1, args.exploration_fraction * args.total_timesteps)
    progress = min(1, step / falling_steps)
    return args.start_e + progress * (args.end_e - args.start_e)


def entropy(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    weights = np.exp(shifted)
    total = weights.sum(-1)
    return np.log(total) - (weights * shifted).sum(-1) / total


@dataclass
class Rollout:
    """One episode while it is being played."""

    env: harness.PlainEnv
    obs: np.ndarray
    generator: np.random.Generator  # for its ε and its noise
    seen: RunningStats = field(default_factory=RunningStats)
    uncounted: list[np.ndarray] = field(default_factory=list)  # observations, which join `seen` in blocks
    rewards: list[float] = field(default_factory=list)
    novelty: float = 0.0
    done: bool = False

    def step(self, action: np.ndarray) -> None:
        if not self.env.sizes.image:  # images have no statistics
            self.uncounted.append(self.obs)
        self.obs, reward, terminated, truncated, _ = self.env.step(action)
        self.rewards.append(reward)
        self.done = terminated or truncated
        if self.env.was_cut:
            harness.say_once(f"Training cuts an episode at {len(self.rewards):,} steps: see --max-episode-steps.")
        if self.uncounted and (self.done or len(self.uncounted) == 1000):
            block = np.array(self.uncounted, float)
            self.seen.merge(len(block), block.mean(0), block.var(0))
            self.uncounted.clear()


class Player:
    """Plays tasks on environments of its own. Each process, here or on Ray, has one."""

    def __init__(self, args: Args) -> None:
        torch.set_num_threads(args.threads)
        self.args = args
        self.forward = harness.compiled(forward, args.compile, dynamic=True)
        self.envs: list[harness.PlainEnv] = []

    def open(self, count: int) -> None:
        while len(self.envs) < count:
            self.envs.append(harness.make_env(self.args, images=True))
            self.envs[-1].step_cap = self.args.longest_episode()

    def play(self, agent: Agent, tasks: list[Task], epsilon: float, step: int) -> list[Outcome]:
        width = self.args.num_envs
        self.open(min(len(tasks), width))
        outcomes = []
        for start in range(0, len(tasks), width):
            outcomes += self.play_together(agent, tasks[start : start + width], epsilon, step)
        return outcomes

    def play_together(self, agent: Agent, tasks: list[Task], epsilon: float, step: int) -> list[Outcome]:
        """One whole episode for each task. Only the living ones are stepped."""
        where = f"in the generation after step {step}"
        rollouts = []
        for env, task in zip(self.envs, tasks, strict=False):
            obs, _ = env.reset(seed=task.episode_seed)
            rollouts.append(Rollout(env, obs, np.random.default_rng([task.episode_seed, 1])))
        genomes = torch.stack([breed(agent.genomes, task, self.args) for task in tasks])

        living = rollouts
        layers = unpack(genomes, agent.shapes)  # row i acts in living[i]
        while living:
            self.step_together(agent, layers, living, epsilon, where)
            rows = [row for row, rollout in enumerate(living) if not rollout.done]
            if len(rows) < len(living):
                living = [living[row] for row in rows]
                layers = [(weights[rows], biases[rows]) for weights, biases in layers]

        outcomes: list[Outcome] = []
        for rollout in rollouts:
            rewards = np.array(rollout.rewards)
            harness.require_finite(where, reward=rewards)
            outcome = score(rewards, rollout.seen, rollout.novelty, self.args)
            outcomes.append(outcome._replace(info=rollout.env.logged_info()))
        return outcomes

    def step_together(
        self, agent: Agent, layers: list[Layer], living: list[Rollout], epsilon: float, where: str
    ) -> None:
        obs = np.array([rollout.obs for rollout in living])
        masks = np.array([rollout.env.mask for rollout in living]) if agent.sizes.masked else None
        policy = agent.as_policy(self.forward(layers, agent.observe(obs)), masks).cpu().numpy()
        harness.require_finite(where, observation=obs, action=policy)
        actions = agent.choose(policy, epsilon, [rollout.generator for rollout in living])
        for rollout, action in zip(living, actions, strict=True):
            rollout.step(action)
        if agent.sizes.discrete:
            for rollout, novelty in zip(living, entropy(policy).sum(1).tolist(), strict=True):
                rollout.novelty += novelty

    def state_dict(self) -> list[Any]:
        """What the environments save of themselves, such as a curriculum's level."""
        return [env.own_state() for env in self.envs]

    def load_state_dict(self, states: list[Any]) -> None:
        self.open(len(states))
        for env, state in zip(self.envs, states, strict=False):
            env.load_own_state(state)

    def close(self) -> None:
        for env in self.envs:
            env.close()


def observe_random_episode(agent: Agent, args: Args) -> None:
    """The first statistics of the observations, so that the first generation sees them in the right scale."""
    generator = np.random.default_rng(args.seed)
    with harness.make_env(args, images=True) as env:
        obs, _ = env.reset(seed=harness.derive_seed(args.seed))
        seen, done = [obs], False
        while not done and len(seen) <= 1000:
            policy = agent.as_policy(torch.zeros(1, agent.sizes.act_dim), env.mask[None]).numpy()
            obs, _, terminated, truncated, _ = env.step(agent.choose(policy, epsilon=1, generators=[generator])[0])
            seen.append(obs)
            done = terminated or truncated
    agent.obs_stats.update(np.array(seen))


# ---- Selection

OLD_EPISODES = 20  # the most earlier episodes that count in a leader's fitness, since ε moves
PRIOR_EPISODES = 2  # the imaginary episodes that each leader gets when the champion is chosen


def void_failed_record(agent: Agent, retrials: np.ndarray, average: float) -> None:
    """If the champion's best new episode is nearer to the average child's than to its record, the record is dropped."""
    record = agent.fitness[0]
    if record > average and retrials.max() < (record + average) / 2:
        agent.plays[0] = 0


def credit_leaders(agent: Agent, retrials: np.ndarray, args: Args) -> None:
    """Take the mean score of each leader's new episodes, `retrials`, into the mean of all its episodes."""
    for leader, retrial in enumerate(retrials):
        plays = min(agent.plays[leader], OLD_EPISODES) + args.leader_episodes
        agent.fitness[leader] += (retrial - agent.fitness[leader]) * args.leader_episodes / plays
        agent.plays[leader] = plays


def choose_champion(fitness: np.ndarray, plays: np.ndarray, average: float) -> int:
    """Each leader gets imaginary episodes at the children's average, so that a long good record outranks luck."""
    totals = fitness * plays + PRIOR_EPISODES * average
    return int(np.argmax(totals / (plays + PRIOR_EPISODES)))


def select(parents: np.ndarray, children: np.ndarray, champion: int) -> list[int]:
    """From their fitness, the places of as many survivors as there were parents: the champion first, and then the
    fittest. Children are numbered after the parents, and win ties."""
    fitness = np.concatenate([parents, children])

    def rank(place: int) -> tuple[float, bool]:
        is_parent = place < len(parents)
        return -fitness[place], is_parent  # so where all returns are equal, the population still drifts

    others = [place for place in range(len(fitness)) if place != champion]
    return [champion, *sorted(others, key=rank)][: len(parents)]


def replace_parents(agent: Agent, children: list[Task], child_fitness: np.ndarray, args: Args) -> None:
    leaders = slice(args.num_leaders)
    champion = choose_champion(agent.fitness[leaders], agent.plays[leaders], child_fitness.mean())
    parent_fitness = np.where(agent.plays > 0, agent.fitness, -np.inf)  # at first, only the leaders have played
    survivors = select(parent_fitness, child_fitness, champion)

    # No child was stored: each survivor is bred again from its task, which for a parent is a plain copy.
    parents = [Task(parent, None, genome_seed=0, episode_seed=0) for parent in range(args.num_parents)]
    candidates = parents + children
    child_plays = np.full(len(children), args.child_episodes)
    agent.genomes = torch.stack([breed(agent.genomes, candidates[place], args) for place in survivors])
    agent.fitness = np.concatenate([agent.fitness, child_fitness])[survivors]
    agent.plays = np.concatenate([agent.plays, child_plays])[survivors]


def rescale(agent: Agent, old_mean: np.ndarray, old_std: np.ndarray) -> None:
    """W′ = W·σ′/σ and b′ = b + ((μ′ − μ)/σ)·W in the first layer, so that each genome acts as when it was scored.

    An input that was mostly clipped, as after being constant, cannot be kept so. What the genomes saw of it stayed
    within the clip, so its two factors do too; otherwise they would dwarf every mutation.
    """
    on_device = partial(torch.as_tensor, dtype=torch.float32, device=agent.genomes.device)
    stretch = on_device((agent.obs_stats.std / old_std).clip(max=CLIP))
    shift = on_device(((agent.obs_stats.mean - old_mean) / old_std).clip(-CLIP, CLIP))
    (weights, biases), *later_layers = unpack(agent.genomes, agent.shapes)
    biases = biases + (shift[:, None] * weights).sum(1, keepdim=True)
    weights = stretch[:, None] * weights
    layers = [(weights, biases), *later_layers]
    agent.genomes = torch.cat([torch.cat(layer, dim=1).flatten(1) for layer in layers], dim=1)


def merge_statistics(agent: Agent, outcomes: list[Outcome]) -> None:
    old_mean, old_std = agent.obs_stats.mean, agent.obs_stats.std
    for outcome in outcomes:  # in the tasks' order, whoever played them
        if outcome.obs_moments:
            agent.obs_stats.merge(outcome.length, *outcome.obs_moments)
    # Images have no statistics. The first ones are from a single episode: following their jump would inflate weights.
    if agent.args.norm_obs and agent.obs_stats.count and agent.generation:
        rescale(agent, old_mean, old_std)


def next_generation(agent: Agent, tasks: list[Task], outcomes: list[Outcome], args: Args) -> None:
    scores = np.array([outcome.fitness[args.fitness] for outcome in outcomes])
    child_scores, leader_scores = np.split(scores, [args.num_children * args.child_episodes])
    child_fitness = child_scores.reshape(args.num_children, -1).mean(1)
    retrials = leader_scores.reshape(args.num_leaders, -1)
    children = [tasks[child * args.child_episodes] for child in range(args.num_children)]  # any of its tasks breeds it

    void_failed_record(agent, retrials[0], child_fitness.mean())
    credit_leaders(agent, retrials.mean(1), args)
    replace_parents(agent, children, child_fitness, args)
    merge_statistics(agent, outcomes)
    agent.generation += 1


# ---- Diagnostics


def summarize(agent: Agent, outcomes: list[Outcome]) -> dict[str, SupportsFloat]:
    played = agent.fitness[agent.plays > 0]
    logs = {
        "fitness/champion": agent.fitness[0],
        "fitness/best": played.max(),
        "fitness/worst": played.min(),
        "fitness/std": played.std(),
        "generation/return": np.mean([outcome.fitness["return"] for outcome in outcomes]),
        "generation/accumulated_return": np.mean([outcome.fitness["accumulated"] for outcome in outcomes]),
        "population/spread": agent.genomes.std(0).mean(),
        "population/champion_norm": agent.genomes[0].norm(),
    }
    if agent.sizes.discrete:
        logs["generation/novelty"] = np.mean([outcome.novelty for outcome in outcomes])
    return logs


def log_episodes(run: harness.Run, outcomes: list[Outcome]) -> None:
    """Count their steps as if they had been played one after another."""
    step = run.step
    episodes = []
    for number, outcome in enumerate(outcomes):
        step += outcome.length
        episodes.append(harness.Episode(step, number, outcome.total, outcome.length, outcome.info))
    run.advance(step - run.step, episodes)


# ---- Training


def check(args: Args, sizes: harness.Sizes) -> None:
    if not (sizes.discrete or sizes.bounded):
        raise harness.UsageError(f"{args.env_id} has unbounded actions, which no tanh fits: use ppo_kl.py or trpo.py")
    if args.num_parents < 2:
        raise harness.UsageError(f"--num-parents {args.num_parents} is too few to breed: a child needs two")
    if not 2 <= args.num_leaders <= args.num_parents:
        raise harness.UsageError("--num-leaders must be from 2 (the champion and a challenger) to --num-parents")
    if not args.longest_episode():
        raise harness.UsageError(f"--total-timesteps {args.total_timesteps} is less than one generation's episodes")
    if args.crossover == "none":
        harness.note_idle(args, "with --crossover none", "crossover_eta")
    if args.policy == "linear":
        harness.note_idle(args, "without --policy mlp", "hidden_size")
    if sizes.discrete:
        harness.note_idle(args, "on Discrete actions", "action_noise", "box_epsilon")
    elif not args.box_epsilon:
        harness.note_idle(args, "without --box-epsilon", "start_e", "end_e", "exploration_fraction")


def train(args: Args) -> Path:
    args = harness.resolve(args, ALGORITHM)
    with harness.Run(args, ALGORITHM) as run, harness.spread(Player, args, args.num_children) as players:
        sizes = players.sizes
        check(args, sizes)
        agent = Agent(sizes, args).to(run.device)
        if run.warm_start(agent):  # --init-from
            agent.plays[:] = 0  # what the parents scored there says nothing here
        elif args.norm_obs and not (sizes.image or run.resumed):
            observe_random_episode(agent, args)
        run.keep(sizes, agent=agent, envs=players)

        while not run.finished:
            tasks = plan(agent.generation, run.step, args)
            epsilon = epsilon_at(run.step, sizes, args)
            # This is `Player.play`, with the tasks shared between this machine's cores, or Ray's workers.
            outcomes = players(agent, tasks, epsilon, run.step)
            log_episodes(run, outcomes)
            next_generation(agent, tasks, outcomes, args)
            run.log(summarize(agent, outcomes) | {"charts/epsilon": epsilon})
            run.end_iteration(agent.act)  # evaluate, save, stop on a signal
    return run.folder


def load_agent(folder: str | Path, device: str | torch.device = "cpu") -> Agent:
    return harness.load_agent(Agent, Args, ALGORITHM, folder).to(device)


def play(args: Args) -> list[float]:
    return harness.play_run(load_agent, args, ALGORITHM)


if __name__ == "__main__":
    harness.main(Args, train, play, __doc__)

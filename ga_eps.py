"""A (μ + λ) genetic algorithm over policy weights, with ε-greedy rollouts. No gradients are taken.

Each generation breeds λ children from μ parents, by simulated binary crossover and Gaussian mutation, plays them, and
keeps the best μ of parents and children. The leaders are played again, so that one lucky episode does not rule for
ever. The population is one tensor, and one batched pass acts for every living episode. A child is just (two parents,
σ, a seed), so Ray workers can rebuild it, and the result does not depend on how many there are.

Deb and Agrawal, Simulated Binary Crossover for Continuous Search Space (1995); related: Such et al., Deep
Neuroevolution (arXiv 1712.06567).

    python ga_eps.py --env-id CartPole-v1 --total-timesteps 3e5
    python ga_eps.py --env-id Hopper-v4 --total-timesteps 2e6 --survival-bonus 1 --ray-address local --num-workers 2
    python ga_eps.py --play runs/<folder> --capture-video
"""

import copy
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, SupportsFloat

import numpy as np
import torch
from torch import Tensor, nn

from common.checkpoint import load_checkpoint, load_weights
from common.cluster import ray_session
from common.device import compiled, pick_device
from common.env import PlainEnv, Sizes, derive_seed, make_env, require_finite
from common.errors import TrainingError, UsageError, exit_status
from common.flags import Count, Fraction, NonNegative, Positive, RunArgs, Whole, parse, resolve, restore
from common.logger import Episode
from common.play import play_episodes
from common.run import Run
from common.stats import RunningStats

ALGORITHM = "ga_eps"


@dataclass
class Args(RunArgs):
    env_id: str = "Swimmer-v4"
    """a Gymnasium id, or module:Id for your own environment"""

    # Policy
    policy: Literal["linear", "mlp"] = "linear"
    """the network; on images it sits on top of a small CNN"""
    hidden_size: Count = 32
    """units in each of the MLP's two hidden layers"""
    norm_obs: bool = True
    """normalise observations by statistics that the whole population shares"""

    # Breeding
    num_parents: Count = 10
    """μ, the survivors of a generation"""
    num_children: Count = 32
    """λ, the children of a generation"""
    crossover: Literal["gene", "genome", "none"] = "gene"
    """a β for each gene, which is taken from either side; one β for the genome; or a copy of one parent"""
    crossover_eta: NonNegative = 20.0
    """η: the larger, the nearer a child's gene is to a parent's"""
    mutation_std: NonNegative = 0.8
    """σ, the spread of the noise that is added to every gene of the first child, at the start"""
    mutation_range: Positive = 16.0
    """the first child's σ over the last child's; 1 gives all children the same"""
    mutation_decay: Fraction = 0.8
    """the share of σ that is gone by the end of the budget; it falls linearly"""

    # Fitness
    fitness: Literal["return", "accumulated"] = "return"
    """Σ r_t, or Σ (t + 1)·r_t, which favours late reward"""
    survival_bonus: float = 0.0
    """what the environment pays just for staying alive; it is taken off each reward for fitness only"""
    child_episodes: Count = 1
    """episodes that each child plays"""
    num_leaders: Count = 3
    """parents that are played again in every generation: the champion and its challengers"""
    leader_episodes: Count = 3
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
    """the spread of the noise on Box actions, in units of half their range"""

    # Where the episodes are played. None of this changes the result.
    num_envs: Count = 64
    """the most episodes that a process plays side by side"""
    ray_address: str | None = None
    """play on Ray: local starts an instance; auto or HOST:PORT joins a cluster"""
    num_workers: Whole = 0
    """Ray workers, one core each; 0 is two for local, and every core of a cluster"""

    CHANGEABLE = (*RunArgs.CHANGEABLE, "num_envs", "ray_address", "num_workers")


CONVOLUTIONS = [(8, 8, 4), (16, 4, 2)]  # the channels, kernel and stride of each layer of the CNN


def layer_shapes(sizes: Sizes, args: Args) -> list[tuple[int, int]]:
    """(inputs, outputs) of each layer. A genome holds each layer's weights and then its biases, layer after layer."""
    shapes, width = [], sizes.obs_dim
    if sizes.image:
        channels, rows, columns = sizes.obs_shape
        for outputs, kernel, stride in CONVOLUTIONS:
            shapes.append((channels * kernel**2, outputs))
            channels, rows, columns = outputs, (rows - kernel) // stride + 1, (columns - kernel) // stride + 1
        width = channels * rows * columns
    widths = [width, *[args.hidden_size] * (2 if args.policy == "mlp" else 0), sizes.act_dim]
    return shapes + list(pairwise(widths))


def unpack(genomes: Tensor, shapes: list[tuple[int, int]]) -> list[tuple[Tensor, Tensor]]:
    """Each layer's weights, (genomes, inputs, outputs), and biases, (genomes, 1, outputs)."""
    pieces = genomes.split([(inputs + 1) * outputs for inputs, outputs in shapes], dim=1)
    layers = [piece.unflatten(1, (-1, outputs)) for piece, (_, outputs) in zip(pieces, shapes, strict=True)]
    return [(layer[:, :-1].contiguous(), layer[:, -1:].contiguous()) for layer in layers]


def forward(layers: list[tuple[Tensor, Tensor]], obs: Tensor) -> Tensor:
    """Genome g's outputs for observation g: (genomes, act). `baddbmm` rounds the same whatever the batch's size."""
    if obs.dim() == 4:
        obs = obs / 255
        for (weights, biases), (_, kernel, stride) in zip(layers, CONVOLUTIONS, strict=False):
            patches = obs.unfold(2, kernel, stride).unfold(3, kernel, stride).permute(0, 2, 3, 1, 4, 5)
            maps = torch.baddbmm(biases, patches.flatten(3).flatten(1, 2), weights).relu()
            obs = maps.transpose(1, 2).unflatten(2, patches.shape[1:3])  # (genomes, channels, rows, columns)
        layers = layers[len(CONVOLUTIONS) :]
    hidden = obs.flatten(1)[:, None]
    for weights, biases in layers[:-1]:
        hidden = torch.baddbmm(biases, hidden, weights).tanh()
    weights, biases = layers[-1]
    return torch.baddbmm(biases, hidden, weights)[:, 0]


class Agent(nn.Module):
    """The parents, what is known of their fitness, and the observation statistics. Row 0 is the champion, who acts."""

    genomes: Tensor  # (parents, genes)

    def __init__(self, sizes: Sizes, args: Args) -> None:
        super().__init__()
        self.sizes, self.args, self.shapes, self.generation = sizes, args, layer_shapes(sizes, args), 0
        self.obs_stats = RunningStats(() if sizes.image else sizes.obs_shape)
        genes = [torch.randn(args.num_parents, (n + 1) * outputs) / math.sqrt(n + 1) for n, outputs in self.shapes]
        self.register_buffer("genomes", torch.cat(genes, dim=1))
        self.fitness = np.zeros(args.num_parents)  # the mean over each parent's episodes
        self.plays = np.zeros(args.num_parents, np.int64)  # how many those were

    def get_extra_state(self) -> dict[str, Any]:
        return {"generation": self.generation, "fitness": self.fitness.tolist(), "plays": self.plays.tolist()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.generation = state["generation"]
        self.fitness, self.plays = np.array(state["fitness"]), np.array(state["plays"])

    def observe(self, obs: np.ndarray) -> Tensor:
        if self.args.norm_obs and not self.sizes.image:
            obs = self.obs_stats.normalize(obs, clip=5)
        return torch.as_tensor(obs, dtype=None if self.sizes.image else torch.float32, device=self.genomes.device)

    def choose(self, outputs: np.ndarray, epsilon: float, generators: list[np.random.Generator]) -> np.ndarray:
        """The greedy actions. A row that has a generator is noisy, and with probability ε uniformly random."""
        count = self.sizes.act_dim
        actions = outputs.argmax(1) if self.sizes.discrete else np.tanh(outputs)
        for row, generator in enumerate(generators):
            if epsilon and generator.random() < epsilon:
                actions[row] = generator.integers(count) if self.sizes.discrete else generator.uniform(-1, 1, count)
            elif not self.sizes.discrete:
                actions[row] += generator.normal(0, self.args.action_noise, count)
        return self.sizes.stretch(actions)

    def act(self, obs: np.ndarray, stochastic: bool = False) -> np.ndarray:
        """Actions for a batch of raw observations."""
        outputs = forward(unpack(self.genomes[:1].expand(len(obs), -1), self.shapes), self.observe(obs)).cpu().numpy()
        generators = [np.random.default_rng(np.random.randint(2**31))] * len(obs) if stochastic else []
        return self.choose(outputs, epsilon_at(0, self.sizes, self.args), generators)


class Task(NamedTuple):
    """One episode of one genome. Without a second parent, the genome is the first parent as it is."""

    first: int
    second: int | None
    genome_seed: int
    episode_seed: int
    mutation_std: float = 0.0


class Outcome(NamedTuple):
    total: float  # the raw return
    length: int
    fitness: dict[str, float]  # by each rule
    novelty: float  # the policy's entropy, summed over the episode
    obs_moments: tuple[Any, Any] | None  # the mean and variance of what it saw


# ---- Breeding and selection


def spread_factor(u: np.ndarray, eta: float) -> np.ndarray:
    """SBX's β from a uniform u: (2u)^{1/(η+1)} for u ≤ ½, and (2(1 − u))^{−1/(η+1)} above."""
    return np.where(u <= 0.5, 2 * u, 0.5 / (1 - u)) ** (1 / (eta + 1))


def cross(first: Tensor, second: Tensor, beta: Tensor) -> Tensor:
    """½[(1 + β)·p₁ + (1 − β)·p₂]. Its twin, which lies as near to p₂, has −β."""
    return 0.5 * ((1 + beta) * first + (1 - beta) * second)


def breed(parents: Tensor, task: Task, args: Args) -> Tensor:
    """The task's genome. Its noise comes from the seed, on the CPU, so that every worker makes the same child."""
    if task.second is None:
        return parents[task.first]
    generator, genes = np.random.default_rng(task.genome_seed), parents.shape[1]
    on_device = partial(torch.as_tensor, dtype=torch.float32, device=parents.device)
    if args.crossover == "gene":
        beta = spread_factor(generator.random(genes), args.crossover_eta) * generator.choice([-1, 1], genes)
    else:
        beta = spread_factor(generator.random(1), args.crossover_eta) if args.crossover == "genome" else np.ones(1)
    child = cross(parents[task.first], parents[task.second], on_device(beta))
    return child + task.mutation_std * on_device(generator.standard_normal(genes))


def plan(generation: int, step: int, args: Args) -> list[Task]:
    """The episodes of a generation: the children's, then the leaders'.

    σ falls from child to child in equal ratios: the bold ones can leave a poor gait while the timid ones refine it.
    """
    tasks, boldest = [], args.mutation_std * (1 - args.mutation_decay * step / args.total_timesteps)
    for child, std in enumerate(boldest / np.geomspace(1, args.mutation_range, args.num_children)):
        seed = derive_seed(args.seed, generation, child)
        first, second = np.random.default_rng([seed, 1]).choice(args.num_parents, 2, replace=False).tolist()
        tasks += [Task(first, second, seed, derive_seed(seed, n), std) for n in range(args.child_episodes)]
    for leader in range(args.num_leaders):
        seed = derive_seed(args.seed, generation, args.num_children + leader)
        tasks += [Task(leader, None, seed, derive_seed(seed, n)) for n in range(args.leader_episodes)]
    return tasks


def choose_champion(fitness: np.ndarray, plays: np.ndarray, average: float) -> int:
    """The best mean once each leader is charged with two average episodes, so that a long record outranks luck."""
    return int(np.argmax((fitness * plays + 2 * average) / (plays + 2)))


def select(parents: np.ndarray, children: np.ndarray, champion: int) -> list[int]:
    """The survivors' places in parents + children: the champion, then the fittest. Ties go to children.

    So where all returns are equal, the population drifts instead of standing still or collapsing.
    """
    fitness = np.concatenate([parents, children])
    places = sorted(range(len(fitness)), key=lambda place: (-fitness[place], place < len(parents)))
    return [champion, *(place for place in places if place != champion)][: len(parents)]


def next_generation(agent: Agent, tasks: list[Task], outcomes: list[Outcome], args: Args) -> None:
    scores = np.array([outcome.fitness[args.fitness] for outcome in outcomes])
    split = args.num_children * args.child_episodes  # the leaders' episodes start here
    children = scores[:split].reshape(args.num_children, -1).mean(1)

    # A leader's fitness is the mean of its episodes, of which at most 20 old ones count: ε and the statistics move.
    fitness, plays, leaders = agent.fitness.copy(), agent.plays.copy(), slice(args.num_leaders)
    plays[leaders] = plays[leaders].clip(max=20) + args.leader_episodes
    replays = scores[split:].reshape(args.num_leaders, -1).mean(1)
    fitness[leaders] += (replays - fitness[leaders]) * args.leader_episodes / plays[leaders]
    champion = choose_champion(fitness[leaders], plays[leaders], children.mean())

    survivors = select(np.where(plays > 0, fitness, -np.inf), children, champion)
    recipes = [Task(parent, None, 0, 0) for parent in range(args.num_parents)] + tasks[: split : args.child_episodes]
    agent.genomes = torch.stack([breed(agent.genomes, recipes[place], args) for place in survivors])
    agent.fitness = np.concatenate([fitness, children])[survivors]
    agent.plays = np.concatenate([plays, np.full(args.num_children, args.child_episodes)])[survivors]
    for outcome in outcomes:  # in the tasks' order, whoever played them
        if outcome.obs_moments:
            agent.obs_stats.merge(outcome.length, *outcome.obs_moments)
    agent.generation += 1


# ---- Playing episodes


def epsilon_at(step: int, sizes: Sizes, args: Args) -> float:
    progress = min(1, step / max(1, args.exploration_fraction * args.total_timesteps))
    return args.start_e + progress * (args.end_e - args.start_e) if sizes.discrete or args.box_epsilon else 0.0


def entropy(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    weights = np.exp(shifted)
    return np.log(weights.sum(1)) - (weights * shifted).sum(1) / weights.sum(1)


class Player:
    """Plays tasks on environments of its own, in this process or as a Ray actor."""

    def __init__(self, args: Args) -> None:
        torch.set_num_threads(args.threads)
        self.args, self.forward = args, compiled(forward, args.compile, dynamic=True)
        self.envs: list[PlainEnv] = []

    def play(self, agent: Agent, tasks: list[Task], epsilon: float, step: int) -> list[Outcome]:
        width = min(len(tasks), self.args.num_envs)
        self.envs += [make_env(self.args, images=True) for _ in range(width - len(self.envs))]
        waves = [tasks[start : start + width] for start in range(0, len(tasks), width)]
        return [outcome for wave in waves for outcome in self.play_together(agent, wave, epsilon, step)]

    def play_together(self, agent: Agent, tasks: list[Task], epsilon: float, step: int) -> list[Outcome]:
        """One whole episode for each task. Only the living ones are stepped."""
        args, sizes, where = self.args, agent.sizes, f"in the generation after step {step}"
        layers = unpack(torch.stack([breed(agent.genomes, task, args) for task in tasks]), agent.shapes)
        generators = [np.random.default_rng([task.episode_seed, 1]) for task in tasks]
        seen = [[env.reset(seed=task.episode_seed)[0]] for env, task in zip(self.envs, tasks, strict=False)]
        rewards: list[list[float]] = [[] for _ in tasks]
        living, novelty = list(range(len(tasks))), np.zeros(len(tasks))
        while living:
            obs = np.array([seen[i].pop() if sizes.image else seen[i][-1] for i in living])  # images have no statistics
            outputs = self.forward(layers, agent.observe(obs)).cpu().numpy()
            require_finite(where, observation=obs, action=outputs)
            if sizes.discrete:
                novelty[living] += entropy(outputs)
            actions, going_on = agent.choose(outputs, epsilon, [generators[i] for i in living]), []
            for row, i in enumerate(living):
                next_obs, reward, terminated, truncated, _ = self.envs[i].step(actions[row])
                rewards[i].append(reward)
                if not (terminated or truncated):
                    seen[i].append(next_obs)
                    going_on.append(row)
            if len(going_on) < len(living):
                living, layers = [living[row] for row in going_on], [(w[going_on], b[going_on]) for w, b in layers]
        require_finite(where, reward=np.concatenate(rewards))
        return [score(np.array(rewards[i]), seen[i], novelty[i], args) for i in range(len(tasks))]

    def close(self) -> None:
        for env in self.envs:
            env.close()


def score(rewards: np.ndarray, seen: list[np.ndarray], novelty: float, args: Args) -> Outcome:
    earned = rewards - args.survival_bonus
    fitness = {"return": earned.sum(), "accumulated": (np.arange(1, len(earned) + 1) * earned).sum()}
    moments = (np.mean(seen, 0, dtype=np.float64), np.var(seen, 0, dtype=np.float64)) if seen else None
    return Outcome(rewards.sum(), len(rewards), fitness, novelty, moments)


@contextmanager
def players(args: Args) -> Iterator[Callable[[Agent, list[Task], float, int], list[Outcome]]]:
    """`Player.play`, here or spread over Ray. A worker that dies is restarted and plays its share again."""
    if not args.ray_address:
        with closing(Player(args)) as player:
            yield player.play
        return
    with ray_session(args.ray_address, args.num_workers or 2) as ray:
        cores = int(ray.cluster_resources().get("CPU", 0))
        if not 1 <= (count := args.num_workers or cores) <= cores:
            raise UsageError(f"--num-workers {count} is more than the cluster's {cores} cores: lower it or add nodes")
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the workers need no copy of this script
        remote_player = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=3)(Player)
        workers = [remote_player.remote(args) for _ in range(count)]

        def play_on_ray(agent: Agent, tasks: list[Task], epsilon: float, step: int) -> list[Outcome]:
            parents = ray.put(copy.deepcopy(agent).cpu())  # once, whatever the number of children
            busy = workers[: len(tasks)]
            calls = [worker.play.remote(parents, tasks[n :: len(busy)], epsilon, step) for n, worker in enumerate(busy)]
            try:
                shares = ray.get(calls)
            except ray.exceptions.RayTaskError as error:  # from the user's environment, it carries their traceback
                raise error.cause if isinstance(error.cause, TrainingError | UsageError) else error from None
            except ray.exceptions.RayError as error:
                raise TrainingError(f"Ray failed after step {step}: {error}") from None
            return [shares[n % len(busy)][n // len(busy)] for n in range(len(tasks))]

        yield play_on_ray


# ---- Training


def summarize(agent: Agent, outcomes: list[Outcome]) -> dict[str, SupportsFloat]:
    played = agent.fitness[agent.plays > 0]
    return {
        "fitness/champion": agent.fitness[0],
        "fitness/best": played.max(),
        "fitness/worst": played.min(),
        "fitness/std": played.std(),
        "generation/return": np.mean([outcome.fitness["return"] for outcome in outcomes]),
        "generation/accumulated_return": np.mean([outcome.fitness["accumulated"] for outcome in outcomes]),
        "population/spread": agent.genomes.std(0).mean(),
        "population/champion_norm": agent.genomes[0].norm(),
    } | ({"generation/novelty": np.mean([outcome.novelty for outcome in outcomes])} if agent.sizes.discrete else {})


def check(args: Args, sizes: Sizes) -> None:
    if not (sizes.discrete or sizes.bounded):
        raise UsageError(f"{args.env_id} has unbounded actions and this script squashes them: use ppo_kl.py or trpo.py")
    if args.num_parents < 2:
        raise UsageError(f"--num-parents {args.num_parents} is too few to breed: a child needs two")
    if not 2 <= args.num_leaders <= args.num_parents:
        raise UsageError(
            f"--num-leaders must be from 2 (the champion and a challenger) to the {args.num_parents} parents"
        )
    if args.total_timesteps < len(plan(0, 0, args)):
        raise UsageError(f"--total-timesteps {args.total_timesteps} is less than one generation's episodes: raise it")


def train(args: Args) -> Path:
    args = resolve(args, ALGORITHM)
    with make_env(args, images=True) as env:
        check(args, sizes := env.sizes)
    with Run(args, ALGORITHM) as run, players(args) as play_tasks:
        agent = Agent(sizes, args).to(run.device)
        run.keep(sizes, agent=agent)

        while not run.finished:
            tasks, epsilon = plan(agent.generation, run.step, args), epsilon_at(run.step, sizes, args)
            outcomes = play_tasks(agent, tasks, epsilon, run.step)
            ends = run.step + np.cumsum([outcome.length for outcome in outcomes])  # as if played one after another
            episodes = [Episode(int(ends[n]), n, outcome.total, outcome.length) for n, outcome in enumerate(outcomes)]
            run.advance(int(ends[-1]) - run.step, episodes)
            next_generation(agent, tasks, outcomes, args)
            run.log(summarize(agent, outcomes) | {"charts/epsilon": epsilon})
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

"""When do the genetic algorithm's random actions help, and when does its crossover?

    python examples/ideas/genetic_operators.py

Both tasks are toys. On FrozenLake without slipping, only the goal pays, so selection is blind until a first success.
The second task is a quadratic bowl in 20 genes, whose steepest axis curves 100 times as much as its flattest. If those
axes are the genes, each gene is good or bad by itself. If the bowl is rotated, genes are good only in combination.
"""

import numpy as np
import torch
import tyro
from experiment import print_header, print_row, read_table, trained

import ga_eps
from common import harness
from common.stats import RunningStats

LAKE = {"env_id": "FrozenLake-v1", "env_kwargs": {"is_slippery": False}, "episodes": 0}
GENES = 20


def first_success(epsilon: float, seed: int, steps: int = 20_000) -> float:
    """The step of the first episode that reaches the goal, or infinity."""
    with trained(ga_eps, start_e=epsilon, end_e=epsilon, total_timesteps=steps, seed=seed, **LAKE) as folder:
        episodes = read_table(folder / "episodes.tsv")
    return episodes["step"][episodes["return_"] > 0].min(initial=np.inf)


def final_loss(crossover: str, rotated: bool, seed: int, generations: int = 50) -> float:
    """The script's breeding and selection, with the bowl's height at a genome in place of an episode."""
    torch.manual_seed(seed)
    args = ga_eps.Args(crossover=crossover, norm_obs=False, total_timesteps=generations, seed=seed)  # type: ignore[arg-type]
    agent = ga_eps.Agent(harness.Sizes((GENES - 1,), 1), args)  # a linear policy with that many weights and a bias
    rotation, _ = torch.linalg.qr(torch.randn(GENES, GENES))
    axes = rotation if rotated else torch.eye(GENES)
    curvatures = torch.logspace(0, 2, GENES)

    def loss(genome: torch.Tensor) -> float:
        return (curvatures * (axes @ genome - 2) ** 2).sum().item()

    for generation in range(generations):
        tasks = ga_eps.plan(generation, generation, args)
        rewards = [-loss(ga_eps.breed(agent.genomes, task, args)) for task in tasks]
        outcomes = [ga_eps.score(np.array([reward]), RunningStats(), 0, args) for reward in rewards]
        ga_eps.next_generation(agent, tasks, outcomes, args)
    return loss(agent.genomes[0])


def main(seeds: tuple[int, ...] = tuple(range(1, 11))) -> None:
    torch.set_num_threads(1)
    print_header("ε", f"Runs of {len(seeds)} that reach the goal", "Median step of the first success")
    for epsilon in (0, 0.1, 0.5):
        firsts = [first_success(epsilon, seed) for seed in seeds]
        median = np.median(firsts)
        print_row(epsilon, np.isfinite(firsts).sum(), f"{median:,.0f}" if np.isfinite(median) else "never")

    print_header("Bowl", "Median loss with crossover", "Without")
    for title, rotated in [("Along the genes", False), ("Rotated", True)]:
        medians = [np.median([final_loss(way, rotated, seed) for seed in seeds]) for way in ("gene", "none")]
        print_row(title, *[f"{median:.1f}" for median in medians])


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""Draw what a run of td3_uncertainty.py or ddpg_replay.py has measured, from its folder.

    python examples/measures.py runs/<folder>
    python examples/measures.py runs/<folder> --over 1 2 --out mine.png

The maps are of the last checkpoint, over two observations. A point takes the others from the nearest visited state.
For TD3 it also prints how well each measure tells visited states from unvisited ones.
"""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor

import ddpg_replay as ddpg
import td3_uncertainty as td3
from common.harness.errors import UsageError, exit_status, import_extra
from common.harness.runs.checkpoint import load_checkpoint
from common.harness.runs.saved_flags import restore
from common.logger import one_line

CELLS = 48  # along each side of a map
MOST_STATES = 20_000  # of a longer buffer, evenly spaced ones stand for the rest
PROBES = 2_000
MASKS = 200  # with the ten of a run, one draw of masks would decide the result


def nearest(points: np.ndarray, visited: np.ndarray, rank: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The distance to each point's `rank`th nearest visited state, in standard deviations, and its row."""
    mean, std = visited.mean(0), visited.std(0)
    points_t, visited_t = (torch.tensor((rows - mean) / np.where(std > 0, std, 1)) for rows in (points, visited))
    found = [torch.cdist(some, visited_t).kthvalue(rank) for some in points_t.split(256)]
    return np.concatenate([part.values for part in found]), np.concatenate([part.indices for part in found])


def probes(visited: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Visited states, and unvisited ones. Those take each observation from another state, so no value is new alone.

    They are kept if they are further from the data than 99% of visited states are from the next.
    """
    rng = np.random.default_rng(0)
    seen = rng.permutation(visited)[:PROBES]
    mixed = rng.permuted(seen, axis=0)
    usual_gaps, _ = nearest(seen, visited, rank=2)  # the nearest is the state itself
    gaps, _ = nearest(mixed, visited)
    return seen, mixed[gaps > np.quantile(usual_gaps, 0.99) + 1e-6]


def area_under_roc(seen: np.ndarray, unseen: np.ndarray) -> float:
    """The chance that the measure is higher in an unvisited state than in a visited one. A tie counts half."""
    return float(np.sign(unseen[:, None] - seen).mean() / 2 + 0.5)


def uncertainties(agent: td3.Agent, posterior: td3.Posterior, obs: Tensor) -> dict[str, Tensor]:
    parts = []
    for some in obs.split(64):
        samples = posterior(posterior.snapshot.actor, some)
        parts.append(td3.measure(agent, posterior, some, agent.actor(some), samples))
    found = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return {
        "Action std under dropout": found["unc"].sqrt().mean(1),
        "Q std under dropout": found["q_post"].std(1).mean(1),
        "RND error of the state": found["rnd_error"][:, 0],
    }


def covariance(agent: ddpg.Agent, obs: Tensor) -> tuple[Tensor, Tensor]:
    """Each dimension's σ, (states, act), and the correlation matrices, (states, act, act)."""
    _, alpha, beta = agent.actor.split(agent.actor(obs))
    factor = ddpg.correlation_factor(beta, agent.sizes.act_dim)
    return (alpha / 2).exp(), factor @ factor.mT


def read_table(path: Path) -> np.ndarray:
    try:
        return np.genfromtxt(path, delimiter="\t", names=True, ndmin=1)
    except (OSError, ValueError, IndexError) as error:
        raise UsageError(f"cannot read {path} as the run wrote it: {error}") from None


class Picture:
    """Six panels. The first is where the agent has been, and every map has its outline."""

    def __init__(self, visited: np.ndarray, over: tuple[int, int]) -> None:
        self.figure = import_extra("matplotlib.figure", "bench").Figure((13, 7), layout="constrained")
        self.places = iter(range(1, 7))
        self.over = over
        plane = visited[:, over]
        margin = 0.15 * np.where(np.ptp(plane, axis=0) > 0, np.ptp(plane, axis=0), 1)
        edges = np.linspace(plane.min(0) - margin, plane.max(0) + margin, CELLS + 1)
        self.visits = np.histogramdd(plane, list(edges.T))[0].T
        self.x, self.y = np.meshgrid(*((edges[1:] + edges[:-1]) / 2).T)
        points = np.column_stack([self.x.ravel(), self.y.ravel()])
        self.states = visited[nearest(points, plane)[1]]
        self.states[:, over] = points
        self.map("Visits", np.where(self.visits, self.visits, np.nan), outline=False)

    def panel(self, title: str, **labels: str) -> Any:
        return self.figure.add_subplot(2, 3, next(self.places), title=title, **labels)

    def map(self, title: str, values: np.ndarray, outline: bool = True) -> None:
        axes = self.panel(title, xlabel=f"o_{self.over[0]}", ylabel=f"o_{self.over[1]}")
        low, high = np.nanquantile(values, [0.05, 1])  # a few values near 0 would use up the colours
        scale = "log" if 0 < 10 * low < high else "linear"
        cells = axes.pcolormesh(self.x, self.y, values.reshape(CELLS, CELLS).clip(low), norm=scale)
        self.figure.colorbar(cells)
        if outline:
            axes.contour(self.x, self.y, self.visits > 0, [0.5], colors="white", linewidths=0.7)

    def history(self, title: str, steps: np.ndarray, lines: list[np.ndarray], scale: str = "linear") -> None:
        axes = self.panel(title, xlabel="step", yscale=scale)
        axes.plot(steps, np.transpose(lines), linewidth=0.8)


def draw_td3(picture: Picture, folder: Path, agent: td3.Agent, args: td3.Args, visited: np.ndarray) -> None:
    torch.manual_seed(0)
    posterior = td3.Posterior(agent, replace(args, posterior_samples=MASKS))
    posterior.redraw_masks()
    measure = partial(uncertainties, agent, posterior)
    for title, values in measure(agent.observe(picture.states)).items():
        picture.map(title, values.numpy())

    if (folder / "dropout_uncertainty.txt").exists():  # not with --track-every 0, or during the warm-up
        table = read_table(folder / "dropout_uncertainty.txt")
        tracked, dims = range(args.tracked_observations), range(agent.sizes.act_dim)
        stds = [np.sqrt([table[f"Obs{j}_unc_{i}"] for i in dims]).mean(0) for j in tracked]
        errors = [table[f"Obs{j}_rnd_error"] for j in tracked]
        picture.history("Tracked observations: action std", table["Step"], stds)
        picture.history("Tracked observations: RND error", table["Step"], errors, scale="log")

    seen, unseen = probes(visited)
    if len(unseen) < len(seen) / 20:
        print("The visited states fill their ranges, so there are too few unvisited ones to test the measures on.")
        return
    print(f"Area under the ROC curve, for {len(unseen):,} unvisited states against {len(seen):,} visited:")
    on_seen, on_unseen = measure(agent.observe(seen)), measure(agent.observe(unseen))
    for title in on_seen:
        print(f"  {area_under_roc(on_seen[title].numpy(), on_unseen[title].numpy()):.2f}  {title}")


def draw_ddpg(picture: Picture, folder: Path, agent: ddpg.Agent, args: ddpg.Args, visited: np.ndarray) -> None:
    if agent.learned:
        stds, _ = covariance(agent, agent.observe(picture.states))
        picture.map("Learned σ, mean over the actions", stds.mean(1).numpy())
        stds, correlations = covariance(agent, agent.observe(visited))
        axes = picture.panel("Learned σ in the visited states", xlabel="action", ylabel="σ before the tanh")
        axes.boxplot(stds.numpy(), positions=range(agent.sizes.act_dim), showfliers=False)
        if agent.sizes.act_dim > 1:
            axes = picture.panel("Learned correlation, mean over them", xlabel="action", ylabel="action")
            picture.figure.colorbar(axes.imshow(correlations.mean(0).numpy(), cmap="RdBu_r", vmin=-1, vmax=1))
    for network in ("actor", "critic"):
        if (folder / f"{network}_lp_log.txt").exists():  # not with --progress-every 0
            table = read_table(folder / f"{network}_lp_log.txt")
            picture.history(f"The {network}'s learning progress, L2LP", table["Step"], [table["L2LP"]])


@torch.no_grad()
def main(folder: tyro.conf.Positional[Path], over: tuple[int, int] | None = None, out: Path | None = None) -> None:
    """
    Args:
        over: the two observations on the maps' axes, counted from 0; by default the first and the last
        out: the picture; by default measures.png in the run's folder
    """
    try:
        algorithm = json.loads((folder / "args.json").read_text(encoding="utf-8"))["algorithm"]
    except (OSError, ValueError, LookupError):
        raise UsageError(f"{folder} has no args.json of a run: give a run's folder") from None
    drawers: dict[str, tuple[Any, Any]] = {td3.ALGORITHM: (td3, draw_td3), ddpg.ALGORITHM: (ddpg, draw_ddpg)}
    if algorithm not in drawers:
        raise UsageError(f"{folder} is a run of {algorithm}: only td3_uncertainty and ddpg_replay have such measures")
    script, draw = drawers[algorithm]
    checkpoint = load_checkpoint(folder, algorithm)
    args, agent = restore(script.Args, checkpoint["args"]), script.load_agent(folder)
    if script is td3 and not args.uncertainty:
        raise UsageError(f"{folder} was run with --no-uncertainty, so it has measured nothing")
    width = agent.sizes.obs_dim
    over = over or (0, width - 1)
    if not all(0 <= index < width for index in over):
        raise UsageError(f"--over {over[0]} {over[1]}: the run's observations are 0 to {width - 1}")
    rows = checkpoint["state"]["buffer"]["rows"]
    if len(rows) < 2:
        raise UsageError(f"{folder} has saved no visited states yet")
    visited = agent.obs_units.unshift(rows[:: -(-len(rows) // MOST_STATES), :width].double().numpy())

    picture = Picture(visited, over)
    draw(picture, folder, agent, args, visited)
    picture.figure.suptitle(
        one_line(f"{algorithm} on {args.env_id}, after {checkpoint['step']:,} steps"), parse_math=False
    )
    out = out or folder / "measures.png"
    try:
        picture.figure.savefig(out, dpi=80)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {out} ({error}): give another --out") from None
    print(f"Drew {out}")


if __name__ == "__main__":
    with exit_status():
        tyro.cli(main, description=__doc__)

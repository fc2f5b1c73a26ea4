"""The effect of each idea: a script's defaults against the runs that lack the idea, on the same task and budget."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import compare
import numpy as np
import report
from escaping import markdown_row

# script: {idea: the script and the variant that lack it}
IDEAS = {
    "ppo_kwng.py": {
        "Natural gradient": ("ppo_kwng.py", "no-kwng"),
        "The actor's metric": ("ppo_kwng.py", "no-actor-metric"),  # --kwng-networks critic
        "The critic's metric": ("ppo_kwng.py", "no-critic-metric"),  # --kwng-networks actor
        "Wasserstein penalty": ("ppo_kwng.py", "no-penalty"),
        "Both, over plain PPO": ("plain_ppo.py", "default"),
    },
    "ppo_kl.py": {"KL penalty": ("plain_ppo.py", "default")},
    "trpo.py": {"Trust region, over PPO": ("plain_ppo.py", "default")},
    "td3_uncertainty.py": {"Dropout's covariance": ("td3_uncertainty.py", "gaussian")},
    "ddpg_replay.py": {"Learned covariance": ("ddpg_replay.py", "gaussian")},
    "ga_eps.py": {"ε": ("ga_eps.py", "no-epsilon"), "Crossover": ("ga_eps.py", "no-crossover")},
}


class Ablation(NamedTuple):
    script: str
    idea: str
    env: str
    runs: list[report.Record]
    without: list[report.Record]

    def final_scores(self) -> compare.Pair:
        return np.array([run["score"] for run in self.runs]), np.array([run["score"] for run in self.without])

    def final_gain(self) -> compare.Estimate:
        return compare.estimate(compare.mean_difference, [self.final_scores()])

    def mean_gain(self) -> compare.Estimate | None:
        means = report.mean_evaluations(self.runs, self.without)
        return compare.estimate(compare.mean_difference, [means]) if means else None


def pair(records: list[report.Record]) -> list[Ablation]:
    seeds = defaultdict(list)
    for run in records:
        seeds[run["script"], run["variant"], run["env"], run["budget"]].append(run)
    tasks = sorted({(run["env"], run["budget"]) for run in records})
    found = [
        Ablation(script, idea, env, seeds[script, "default", env, budget], seeds[*lacking, env, budget])
        for script, ideas in IDEAS.items()
        for idea, lacking in ideas.items()
        for env, budget in tasks
    ]
    return [each for each in found if min(len(each.runs), len(each.without)) >= compare.FEWEST_SEEDS]


def interval(gain: compare.Estimate | None) -> str:
    if gain is None:
        return ""
    value, low, high = map(report.number, gain)
    return f"**{value}** ({low} to {high})" if gain.sign() else f"{value} ({low} to {high})"


def table(found: list[Ablation]) -> str:
    header = "| Script | Idea | Task | Steps | Seeds | With | Without | Gain in final score | Gain in mean evaluation |"
    lines = [header, "|---" * 9 + "|"]
    for each in found:
        seeds = "; ".join(map(str, dict.fromkeys([len(each.runs), len(each.without)])))
        scores = [report.number(side.mean()) for side in each.final_scores()]
        named = markdown_row(each.script, each.idea, each.env, f"{each.runs[0]['budget']:,}", seeds, *scores)
        lines.append(f"{named} {interval(each.final_gain())} | {interval(each.mean_gain())} |")
    return "\n".join(lines)


def plot(found: list[Ablation], path: Path) -> None:
    """Evaluations, since a training return includes each variant's own noise."""
    panels: report.Panels = {}
    for each in (each for each in found if each.mean_gain()):
        sides = {"with the idea": each.runs, "without it": each.without}
        title = f"{each.idea}, {each.env}"
        panels[title] = {label: [np.array(run["evaluations"]) for run in runs] for label, runs in sides.items()}
    report.draw(panels, "steps", "evaluation return", path)

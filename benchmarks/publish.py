"""Redraw the docs' plots and refill their tables from benchmarks/results.

    python benchmarks/publish.py                                 # from the committed data
    python benchmarks/publish.py --add scores runs/scores        # take in finished runs first

A table stands between `<!-- name -->` and `<!-- end -->` in README.md or docs/.
"""

import json
import re
from pathlib import Path
from statistics import fmean, median

import ablations
import race
import report
import speed
import tyro

ROOT = Path(__file__).resolve().parent.parent
RESULTS, PICTURES = ROOT / "benchmarks/results", ROOT / "docs/img"
# script: its actions, the environment of its headline score, and the diagnostics that its page plots
SCRIPTS = {
    "ppo_kwng": ("Box", "Hopper-v4", ("kwng/cosine", "kwng/critic_cosine", "wasserstein/gradient_share")),
    "ppo_kl": ("Box, discrete", "Hopper-v4", ("losses/kl", "kl/beta", "losses/entropy")),
    "trpo": ("Box, discrete", "Hopper-v4", ("losses/kl", "trpo/backtracks", "trpo/actual_improvement")),
    "td3_uncertainty": ("bounded Box", "HalfCheetah-v4",
                        ("uncertainty/action_std", "uncertainty/q_std", "uncertainty/rnd_actor_error")),
    "ddpg_replay": ("bounded Box", "HalfCheetah-v4", ("covariance/std", "covariance/abs_beta", "actor_progress/L2LP")),
    "ga_eps": ("bounded Box, discrete", "Swimmer-v4", ("fitness/champion", "fitness/std", "population/spread")),
}  # fmt: skip
IDEAS = {
    "ppo_kwng": "PPO with two additions. A Wasserstein penalty limits how far an update moves the actions. A natural"
    " gradient finds the update that gains most for that distance.",
    "ppo_kl": "PPO with a penalty on how much the action probabilities change. The penalty's weight adapts.",
    "trpo": "It takes the best step that stays within a limit on how much the action probabilities change.",
    "td3_uncertainty": "TD3 that explores most where dropout changes its action most. It can also pay a bonus for"
    " unfamiliar states.",
    "ddpg_replay": "DDPG that learns how much noise to add to each action, and which actions to vary together.",
    "ga_eps": "A genetic algorithm: it mixes and mutates the weights of the best policies, and takes no gradient.",
}


def by_flags(run: report.Record) -> report.Record:
    """A script's text changes from commit to commit. Its published runs are seeds of one row while its flags stay."""
    return run | {"code": None}


def read_results() -> tuple[list[report.Record], list[ablations.Ablation]]:
    """An ablation may use the runs of the scores, so that each run is stored once."""
    scores = [*map(by_flags, report.read([RESULTS / "scores.jsonl"]))]
    return scores, ablations.pair(scores + report.read([RESULTS / "ablations.jsonl"]))


def headline(scores: list[report.Record], name: str) -> list[report.Record]:
    """The runs that stand for a script."""
    return next(runs for label, runs in report.grouped(scores)[SCRIPTS[name][1]].items() if label.startswith(name))


def score_of(runs: list[report.Record]) -> str:
    budget = f"{runs[0]['budget'] / 1e6:g}M steps, {len(runs)} seed{'s' * (len(runs) > 1)}"
    return f"{fmean(run['score'] for run in runs):,.0f} on {runs[0]['env']} ({budget})"


def overview(scores: list[report.Record], speeds: dict[str, dict]) -> str:
    plain = score_of(report.grouped(scores)["Hopper-v4"]["plain_ppo.py"])
    lines = ["| Script | What its idea does | Actions | Score | Speed of a long run |", "|---" * 5 + "|"]
    lines.append(f"| [`plain_ppo.py`](examples/plain_ppo.py) | None: it is the baseline. | Box | {plain} | |")
    for name, (actions, *_) in SCRIPTS.items():
        row = speeds[f"{name}.py, defaults"]
        ratio = median(row["rates"]) / median(speeds[row["peers"][0]]["rates"])
        peer = row["peers"][0].partition(",")[0]
        script, pace = f"[`{name}.py`]({name}.py) ([page](docs/{name}.md))", f"{ratio:.1f}× {peer}"
        lines.append(f"| {script} | {IDEAS[name]} | {actions} | {score_of(headline(scores, name))} | {pace} |")
    return "\n".join(lines)


def pages() -> dict[Path, str]:
    """Every page, with its tables as the data has them."""
    scores, found = read_results()
    speeds = json.loads((RESULTS / "speed.json").read_text())
    tables = {"scores": report.table(scores), "ablations": ablations.table(found)}
    tables |= {"speed": speed.markdown(speeds), "overview": overview(scores, speeds)}
    raced = json.loads((RESULTS / "race.json").read_text())
    tables |= {"race": race.markdown(raced, race.HOPPER), "off_policy_race": race.markdown(raced, race.CHEETAH)}
    block = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    return {
        page: block.sub(lambda m: f"<!-- {m[1]} -->\n{tables[m[1]]}\n<!-- end -->", page.read_text(encoding="utf-8"))
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    }


def take_in(name: str, folder: Path) -> None:
    """New runs replace all committed ones of their environment, script and variant, unless they are more seeds."""
    path = RESULTS / f"{name}.jsonl"
    tags = {"charts/std", *(tag for *_, tags in SCRIPTS.values() for tag in tags)}
    new = report.read([folder], tuple(sorted(tags)))
    experiments = {(run["env"], run["script"], run["variant"]): report.experiment(by_flags(run)) for run in new}
    latest = {}
    for run in (report.read([path]) if path.exists() else []) + new:
        line = run["env"], run["script"], run["variant"]
        if experiments.get(line) in (None, report.experiment(by_flags(run))):
            latest[*line, run["seed"]] = run
    report.write([latest[key] for key in sorted(latest)], path)


def draw() -> None:
    PICTURES.mkdir(exist_ok=True)
    scores, found = read_results()
    ablations.plot(found, PICTURES / "ablations.png")
    order = ["ppo_kwng.py", "td3_uncertainty.py", "ddpg_replay.py", "ppo_kl.py", "trpo.py", "ga_eps.py", "plain_ppo.py"]
    main_tasks = [run for run in scores if run["env"] in ("Hopper-v4", "HalfCheetah-v4")]
    report.plot_evaluations(main_tasks, PICTURES / "curves.png", order)
    report.plot_curves([run for run in scores if run["env"] == "ALE/Pong-v5"], "steps", PICTURES / "pong.png")
    for name, (*_, tags) in SCRIPTS.items():
        levels = {"losses/kl": 0.01}  # the default --max-kl and --target-kl
        report.plot_tags(headline(scores, name), tags, PICTURES / f"{name}.png", levels)


def main(add: tuple[str, Path] | None = None) -> None:
    if add:
        take_in(*add)
    draw()
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

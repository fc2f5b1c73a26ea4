"""A table and learning curves from any run folders.

    python benchmarks/report.py runs/sweep --out runs/report
    python benchmarks/report.py runs/sweep --baseline ppo_kl.py
    python benchmarks/report.py runs/mine benchmarks/results/scores.jsonl --tags losses/entropy

It writes table.md, steps.png, seconds.png and runs.jsonl, the compact form of the runs, which it also reads. Runs that
share --exp-name, script text and flags are seeds of one experiment. With --baseline, comparison.md says whether
each other one ends better, and whether it learns sooner.
With --tags, diagnostics.png has those TensorBoard tags.
"""

import json
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import compare
import identity
import numpy as np
import tyro
from escaping import markdown_row, plot_label

from common.harness.errors import UsageError, exit_status, import_extra, say
from common.harness.runs.checkpoint import load_checkpoint

Record = dict[str, Any]
Panels = dict[str, dict[str, list[np.ndarray]]]  # title -> label -> each seed's (x, y) points
TERMS = ("total_timesteps", "env_kwargs", "max_episode_steps")  # flags that a fair comparison has in common
POINTS = 40  # on a curve
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#000000", "#56B4E9"]  # Okabe and Ito's
COLOURS += ["#882255", "#999933", "#888888"]  # and three that stand apart from them


def binned(rows: np.ndarray, last_step: int) -> list[list[float]]:
    """The mean of `rows`, whose first column is the step, in each of POINTS equal spans that has any."""
    spans = np.ceil(rows[:, 0] * POINTS / last_step)
    return [[float(f"{value:.5g}") for value in rows[spans == span].mean(0)] for span in np.unique(spans)]


def read_table(path: Path) -> np.ndarray:
    return np.array([line.split("\t")[:5] for line in path.read_text().splitlines()[1:]], float).reshape(-1, 5)


def read_run(folder: Path, tags: tuple[str, ...]) -> Record | None:
    try:
        about = json.loads((folder / "args.json").read_text(encoding="utf-8"))
        args, script = dict(about["args"]), about["script"] or about["algorithm"]
    except (OSError, ValueError, KeyError, TypeError):
        say(f"Leaving out {folder}: its args.json is not a run's")
        return None
    try:
        saved = load_checkpoint(folder, about["algorithm"])
        stopped = saved.get("dismissed", False)  # by a listener
        if (saved["step"] + saved["stride"] <= args["total_timesteps"] and not stopped) or saved["unevaluated"]:
            raise UsageError("it has not finished")
        episodes, evaluations = read_table(folder / "episodes.tsv"), read_table(folder / "eval.tsv")
        if saved["step"] not in evaluations[:, 0]:
            raise UsageError("it has no final evaluation")
    except (UsageError, OSError, ValueError, LookupError) as error:
        say(f"Leaving out {folder}: {error}")
        return None
    final, words = evaluations[-1], identity.words_of(args)
    record = {"env": args["env_id"], "script": script, "variant": args["exp_name"] or "default", "seed": args["seed"]}
    record |= {"budget": args["total_timesteps"], "steps": saved["step"]}
    record |= {"seconds": round(saved["seconds"]), "score": final[1]}
    record |= {"commit": about["commit"], "command": shlex.join(["python", script, *words])}
    record |= {"code": identity.saved_code(folder, script), "history": about.get("history", {})}
    record |= {"resumed": bool(about.get("resumed_at")), "evaluations": evaluations[:, :2].tolist()}
    record |= {"stopped": stopped, "cut": (folder / "eval.tsv").read_text().splitlines()[-1].split("\t")[5:] == ["1"]}
    record |= {"curve": binned(episodes[:, [0, 4, 2]], saved["step"]), "tags": {}}  # (step, seconds, return)
    if tags:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
        for tag in (tag for tag in tags if tag in events.Tags()["scalars"]):
            record["tags"][tag] = binned(np.array([(e.step, e.value) for e in events.Scalars(tag)]), saved["step"])
    return record


def read(paths: list[Path], tags: tuple[str, ...] = ()) -> list[Record]:
    records = []
    for path in paths:
        if path.is_file() and path.suffix == ".jsonl":
            records += read_lines(path)
        elif not (found := sorted(path.rglob("args.json"))):
            raise UsageError(f"there is no run in {path}: give run folders, folders of them, or .jsonl files")
        else:
            records += filter(None, (read_run(about.parent, tags) for about in found))
    if not records:
        raise UsageError("none of these runs has finished: resume them first")
    return each_once(records)


def read_lines(path: Path) -> list[Record]:
    try:
        records = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]
        if all({"env", "script", "variant", "seed", "score", "command", "curve"} <= set(run) for run in records):
            return records
    except (ValueError, TypeError):
        pass
    raise UsageError(f"{path} is not a runs.jsonl of this report: give that, or the run folders")


def settings_of(run: Record) -> dict[str, str]:
    stopped = {"stopped": "stopped early"} if run.get("stopped") else {}  # it is no seed of those that went on
    return identity.settings_of(run["command"]) | run.get("history", {}) | run.get("take", {}) | stopped


def experiment(run: Record) -> str:
    """Equal for the seeds of one experiment. A file that was written without the code goes by the flags alone."""
    return json.dumps([run["script"], run["variant"], run.get("code"), settings_of(run)], sort_keys=True)


def each_once(records: list[Record]) -> list[Record]:
    """A run counts once, however many folders and files hold it. A seed with another result is another experiment."""
    with_code = {(run["command"], round(run["score"], 2)) for run in records if "code" in run}
    takes: dict[tuple[str, int], dict[str, Record]] = defaultdict(dict)
    for run in sorted(records, key=lambda run: not run["tags"]):
        if "code" in run or (run["command"], round(run["score"], 2)) not in with_code:
            run = {key: value for key, value in run.items() if key != "take"}
            result = json.dumps([run["score"], [total for *_, total in run["curve"]]])
            takes[experiment(run), run["seed"]].setdefault(result, run)
    once = []
    for runs in takes.values():
        once += [run | ({"take": {"take": f"take {n}"}} if n > 1 else {}) for n, run in enumerate(runs.values(), 1)]
    if repeats := len(records) - len(once):
        say(f"Leaving out {repeats} repeat{'s' * (repeats > 1)} of a seed with the same script, flags and result.")
    return once


def write(records: list[Record], path: Path) -> None:
    path.write_text("".join(json.dumps(run, separators=(",", ":")) + "\n" for run in records))


def grouped(records: list[Record]) -> dict[str, dict[str, list[Record]]]:
    """environment -> label -> its runs, by seed. Unlike runs of one name are labelled by what differs."""
    names: dict[tuple[str, str], dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(records, key=lambda run: (run["env"], run["script"], run["variant"], run["budget"], run["seed"])):
        name = run["script"] + ("" if run["variant"] == "default" else f", {run['variant']}")
        names[run["env"], name][experiment(run)].append(run)
    groups: dict[str, dict[str, list[Record]]] = defaultdict(dict)
    for (env, name), lines in names.items():
        firsts = [runs[0] for runs in lines.values()]
        for runs, own in zip(lines.values(), differences(firsts), strict=True):
            groups[env][", ".join([name, *own.values()])] = runs
    return groups


def differences(runs: list[Record]) -> list[dict[str, str]]:
    """For each run, its code and its flags where the runs do not all agree."""
    settings = [settings_of(run) for run in runs]
    codes = [f"code {(run.get('code') or 'unknown')[:7]}" for run in runs]
    found = []
    for own, code in zip(settings, codes, strict=True):
        peers = [(other, its_code == code) for other, its_code in zip(settings, codes, strict=True)]
        # A flag that only another version of the script has is told by the code.
        odd = {k: v for k, v in own.items() if any(other.get(k, None if same else v) != v for other, same in peers)}
        found.append(odd | ({"code": code} if len(set(codes)) > 1 else {}))
    return found


def standard_error(values: Any) -> np.ndarray:
    return np.std(values, axis=0, ddof=1) / np.sqrt(len(values))


def number(value: float) -> str:
    if 0 < abs(value) < 0.1:
        return f"{value:.2g}"
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2f}"


def last_tenth(run: Record) -> float:
    """The mean of the training curve over the last tenth of the steps; or its last point, if no episode ended there."""
    late = [total for step, _, total in run["curve"] if step > 0.9 * run["steps"]]
    return float(np.mean(late or run["curve"][-1][2]))


def remarks(run: Record) -> str:
    words = {"resumed": "resumed", "stopped": f"stopped at step {run['steps']:,}", "cut": "an episode was cut"}
    return "".join(f" ({text})" for key, text in words.items() if run.get(key))


def table(records: list[Record]) -> str:
    lines = ["| Environment | Script | Steps | Score ± s.e. | Seed: score | Training return |", "|---" * 6 + "|"]
    for env, labels in grouped(records).items():
        for label, runs in labels.items():
            scores = [run["score"] for run in runs]
            training = [last_tenth(run) for run in runs if run["curve"]]
            score = number(np.mean(scores)) + (f" ± {number(float(standard_error(scores)))}" if runs[1:] else "")
            seeds = "; ".join(f"{run['seed']}: {number(run['score'])}{remarks(run)}" for run in runs)
            last = number(float(np.mean(training))) if training else ""
            lines.append(markdown_row(env, label, f"{runs[0]['budget']:,}", score, seeds, last))
    return "\n".join(lines)


def paired(records: list[Record], baseline: str) -> dict[str, dict[str, tuple[list[Record], list[Record]]]]:
    """label -> environment -> its runs and the baseline's. The baseline is a label, or a variant's name."""
    groups = grouped(records)
    pairs: dict[str, dict[str, tuple[list[Record], list[Record]]]] = defaultdict(dict)
    for env, lines in groups.items():
        found = [baseline] if baseline in lines else [k for k, runs in lines.items() if runs[0]["variant"] == baseline]
        if found[1:]:
            raise UsageError(f"--baseline {baseline} could be {' or '.join(map(repr, found))}: give one of these")
        for label in (label for label in lines if found and label != found[0]):
            pairs[label][env] = lines[label], lines[found[0]]
    if not pairs:
        labels = ", ".join(sorted({repr(label) for lines in groups.values() for label in lines}))
        raise UsageError(f"--baseline {baseline} is no experiment that shares a task with another. They are {labels}")
    return pairs


def mean_evaluation(run: Record) -> float:
    """Over the whole run, which tells how soon it learns. A warm start's first evaluation is not its own."""
    return float(np.mean([total for step, total in run["evaluations"] if step]))


def mean_evaluations(ours: list[Record], theirs: list[Record]) -> compare.Pair | None:
    """Each run's, if all were evaluated on one schedule, and more than once."""
    counts = {sum(step > 0 for step, _ in run.get("evaluations", ())) for run in ours + theirs}
    if len(counts) > 1 or min(counts) < 2:
        return None
    return np.array([*map(mean_evaluation, ours)]), np.array([*map(mean_evaluation, theirs)])


def comparison(records: list[Record], baseline: str) -> str:
    lines = [markdown_row(f"Against {baseline}", "On", "Estimate", "95% interval", "Verdict"), "|---" * 5 + "|"]

    def add(label: str, what: str, found: compare.Estimate, level: float = 0) -> None:
        interval = f"{number(found.low)} to {number(found.high)}"
        lines.append(markdown_row(label, what, number(found.value), interval, verdict=found.verdict(level)))

    for label, tasks in paired(records, baseline).items():
        scores = {}
        for env, (ours, theirs) in tasks.items():
            pair = np.array([run["score"] for run in ours]), np.array([run["score"] for run in theirs])
            if unlike := [v for k, v in differences([ours[0], theirs[0]])[0].items() if k in TERMS]:
                lines.append(markdown_row(label, env, "", "", f"not comparable: it has {', '.join(unlike)}"))
            elif min(map(len, pair)) < compare.FEWEST_SEEDS:
                gap = number(float(compare.mean_difference([pair])))
                lines.append(markdown_row(label, env, gap, "", f"no verdict under {compare.FEWEST_SEEDS} seeds"))
            else:
                add(label, env, compare.estimate(compare.mean_difference, [pair]))
                scores[env] = compare.normalized(pair)
                if means := mean_evaluations(ours, theirs):
                    add(label, f"{env}, mean evaluation", compare.estimate(compare.mean_difference, [means]))
        if len(scores) < 2:
            continue
        sides = zip(*[(tasks[env][0][0], tasks[env][1][0]) for env in scores], strict=True)
        if any(own.keys() - {"env_id", *TERMS} for side in sides for own in differences(list(side))):
            lines.append(
                markdown_row(label, "all tasks", "", "", "not pooled: the code or flags differ between the tasks")
            )
            continue
        pairs, where = list(scores.values()), f"{len(scores)} tasks"
        ours_iqm, theirs_iqm = (compare.interquartile_mean(list(side)) for side in zip(*pairs, strict=True))
        add(label, f"{where}: IQM {ours_iqm:.2f} − {theirs_iqm:.2f}", compare.estimate(compare.iqm_difference, pairs))
        chance = compare.estimate(compare.probability_of_improvement, pairs)
        add(label, f"{where}: probability of improvement", chance, level=0.5)
    return "\n".join(lines)


def draw(
    panels: Panels,
    x_label: str,
    y_label: str,
    path: Path,
    levels: dict[str, float] | None = None,
    order: Sequence[str] = (),
) -> None:
    """The mean over seeds, ± one standard error. `levels` has a panel's dashed line, and `order` fixes the colours."""
    columns = 2 if len(panels) == 4 else min(3, len(panels))
    rows = -(-len(panels) // columns)
    size = (4.4 * columns, 3.2 * rows) if columns > 1 else (8, 4.4)  # a lone panel must be as wide as its legend
    figure = import_extra("matplotlib.figure", "bench").Figure(size, layout="constrained")
    labels = sorted({label for lines in panels.values() for label in lines}, key=lambda label: ("," in label, label))
    labels = [*order, *(label for label in labels if label not in order)]
    legend = {}
    for place, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=plot_label(title), xlabel=x_label, ylabel=y_label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_formatter(import_extra("matplotlib.ticker", "bench").EngFormatter(sep=""))
        if levels and title in levels:
            axes.axhline(levels[title], color="grey", linestyle="--", linewidth=1)
        for label, curves in lines.items():
            lap, place = divmod(labels.index(label), len(COLOURS))  # a colour that comes round again is dashed
            colour, curves = COLOURS[place], [curve for curve in curves if len(curve)]
            if not curves:
                continue
            x = np.linspace(max(c[0, 0] for c in curves), min(c[-1, 0] for c in curves), 2 * POINTS)
            ys = np.array([np.interp(x, *curve.T) for curve in curves])
            (legend[label],) = axes.plot(x, ys.mean(0), color=colour, linewidth=2, dashes=[3, lap] if lap else [])
            if len(curves) > 1:
                low, high = ys.mean(0) - standard_error(ys), ys.mean(0) + standard_error(ys)
                axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
        values = [y for curves in lines.values() for curve in curves for _, y in curve]
        if values and not y_label and 0 < 1000 * min(values) < max(values):  # a diagnostic that spans decades
            axes.set_yscale("log")
    figure.legend(
        legend.values(),
        [*map(plot_label, legend)],
        loc="outside lower center",
        ncols=min(3, columns + 1),
        frameon=False,
    )
    figure.savefig(path, dpi=90)


def plot_curves(records: list[Record], axis: str, path: Path) -> None:
    columns = [("steps", "seconds").index(axis), 2]
    panels = {
        env: {label: [np.reshape(run["curve"], (-1, 3))[:, columns] for run in runs] for label, runs in labels.items()}
        for env, labels in grouped(records).items()
    }
    draw(panels, axis, "training return", path)


def plot_evaluations(records: list[Record], path: Path, order: Sequence[str]) -> None:
    """Of the runs that have three or more."""
    panels = {
        env: {label: [np.array(run["evaluations"]) for run in runs] for label, runs in labels.items()}
        for env, labels in grouped([run for run in records if len(run["evaluations"]) > 2]).items()
    }
    draw(panels, "steps", "evaluation return", path, order=order)


def plot_tags(records: list[Record], tags: tuple[str, ...], path: Path, levels: dict[str, float] | None = None) -> None:
    lines = {f"{label}, {env}": runs for env, labels in grouped(records).items() for label, runs in labels.items()}
    if missing := [tag for tag in tags if not any(tag in run["tags"] for run in records)]:
        raise UsageError(f"no run has the tag {missing[0]}: check --tags against TensorBoard")
    panels = {
        tag: {k: [np.array(run["tags"].get(tag, [])) for run in runs] for k, runs in lines.items()} for tag in tags
    }
    draw(panels, "steps", "", path, levels)


def main(
    paths: tyro.conf.Positional[list[Path]],
    out: Path = Path("runs/report"),
    tags: tuple[str, ...] = (),
    baseline: str | None = None,
) -> None:
    records = read(paths, tags)
    compared = comparison(records, baseline) if baseline else None
    out.mkdir(parents=True, exist_ok=True)
    write(records, out / "runs.jsonl")
    (out / "table.md").write_text(table(records) + "\n", encoding="utf-8")
    print(table(records))
    if compared:
        (out / "comparison.md").write_text(compared + "\n", encoding="utf-8")
        print(f"\n{compared}")
    else:
        (out / "comparison.md").unlink(missing_ok=True)  # it was of other runs
    for axis in ("steps", "seconds"):
        plot_curves(records, axis, out / f"{axis}.png")
    if tags:
        plot_tags(records, tags, out / "diagnostics.png")
    print(f"\nThe table, the plots and the data are in {out}")


if __name__ == "__main__":
    with exit_status():
        tyro.cli(main, description=__doc__)

"""Seconds to reach a score: our scripts, and those of Stable-Baselines3 (SB3) and SBX. Needs an idle machine.

    python benchmarks/race.py                               # everything
    python benchmarks/race.py --racers trpo.py --seeds 2    # one run; the other results are kept

An on-policy racer has arrived when its last 20 training episodes on Hopper-v4 average 1,500, and an off-policy one when
an evaluation on HalfCheetah-v4 reaches 5,000. The clock starts with the process, so it includes imports, evaluations
and compilation (from torch's cache, if that is warm).
"""

import importlib
import json
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import tyro
from speed import commit

ROOT = Path(__file__).resolve().parent.parent
EVAL_EVERY, EVAL_EPISODES = 5000, 3  # off-policy, on both sides


class Track(NamedTuple):
    env_id: str
    goal: float
    table: str  # in the run folder
    column: int  # of the returns
    window: int  # the rows that must average the goal
    max_seconds: float
    flags: str = ""  # for our scripts


class Racer(NamedTuple):
    label: str
    track: Track
    command: str = ""  # our script and its flags. A peer has none.


HOPPER = Track("Hopper-v4", 1500, "episodes.tsv", 2, 20, 1200)
CHEETAH = Track("HalfCheetah-v4", 5000, "eval.tsv", 1, 1, 1500, f"--eval-every {EVAL_EVERY} --episodes {EVAL_EPISODES}")
QUICK = "--num-envs 8 --updates-per-step 0.25 --no-uncertainty --no-log-experiences"
RACERS = {
    "ppo_kwng.py": Racer("ppo_kwng.py", HOPPER, "ppo_kwng.py"),
    "ppo_kl.py": Racer("ppo_kl.py", HOPPER, "ppo_kl.py"),
    "trpo.py": Racer("trpo.py", HOPPER, "trpo.py"),
    "sb3": Racer("SB3 PPO", HOPPER),
    "sbx": Racer("SBX PPO", HOPPER),
    "sb3-like-ours": Racer("SB3 PPO, with our settings", HOPPER),
    "sbx-like-ours": Racer("SBX PPO, with our settings", HOPPER),
    "td3-quick": Racer("td3_uncertainty.py, quick flags", CHEETAH, f"td3_uncertainty.py {QUICK}"),
    "td3_uncertainty.py": Racer("td3_uncertainty.py", CHEETAH, "td3_uncertainty.py"),
    "ddpg_replay.py": Racer("ddpg_replay.py", CHEETAH, "ddpg_replay.py"),
    "sbx-td3": Racer("SBX TD3", CHEETAH),
    "sbx-sac": Racer("SBX SAC", CHEETAH),
    "sbx-crossq": Racer("SBX CrossQ", CHEETAH),
}


def run_ppo_peer(racer: str, seed: int, table: Any) -> None:
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    library = importlib.import_module("sbx" if racer.startswith("sbx") else "stable_baselines3")
    envs: Any = make_vec_env(HOPPER.env_id)
    options: dict[str, Any] = {}
    if racer.endswith("like-ours"):  # the defaults of ppo_kl.py
        envs = VecNormalize(make_vec_env(HOPPER.env_id, 16))
        options = dict(n_steps=128, batch_size=256, n_epochs=10, learning_rate=6e-4, ent_coef=0.01)
        options |= dict(policy_kwargs={"log_std_init": -0.5})

    def record(variables: dict[str, Any], _: object) -> bool:
        for number, info in enumerate(variables["infos"]):
            if "episode" in info:
                print(variables["self"].num_timesteps, number, info["episode"]["r"], sep="\t", file=table)
        return True

    library.PPO("MlpPolicy", envs, seed=seed, device="cpu", **options).learn(1_000_000, callback=record)


def run_off_policy_peer(racer: str, seed: int, table: Any) -> None:
    """With SBX's defaults and our warm-up. Its TD3, which has no noise, gets RL Zoo's noise and learning rate."""
    import numpy as np
    import sbx
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.noise import NormalActionNoise

    algorithm, options = {
        "sbx-td3": (sbx.TD3, dict(learning_rate=1e-3, action_noise=NormalActionNoise(np.zeros(6), np.full(6, 0.1)))),
        "sbx-sac": (sbx.SAC, {}),
        "sbx-crossq": (sbx.CrossQ, {}),
    }[racer]
    model = algorithm("MlpPolicy", make_vec_env(CHEETAH.env_id), seed=seed, learning_starts=5000, **options)
    players = make_vec_env(CHEETAH.env_id, EVAL_EPISODES, seed=seed + 1000)
    while model.num_timesteps < 1_000_000:
        model.learn(EVAL_EVERY, reset_num_timesteps=False)
        print(model.num_timesteps, evaluate_policy(model, players, EVAL_EPISODES)[0], sep="\t", file=table)


def run_peer(racer: str, folder: str, seed: str) -> None:
    track = RACERS[racer].track
    with Path(folder, track.table).open("w", buffering=1) as table:
        print("header", file=table)
        (run_ppo_peer if track == HOPPER else run_off_policy_peer)(racer, int(seed), table)


def read_returns(folder: Path, track: Track) -> list[tuple[int, float]]:
    """(step, return) of each whole row."""
    path = folder / track.table
    rows = [line.split("\t") for line in path.read_text().split("\n")[1:-1]] if path.exists() else []
    return [(int(row[0]), float(row[track.column])) for row in rows]


def progress(folder: Path, track: Track) -> dict[str, Any]:
    """The first `step` at which the goal was reached; or None, and the `best` so far."""
    rows, best = read_returns(folder, track), None
    for end in range(track.window, len(rows) + 1):
        mean = fmean(total for _, total in rows[end - track.window : end])
        if mean >= track.goal:
            return {"step": rows[end - 1][0]}
        best = round(mean) if best is None else max(best, round(mean))
    return {"step": None, "best": best}


def race(racer: str, seed: int) -> dict[str, Any]:
    _, track, ours = RACERS[racer]
    with tempfile.TemporaryDirectory() as folder:
        command = ["-W", "ignore", __file__, "peer", racer, folder, str(seed)]
        if ours:
            command = [
                *f"{ours} {track.flags} --env-id {track.env_id} --seed {seed} --no-cuda --run-dir".split(),
                folder,
            ]
        start, result, running = time.perf_counter(), {"step": None}, True
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL, cwd=ROOT) as process:
            while result["step"] is None and running and time.perf_counter() - start < track.max_seconds:
                time.sleep(1)
                running = process.poll() is None
                result = progress(Path(folder), track)
            if process.poll():
                raise SystemExit(f"{racer} failed with exit status {process.returncode}")
            process.kill()
        return {"seed": seed, **result, "seconds": round(time.perf_counter() - start), "commit": commit()}


def outcome(run: dict[str, Any]) -> str:
    if run["step"]:
        return f"{run['step']:,}"
    return "no score yet" if run["best"] is None else f"its best was {run['best']:,}"


def markdown(results: dict[str, list[dict[str, Any]]], track: Track) -> str:
    lines = ["| | Seconds, seed by seed | Steps, seed by seed |", "|---|---|---|"]
    for name, racer in RACERS.items():
        if racer.track == track and (runs := results.get(name)):
            seconds = [f"{run['seconds']:,}" if run["step"] else f"not in {run['seconds']:,}" for run in runs]
            steps = [outcome(run) for run in runs]
            lines.append(f"| {racer.label} | {'; '.join(seconds)} | {'; '.join(steps)} |")
    return "\n".join(lines)


def main(
    racers: tuple[str, ...] = tuple(RACERS),
    seeds: tuple[int, ...] = (1, 2, 3),
    out: Path = ROOT / "benchmarks/results/race.json",
) -> None:
    """Race one after another. A `step` of null in the output: no arrival within 1M steps and the time limit."""
    if unknown := set(racers) - RACERS.keys():
        raise SystemExit(f"there is no racer {unknown.pop()}: choose from {', '.join(RACERS)}")
    results = json.loads(out.read_text()) if out.exists() else {}
    for seed, racer in product(seeds, racers):  # in turns, so that a machine's slow spell is not all one racer's
        result = race(racer, seed)
        print(racer, result, flush=True)
        others = [run for run in results.get(racer, []) if run["seed"] != seed]
        results[racer] = sorted([*others, result], key=lambda run: run["seed"])
        out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    if sys.argv[1:2] == ["peer"]:
        run_peer(*sys.argv[2:])
    else:
        tyro.cli(main, description=__doc__)

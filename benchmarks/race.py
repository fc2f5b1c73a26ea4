"""Seconds to reach a training return of 1,500 on Hopper-v4: our on-policy scripts and SB3's PPO, with their defaults.

    python benchmarks/race.py                      # everything; run it on an idle machine
    python benchmarks/race.py --racers trpo.py     # one racer; the other rows are kept

A racer has arrived when its last 20 training episodes average 1,500. The clock starts with the process, so it includes
imports and compilation (from torch's cache, if that is warm).
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import tyro

ROOT = Path(__file__).resolve().parent.parent
ENV_ID, GOAL, WINDOW = "Hopper-v4", 1500, 20
SB3 = f"""
import sys, torch, gymnasium
from stable_baselines3 import PPO
torch.set_num_threads(1)
table = open(sys.argv[1] + "/episodes.tsv", "w", buffering=1)
table.write("step\\tenv\\treturn\\n")
def record(variables, _):
    if episode := variables["infos"][0].get("episode"):
        table.write(f"{{variables['self'].num_timesteps}}\\t0\\t{{episode['r']}}\\n")
    return True
PPO("MlpPolicy", gymnasium.make("{ENV_ID}"), seed=int(sys.argv[2]), device="cpu").learn(1_000_000, callback=record)
"""


def arrival(table: Path) -> int | None:
    """The first step at which the last WINDOW episodes of `table` average GOAL."""
    rows = [line.split("\t") for line in table.read_text().split("\n")[1:-1]] if table.exists() else []
    returns = [float(row[2]) for row in rows]
    ends = (end for end in range(WINDOW, len(rows) + 1) if fmean(returns[end - WINDOW : end]) >= GOAL)
    return next((int(rows[end - 1][0]) for end in ends), None)


def race(racer: str, seed: int) -> dict[str, int | None]:
    with tempfile.TemporaryDirectory() as folder:
        command = [str(ROOT / racer), "--env-id", ENV_ID, "--seed", str(seed), "--run-dir", folder, "--no-cuda"]
        if racer == "sb3":
            command = ["-c", SB3, folder, str(seed)]
        start, step, running = time.perf_counter(), None, True
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL) as process:
            while step is None and running:
                time.sleep(1)
                running = process.poll() is None
                step = arrival(Path(folder, "episodes.tsv"))
            if process.poll():
                raise SystemExit(f"{racer} failed with exit status {process.returncode}")
            process.kill()
        return {"seed": seed, "step": step, "seconds": round(time.perf_counter() - start)}


def main(
    racers: tuple[str, ...] = ("ppo_kwng.py", "ppo_kl.py", "trpo.py", "sb3"),
    seeds: tuple[int, ...] = (1, 2, 3),
    out: Path = ROOT / "benchmarks/results/race.json",
) -> None:
    """Race one after another. A `step` of null in the output means that the goal was not reached in 1M steps."""
    results = json.loads(out.read_text()) if out.exists() else {}
    for racer in racers:
        results[racer] = [race(racer, seed) for seed in seeds]
        print(racer, results[racer], flush=True)
        out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    tyro.cli(main)

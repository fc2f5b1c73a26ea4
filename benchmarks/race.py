"""Seconds to reach a training return of 1,500 on Hopper-v4: our on-policy scripts, and the PPO of SB3 and of SBX.

    python benchmarks/race.py                               # everything; run it on an idle machine
    python benchmarks/race.py --racers trpo.py --seeds 2    # one run; the other results are kept

A racer has arrived when its last 20 training episodes average 1,500. The clock starts with the process, so it includes
imports and compilation (from torch's cache, if that is warm). Ours have their defaults; a peer has its own, or as
`sb3-tuned` and `sbx-tuned`, RL Zoo's setting for this task.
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
from typing import Any

import tyro
from speed import commit

ROOT = Path(__file__).resolve().parent.parent
ENV_ID, GOAL, WINDOW = "Hopper-v4", 1500, 20
MAX_SECONDS = 1200
PEERS = {"sb3": "SB3 PPO", "sb3-tuned": "SB3 PPO, tuned", "sbx": "SBX PPO", "sbx-tuned": "SBX PPO, tuned"}
# RL Zoo's hyperparams/ppo.yml, for Hopper-v4. It also normalises observations and rewards.
ZOO = dict(n_steps=512, batch_size=32, n_epochs=5, gamma=0.999, gae_lambda=0.99, learning_rate=9.80828e-5)
ZOO |= dict(ent_coef=0.00229519, vf_coef=0.835671, max_grad_norm=0.7, clip_range=0.2)


def run_peer(racer: str, folder: str, seed: str) -> None:
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    library = importlib.import_module("sbx" if racer.startswith("sbx") else "stable_baselines3")
    env, options = make_vec_env(ENV_ID), {}
    if racer.endswith("tuned"):
        relu = importlib.import_module("jax.nn").relu if racer.startswith("sbx") else torch.nn.ReLU
        network = dict(net_arch={"pi": [256, 256], "vf": [256, 256]}, activation_fn=relu)
        options = {**ZOO, "policy_kwargs": network | dict(log_std_init=-2, ortho_init=False)}
        env = VecNormalize(env, gamma=ZOO["gamma"])
    with Path(folder, "episodes.tsv").open("w", buffering=1) as table:
        table.write("step\tenv\treturn\n")

        def record(variables: dict[str, Any], _: object) -> bool:
            if episode := variables["infos"][0].get("episode"):
                table.write(f"{variables['self'].num_timesteps}\t0\t{episode['r']}\n")
            return True

        library.PPO("MlpPolicy", env, seed=int(seed), device="cpu", **options).learn(1_000_000, callback=record)


def arrival(table: Path) -> int | None:
    """The first step at which the last WINDOW episodes of `table` average GOAL."""
    rows = [line.split("\t") for line in table.read_text().split("\n")[1:-1]] if table.exists() else []
    returns = [float(row[2]) for row in rows]
    ends = (end for end in range(WINDOW, len(rows) + 1) if fmean(returns[end - WINDOW : end]) >= GOAL)
    return next((int(rows[end - 1][0]) for end in ends), None)


def race(racer: str, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [str(ROOT / racer), "--env-id", ENV_ID, "--seed", str(seed), "--run-dir", folder, "--no-cuda"]
        if racer in PEERS:
            command = ["-W", "ignore", __file__, "peer", racer, folder, str(seed)]
        start, step, running = time.perf_counter(), None, True
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL) as process:
            while step is None and running and time.perf_counter() - start < MAX_SECONDS:
                time.sleep(1)
                running = process.poll() is None
                step = arrival(Path(folder, "episodes.tsv"))
            if process.poll():
                raise SystemExit(f"{racer} failed with exit status {process.returncode}")
            process.kill()
        return {"seed": seed, "step": step, "seconds": round(time.perf_counter() - start), "commit": commit()}


def main(
    racers: tuple[str, ...] = ("ppo_kwng.py", "ppo_kl.py", "trpo.py", *PEERS),
    seeds: tuple[int, ...] = (1, 2, 3),
    out: Path = ROOT / "benchmarks/results/race.json",
) -> None:
    """Race one after another. A `step` of null in the output: no arrival within 1M steps and MAX_SECONDS."""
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
        tyro.cli(main)

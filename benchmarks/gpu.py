"""Everything that needs a GPU, in one command: its tests, the README's command, and each script's pace in each mode.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --rows td3_uncertainty.py --out mine.json

It needs no network, and prints each result as it comes. The rows and their peers are those of speed.py. They run
one at a time, so that a small card is enough. Without a GPU it measures only the CPU.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import speed
import torch
import tyro

# A mode: its device, and its flags
MODES = {
    "eager": ("cuda", "--no-compile"),
    "compiled": ("cuda", "--compile"),
    "CUDA graphs": ("cuda", "--cuda-graphs"),
    "on the CPU": ("cpu", ""),
}
ROWS = {row.name: (group, row) for group, (_, rows) in speed.GROUPS.items() for row in rows}
USUAL = ("ppo_kwng.py, defaults", "ppo_kl.py", "trpo.py", "td3_uncertainty.py", "ddpg_replay.py", "ga_eps.py")


def entrants(rows: tuple[str, ...], device: str) -> dict[str, tuple[str, str, str, str]]:
    """label -> its group, its name there, its device and its flags."""
    found = {}
    for name in rows:
        group, row = ROWS[name]
        for mode, (where, flags) in MODES.items():
            if where in (device, "cpu") and not (row.script == "ga_eps" and mode == "CUDA graphs"):
                found[f"{name}, {mode}"] = group, name, where, flags
        for peer in row.peers:
            packages = ["sb3_contrib", "sbx"] if "SBX" in peer else ["sb3_contrib"]
            if peer not in ROWS and all(map(importlib.util.find_spec, packages)):
                found[peer] = group, peer, device, ""
    return found


def run_tests() -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short"]
    done = subprocess.run(command, cwd=speed.ROOT, capture_output=True, text=True)
    return done.stdout if done.returncode else done.stdout.splitlines()[-1]


def run_readme(folder: str, flags: str) -> str:
    command = [sys.executable, str(speed.ROOT / "ppo_kwng.py"), "--env-id", "Hopper-v4", "--cuda", *flags.split()]
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    return f"exit status {done.returncode} after {seconds:.0f} s; {done.stderr.splitlines()[-1]}"


def main(rows: tuple[str, ...] = USUAL, seconds: float = 1.0, flags: str = "", out: Path | None = None) -> None:
    """`flags` go to every one of our scripts, and `out` gets the results as JSON."""
    if unknown := set(rows) - ROWS.keys():
        raise SystemExit(f"there is no row {unknown.pop()}: choose from {'; '.join(ROWS)}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or the first of SBX's members would take the whole card
    results: dict[str, Any] = {}

    def tell(label: str, result: Any) -> None:
        results[label] = result
        print(f"{label}: {result}", flush=True)
        if out:
            out.write_text(json.dumps(results, indent=1) + "\n")

    tell("GPU", torch.cuda.get_device_name() if device == "cuda" else "none, so only the CPU is measured")
    if device == "cuda":
        tell("The gpu tests", run_tests())
    with tempfile.TemporaryDirectory() as scratch:
        for label, (group, name, where, own) in entrants(rows, device).items():
            try:
                with closing(speed.Member(group, name, where, scratch, f"{own} {flags}", weighed=False)) as member:
                    own_threads = 0 if name in ROWS else 1  # a peer would spread its small work over every core
                    tell(f"{label}, steps/s", round(median(member.turn(seconds, own_threads) for _ in range(3))))
            except SystemExit as failure:  # one that fails does not stop the others
                tell(label, str(failure))
        tell("The README's command", run_readme(scratch, flags))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""Steps per second: each script beside Stable-Baselines3 and SBX, at equal work. Needs an idle machine.

    python benchmarks/speed.py                     # everything
    python benchmarks/speed.py --groups ppo trpo   # some groups; the other rows are kept

The members of a group each train in a process of their own. Once warm, they take turns: one runs whole iterations for
--seconds while the rest wait. A sample is the mean of four such turns, so that a shared machine's slow spells fall on
every member alike, and a figure is the median of three samples. A peer gets its best thread count.
"""

import importlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import tyro
from members import ECHO, PEERS, PONG, Clock, run_peer, run_script, use_peer, use_script

ROOT = Path(__file__).resolve().parent.parent


class Row(NamedTuple):
    name: str
    script: str
    flags: str
    peers: tuple[str, ...]  # names in members.PEERS, or of other rows


PPO = "--num-envs 16 --num-steps 128 --num-minibatches 32 --update-epochs 10"
KWNG = f"{PPO} --num-action-samples 10 --num-features 100 --dual-steps 3"
AUTHORS = (
    "--no-kwng-state --kwng-every minibatch --no-separate-critic --kwng-basis 5 --kwng-bandwidth mean "
    "--kwng-damping 1e-5 --kwng-damping-shape columns --kwng-adapt-every 5"
)
TRPO = "--num-envs 16 --num-steps 128 --num-minibatches 16 --update-epochs 10 --cg-iterations 15"
OFF_POLICY = "--hidden-size 256 --batch-size 256 --learning-starts 100 --threads 2"
PLAIN_TD3 = f"{OFF_POLICY} --no-uncertainty --no-log-experiences"
ONE_CORE = "--survival-bonus 1 --env-workers 1"
RAY = "--ray-address local --num-workers"
# What a short run has by default. A member's budget is endless, and would make it compile.
CARTPOLE, PENDULUM = "--env-id CartPole-v1 --no-compile", "--env-id Pendulum-v1 --no-compile"
LEARNING, WARMING = f"{PENDULUM} --learning-starts 100", f"{PENDULUM} --learning-starts 9e8"
CHEETAH, SWINGING, CLIMBING = (
    f"--env-id {env_id} --learning-starts 100"
    for env_id in ("HalfCheetah-v4", "Pendulum-v1", "MountainCarContinuous-v0")
)  # which compile, as TD3 and DDPG do even in 20,000 steps
SHORT_KWNG = "--env-id Pendulum-v1 --num-minibatches 8 --update-epochs 10"  # it compiles even in a short run
TRAINED = f"{PENDULUM} --total-timesteps 2048 --episodes 0"
ATARI = "--no-compile --num-envs 8 --num-minibatches 4 --update-epochs 4"
# A group: the steps of warm-up, and its rows. A new script is one more row.
GROUPS = {
    "defaults": (2048, [
        Row("ppo_kwng.py, defaults", "ppo_kwng", "", ("SB3 PPO, as ppo_kwng.py",)),
        Row("ppo_kl.py, defaults", "ppo_kl", "", ("SB3 PPO, as ppo_kl.py",)),
        Row("trpo.py, defaults", "trpo", "", ("sb3-contrib TRPO, as trpo.py",)),
        Row("ga_eps.py, defaults", "ga_eps", "--env-id Swimmer-v4", ("sb3-contrib ARS, Swimmer",)),
    ]),
    "defaults-td3": (150, [
        Row("td3_uncertainty.py, defaults", "td3_uncertainty", CHEETAH, ("SB3 TD3, HalfCheetah",)),
        Row("ddpg_replay.py, defaults", "ddpg_replay", CHEETAH, ("SB3 DDPG, HalfCheetah",)),
    ]),
    "ppo": (2048, [
        Row("ppo_kwng.py", "ppo_kwng", KWNG, ("SB3 PPO", "SBX PPO")),
        Row("ppo_kwng.py, authors' estimator", "ppo_kwng", f"{KWNG} {AUTHORS}", ("SB3 PPO",)),
        Row("ppo_kl.py", "ppo_kl", PPO, ("SB3 PPO", "SBX PPO")),
    ]),
    "echo": (2048, [
        Row("ppo_kl.py, one Echo", "ppo_kl", f"--env-id {ECHO}", ("SB3 PPO, one Echo",)),
        Row("ppo_kl.py, one Echo, not compiled", "ppo_kl", f"--env-id {ECHO} --no-compile", ("SB3 PPO, one Echo",)),
    ]),
    "trpo": (2048, [Row("trpo.py", "trpo", TRPO, ("sb3-contrib TRPO",))]),
    "td3": (150, [
        Row("td3_uncertainty.py", "td3_uncertainty", OFF_POLICY, ("SB3 TD3", "SBX TD3")),
        Row("td3_uncertainty.py, plain", "td3_uncertainty", PLAIN_TD3, ("SB3 TD3", "SBX TD3")),
    ]),
    "ddpg": (150, [Row("ddpg_replay.py", "ddpg_replay", OFF_POLICY, ("SB3 DDPG", "SBX DDPG"))]),
    "short-ppo": (2048, [
        Row("ppo_kl.py, short", "ppo_kl", CARTPOLE, ("SB3 PPO, CartPole",)),
        Row("ppo_kl.py, short, Acrobot", "ppo_kl", "--env-id Acrobot-v1 --no-compile", ("SB3 PPO, Acrobot",)),
        Row("trpo.py, short", "trpo", CARTPOLE, ("sb3-contrib TRPO, CartPole",)),
        Row("ga_eps.py, short", "ga_eps", CARTPOLE, ("sb3-contrib ARS, CartPole",)),
        Row("plain_ppo.py, short", "plain_ppo", PENDULUM, ("SB3 PPO, Pendulum",)),
        Row("ppo_kwng.py, short", "ppo_kwng", SHORT_KWNG, ("SB3 PPO, Pendulum",)),
    ]),
    "short-td3": (150, [
        Row("td3_uncertainty.py, short", "td3_uncertainty", SWINGING, ("SB3 TD3, Pendulum",)),
        Row("td3_uncertainty.py, short, MountainCar", "td3_uncertainty", CLIMBING, ("SB3 TD3, MountainCar",)),
        Row("ddpg_replay.py, short", "ddpg_replay", SWINGING, ("SB3 DDPG, Pendulum",)),
        Row("td3_uncertainty.py, not compiled", "td3_uncertainty", LEARNING, ("SB3 TD3, Pendulum",)),
        Row("ddpg_replay.py, not compiled", "ddpg_replay", LEARNING, ("SB3 DDPG, Pendulum",)),
        Row("plain_td3.py, short", "plain_td3", LEARNING, ("SB3 TD3, Pendulum",)),
    ]),
    "warm-up": (150, [
        Row("td3_uncertainty.py, warm-up", "td3_uncertainty", WARMING, ("SB3 TD3, warm-up",)),
    ]),
    "pixels": (1024, [
        Row("ppo_kl.py, Pong", "ppo_kl", f"--env-id {PONG} {ATARI}", ("SB3 PPO, Pong",)),
        Row("ppo_kl.py, Breakout", "ppo_kl", f"--env-id ALE/Breakout-v5 {ATARI}", ("SB3 PPO, Breakout",)),
    ]),
    "play": (2000, [Row("ppo_kl.py, --play", "ppo_kl", TRAINED, ("SB3 evaluate_policy",))]),
    "act": (2000, [Row("ppo_kl.py, act", "ppo_kl", TRAINED, ("SB3 predict",))]),
    "ga": (10_000, [Row("ga_eps.py", "ga_eps", ONE_CORE, ("sb3-contrib ARS", "no policy"))]),
    "ray": (10_000, [
        Row("ga_eps.py, 1 Ray worker", "ga_eps", f"--survival-bonus 1 {RAY} 1", ()),
        Row("ga_eps.py, 2 Ray workers", "ga_eps", f"--survival-bonus 1 {RAY} 2", ("ga_eps.py, 1 Ray worker",)),
    ]),
}  # fmt: skip


def commit() -> str:
    return subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()


class Member:
    """A script or a peer, in a process that is warm and waiting for its turn."""

    def __init__(self, group: str, name: str, device: str, cache: str, flags: str = "", weighed: bool = True) -> None:
        started = time.perf_counter()
        self.weighed = weighed  # that needs psutil, from the `bench` extra
        self.process = subprocess.Popen(
            [sys.executable, "-W", "ignore", __file__, "member", group, name, device, flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache},
        )
        self.name, self.threads, self.megabytes = name, 0, 0.0
        with ThreadPoolExecutor(1) as thread:
            first_report = thread.submit(self.listen)
            while wait([first_report], timeout=0.5).not_done:  # the compiler's memory counts too
                self.weigh()
        first_report.result()
        self.start_up = time.perf_counter() - started

    def weigh(self) -> None:
        """The process's resident memory, and what each of its descendants has that is not shared."""
        if not self.weighed:
            return
        import psutil

        with suppress(psutil.Error):  # one has just ended
            process = psutil.Process(self.process.pid)
            own = [child.memory_full_info().uss for child in process.children(recursive=True)]
            self.megabytes = max(self.megabytes, (process.memory_info().rss + sum(own)) / 2**20)

    def listen(self) -> float:
        for line in self.process.stdout or ():
            if line.startswith("REPORT"):
                self.weigh()
                return float(line.split()[1])
        raise SystemExit(f"{self.name} stopped with exit status {self.process.wait()}")

    def turn(self, seconds: float, threads: int) -> float:
        print(seconds, threads, file=self.process.stdin, flush=True)
        return self.listen()

    def close(self) -> None:
        self.process.communicate()


def measure(group: str, device: str, seconds: float) -> dict[str, Any]:
    rows = {row.name: row for row in GROUPS[group][1]}
    if group == "ray" and not importlib.util.find_spec("ray"):
        print("Leaving out the Ray rows: they need the `ray` extra.")
        return {}
    if not importlib.util.find_spec("sbx"):
        print("Leaving out SBX, if it is a peer here: pip install sbx-rl.")
        rows = {name: row._replace(peers=tuple(p for p in row.peers if "SBX" not in p)) for name, row in rows.items()}
    peers = {peer for row in rows.values() for peer in row.peers} - rows.keys()
    results: dict[str, Any] = {}
    with ExitStack() as stack:
        members = []
        for name in [*rows, *sorted(peers)]:
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            member, cold = Member(group, name, device, cache), None
            if any(Path(cache).rglob("*.so")) or any(Path(cache).rglob("*.cubin")):  # it compiled: start it once more
                member.close()
                member, cold = Member(group, name, device, cache), member
            stack.callback(member.close)
            members.append(member)
            if name in peers and "SBX" not in name:  # JAX takes every core
                trials = [member.turn(seconds, threads) for threads in (1, 2, 2, 1)]
                member.threads = 1 if trials[0] + trials[3] >= trials[1] + trials[2] else 2
            results[name] = {"start_up": round(member.start_up, 1), "rates": [], "threads": member.threads or None}
            results[name]["commit"] = commit()
            results[name] |= (
                {"cold_start_up": round(cold.start_up, 1), "cold_megabytes": round(cold.megabytes)} if cold else {}
            )
            results[name] |= {"flags": rows[name].flags, "peers": rows[name].peers} if name in rows else {}
        for _ in range(3):
            rounds = [[member.turn(seconds, member.threads) for member in members] for _ in range(4)]
            for member, rates in zip(members, zip(*rounds, strict=True), strict=True):
                results[member.name]["rates"].append(round(fmean(rates), 1))
                results[member.name]["megabytes"] = round(member.megabytes)
    return results


def markdown(results: dict[str, Any]) -> str:
    header = "| | Steps/s (range) | Ratio (the other's steps/s) | Start-up, s (cold) | Peak MB (cold) |"
    lines = [header, "|---" * 5 + "|"]
    for name in (row.name for _, rows in GROUPS.values() for row in rows if row.name in results):
        row, ratios = results[name], []
        rate = median(row["rates"])
        for peer in row["peers"]:
            theirs = median(results[peer]["rates"])
            label = peer.partition(",")[0] if peer in PEERS else peer  # a library's task is that of the row
            ratios.append(f"**{rate / theirs:.2f}×** {label} ({theirs:,.0f})")
        start_up, memory = (
            f"{row[key]:.0f}" + (f" ({row[f'cold_{key}']:.0f})" if f"cold_{key}" in row else "")
            for key in ("start_up", "megabytes")
        )
        spread = f"{min(row['rates']):,.0f}–{max(row['rates']):,.0f}"
        lines.append(f"| {name} | {rate:,.0f} ({spread}) | {', '.join(ratios)} | {start_up} | {memory} |")
    return "\n".join(lines)


def main(
    groups: tuple[str, ...] = tuple(GROUPS),
    seconds: float = 1.0,
    cuda: bool = False,
    out: Path = ROOT / "benchmarks/results/speed.json",
) -> None:
    if not importlib.util.find_spec("sb3_contrib"):
        raise SystemExit("the peers come from the `bench` extra: pip install -e '.[bench]' in the clone")
    if unknown := set(groups) - GROUPS.keys():
        raise SystemExit(f"there is no group {unknown.pop()}: choose from {', '.join(GROUPS)}")
    results = json.loads(out.read_text()) if out.exists() else {}
    for group in groups:
        results |= measure(group, "cuda" if cuda else "cpu", seconds)
        out.write_text(json.dumps(results, indent=1) + "\n")
    print(markdown(results))


def member_main(group: str, name: str, device: str, flags: str = "") -> None:
    warm_up, rows = GROUPS[group]
    if "--cuda-graphs" in flags:  # a graph is captured only after some calls
        warm_up *= 4
    row, clock = next((row for row in rows if row.name == name), None), Clock(warm_up)
    if group in ("play", "act") and row:
        use_script(row.script, row.flags, clock, device, play=group == "play")
    elif group in ("play", "act"):
        use_peer(clock, device, play=group == "play")
    elif row:
        run_script(row.script, f"{row.flags} {flags}", clock, device)
    else:
        run_peer(name, clock, device)


if __name__ == "__main__":
    if sys.argv[1:2] == ["member"]:
        member_main(*sys.argv[2:])
    else:
        tyro.cli(main, description=__doc__)

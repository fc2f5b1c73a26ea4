"""Run scripts × environments × flag variants × seeds, each in a run folder of its own.

    python benchmarks/sweep.py --scripts ppo_kl.py my_ppo.py --env-ids Hopper-v4 --out runs/mine
    python benchmarks/sweep.py --scripts ppo_kwng.py --env-ids Hopper-v4 --flags="--total-timesteps 3e5" \\
        --variants "both=" "plain=--no-kwng --wasserstein off"

Repeat the command after any interruption: finished runs are skipped and broken ones resume.
"""

import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import tyro
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # `common`, in a clone that is not installed
from common.harness.errors import UsageError, exit_status


@dataclass
class Args:
    scripts: tuple[Path, ...]
    """the scripts to run; your own copies too"""
    env_ids: tuple[str, ...]
    """the environments"""
    seeds: tuple[int, ...] = (1, 2, 3)
    """the seeds"""
    variants: tuple[str, ...] = ("default=",)
    """each one NAME=FLAGS"""
    flags: str = ""
    """flags for every run; write --flags="--total-timesteps 1e5" """
    out: Path = Path("runs/sweep")
    """where the run folders and their logs go"""
    workers: int = 2
    """local runs at a time, one core each"""
    ray_address: str | None = None
    """run on Ray instead: local, auto or HOST:PORT. Every node must see the scripts and --out at the same paths"""


class Job(NamedTuple):
    folder: Path
    script: Path
    flags: list[str]

    @property
    def finished(self) -> bool:
        receipt = self.folder / "sweep.json"
        return receipt.exists() and receipt.read_text() == json.dumps(self.flags)


def plan(args: Args) -> list[Job]:
    jobs = []
    for seed, script, env_id, variant in itertools.product(args.seeds, args.scripts, args.env_ids, args.variants):
        name, equals, flags = variant.partition("=")
        if not script.is_file():
            raise UsageError(f"there is no script {script}: check --scripts")
        if not (equals and re.fullmatch(r"\w[\w.-]*", name)):
            raise UsageError(f"a variant is NAME=FLAGS, such as 'plain=--no-kwng', not '{variant}'")
        words = ["--env-id", env_id, "--seed", str(seed), "--exp-name", name, "--threads", "1"]
        words += ["--no-log-experiences"] * ("log_experiences" in script.read_text(encoding="utf-8"))
        folder = args.out / re.sub(r"[^\w.-]", "_", f"{env_id}__{script.stem}__{name}__{seed}")
        jobs.append(Job(folder.resolve(), script.resolve(), words + shlex.split(f"{args.flags} {flags}")))
    if len({job.folder for job in jobs}) < len(jobs):
        raise UsageError("two runs would share a folder: give scripts, variants and seeds distinct names")
    if args.workers < 1:
        raise UsageError("--workers must be 1 or more")
    return jobs


def execute(job: Job, directory: str) -> tuple[Job, str | None]:
    """The job, and what went wrong if anything did."""
    log = job.folder.with_name(job.folder.name + ".log")
    with log.open("a") as file:
        command = [sys.executable, str(job.script), "--resume", str(job.folder), "--env-workers", "1", *job.flags]
        status = subprocess.call(command, stdout=file, stderr=file, cwd=directory)
    if status:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        return job, f"exit status {status}: {last_line} (see {log})"
    (job.folder / "sweep.json").write_text(json.dumps(job.flags))
    return job, None


def run_locally(jobs: list[Job], workers: int) -> Iterator[tuple[Job, str | None]]:
    pool = ThreadPoolExecutor(workers)
    try:
        for future in as_completed([pool.submit(execute, job, os.getcwd()) for job in jobs]):
            yield future.result()
    finally:  # after Ctrl-C the running jobs save and stop, and no new one starts
        pool.shutdown(cancel_futures=True)


def run_on_ray(jobs: list[Job], address: str) -> Iterator[tuple[Job, str | None]]:
    from common.harness.cluster import ray_session

    with ray_session(address, os.cpu_count() or 1) as ray:
        pending = {ray.remote(execute).remote(job, os.getcwd()): job for job in jobs}
        while pending:
            (done,), _ = ray.wait(list(pending))
            job = pending.pop(done)
            try:
                yield job, ray.get(done)[1]
            except ray.exceptions.RayError as error:
                yield job, str(error).strip().splitlines()[-1]


def main(args: Args) -> int:
    jobs = plan(args)
    todo, failed = [job for job in jobs if not job.finished], 0
    args.out.mkdir(parents=True, exist_ok=True)
    results = run_on_ray(todo, args.ray_address) if args.ray_address else run_locally(todo, args.workers)
    for job, problem in tqdm(results, total=len(jobs), initial=len(jobs) - len(todo), unit="run", disable=None):
        failed += bool(problem)
        tqdm.write(f"{job.folder.name}: {problem or 'done'}")
    print(f"{len(todo) - failed} done, {len(jobs) - len(todo)} already finished, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    with exit_status():
        sys.exit(main(tyro.cli(Args, description=__doc__)))

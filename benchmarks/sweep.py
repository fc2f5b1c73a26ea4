"""Run scripts × environments × flag variants × seeds, each in a run folder of its own.

    python benchmarks/sweep.py --scripts ppo_kl.py my_ppo.py --env-ids Hopper-v4 --out runs/mine
    python benchmarks/sweep.py --scripts ppo_kwng.py --env-ids Hopper-v4 --flags="--total-timesteps 3e5" \\
        --variants "both=" "plain=--no-kwng --wasserstein off"

Repeat the command after any interruption: finished runs are skipped and broken ones resume. If the script's text or a
flag has changed since, the run starts anew in a folder of its own, and the old one is kept.
"""

import importlib.util
import io
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import identity
import tyro
from tqdm import tqdm

from common.harness import resolve
from common.harness.errors import UsageError, exit_status, say
from common.harness.flags import flags_of, parse
from common.harness.runs.record import digests, script_of

INSTALLED = ("ppo_kwng", "ppo_kl", "trpo", "td3_uncertainty", "ddpg_replay", "ga_eps", "plain_ppo", "plain_td3")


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
    refusal: str | None = None  # why its script will not take these flags

    @property
    def finished(self) -> bool:
        return not self.refusal and (self.folder / "sweep.json").exists()


@cache
def _load(script: Path, text: str) -> Any:
    """The script as a module, if it is one of ours or a copy: another kind might start working when imported."""
    spec = importlib.util.spec_from_file_location(f"swept_{script.stem}", script)
    if not (spec and spec.loader and "ALGORITHM" in text and "__main__" in text):
        return None
    sys.path.append(str(script.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(text, script, "exec"), vars(module))
    return module


def _identity(job: Job) -> object:
    """The script's code and the job's resolved flags; of a script that is not ours, the flags as given."""
    printed = io.StringIO()
    try:
        if not (module := _load(job.script, job.script.read_text(encoding="utf-8"))):
            return job.flags
        with redirect_stderr(printed):
            args = resolve(parse(module.Args, argv=job.flags), module.ALGORITHM)
    except SystemExit:  # the parser has drawn its complaint in a box
        complaint = re.sub(r"[\u2500-\u257f]|\x1b\[[\d;]*m", " ", printed.getvalue()).partition("For full help")[0]
        raise UsageError(" ".join(complaint.split())) from None
    command = shlex.join(["python", *identity.words_of(flags_of(args))])
    settings = identity.settings_of(command) | digests(flags_of(args))
    return identity.code_of([script_of(args) or job.script]), settings, args.seed


def _held_in(folder: Path) -> object:
    """What `_identity` gave for the run in this folder; None if there is no run."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        about = json.loads((folder / "args.json").read_text(encoding="utf-8"))
        command = shlex.join(["python", *identity.words_of(about["args"])])
        history = about["history"] if "history" in about else digests(about["args"])
        settings = identity.settings_of(command) | history
        return identity.saved_code(folder, about["script"]), settings, about["args"]["seed"]
    with suppress(OSError, ValueError):
        return json.loads((folder / "sweep.json").read_text())
    return None


def _placed(job: Job) -> Job:
    """The job in the folder that holds this very run, or else in the first that holds none."""
    try:
        wanted = _identity(job)
    except Exception as error:  # a fault in one script or variant does not stop the others
        return job._replace(refusal=str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}")
    versions = sorted(job.folder.parent.glob(f"{job.folder.name}__v*/"))
    if found := next((folder for folder in [job.folder, *versions] if _held_in(folder) == wanted), None):
        return job._replace(folder=found)
    later = (job.folder.with_name(f"{job.folder.name}__v{number}") for number in itertools.count(2))
    folder = next(folder for folder in itertools.chain([job.folder], later) if _held_in(folder) is None)
    if folder != job.folder:
        say(f"{job.folder.name} has another script text, flags or source: it is kept, and this run is {folder.name}.")
    return job._replace(folder=folder)


def plan(args: Args) -> list[Job]:
    jobs = []
    for seed, script, env_id, variant in itertools.product(args.seeds, args.scripts, args.env_ids, args.variants):
        name, equals, flags = variant.partition("=")
        if not script.is_file() and script.stem in INSTALLED and script.name == str(script):
            script = Path(str(importlib.import_module(script.stem).__file__))
        if not script.is_file():
            raise UsageError(f"there is no script {script}: check --scripts")
        if not (equals and re.fullmatch(r"\w[\w.-]*", name)):
            raise UsageError(f"a variant is NAME=FLAGS, such as 'plain=--no-kwng', not '{variant}'")
        words = ["--env-id", env_id, "--seed", str(seed), "--exp-name", name, "--threads", "1"]
        words += ["--no-log-experiences"] * ("log_experiences" in script.read_text(encoding="utf-8"))
        folder = args.out / re.sub(r"[^\w.-]", "_", f"{env_id}__{script.stem}__{name}__{seed}")
        try:
            words += shlex.split(args.flags) + shlex.split(flags)
        except ValueError as error:
            raise UsageError(f"cannot read the flags `{args.flags} {flags}` of variant {name}: {error}") from None
        jobs.append(Job(folder.resolve(), script.resolve(), words))
    if len({job.folder for job in jobs}) < len(jobs):
        raise UsageError("two runs would share a folder: give scripts, variants and seeds distinct names")
    if args.workers < 1:
        raise UsageError("--workers must be 1 or more")
    return [_placed(job) for job in jobs]


def execute(job: Job, directory: str, hide_gpus: bool = False) -> tuple[Job, str | None]:
    """The job, and what went wrong if anything did."""
    if job.refusal:
        return job, job.refusal
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if hide_gpus else {})
    log = job.folder.with_name(job.folder.name + ".log")
    with log.open("a") as file:
        command = [sys.executable, str(job.script), "--resume", str(job.folder), "--env-workers", "1", *job.flags]
        status = subprocess.call(command, stdout=file, stderr=file, cwd=directory, env=environment)
    if status:
        lines = log.read_text(errors="replace").strip().splitlines() or [""]
        last_line = next((line for line in lines[:-4:-1] if re.match(r"[\w.]*[eE]rror: ", line)), lines[-1])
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


def _gpu_share(resources: dict[str, float], job: Job) -> float:
    """The cluster's GPUs, shared evenly between as many runs as it has cores."""
    return 0 if "--no-cuda" in job.flags else min(1, resources.get("GPU", 0) / resources.get("CPU", 1))


def run_on_ray(jobs: list[Job], address: str) -> Iterator[tuple[Job, str | None]]:
    from common.harness.tools.cluster import ray_session

    with ray_session(address, os.cpu_count() or 1) as ray:
        pending = {}
        for job in jobs:  # Ray shows every GPU to a task that has reserved none, and all would take the first
            share = _gpu_share(ray.cluster_resources(), job)
            pending[ray.remote(execute).options(num_gpus=share).remote(job, os.getcwd(), not share)] = job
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

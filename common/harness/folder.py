"""The run folder: its name, its lock, and the record of what ran in it."""

import dataclasses
import importlib.metadata
import inspect
import json
import platform
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock, Timeout

from common.harness._files import atomic, set_aside
from common.harness._history import history
from common.harness.checkpoint import portable
from common.harness.errors import UsageError, say
from common.harness.flags import RunArgs


def script_of(args: RunArgs) -> Path | None:
    """The file that defines this `Args`; a notebook has none."""
    with suppress(TypeError, OSError):
        return path if (path := Path(inspect.getfile(type(args)))).is_file() else None
    return None


def resume_command(args: RunArgs, algorithm: str, folder: Path) -> str:
    words = ["python", str(script_of(args) or f"{algorithm}.py"), "--resume", str(folder)]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def note_other_code(source: str | Path, args: RunArgs) -> None:
    """Say so if the run in this folder, or of this checkpoint file, was last trained by another script text."""
    folder = Path(source).parent if Path(source).is_file() else Path(source)
    copies = sorted(folder.glob("*.py"), key=lambda path: path.stat().st_mtime_ns)
    if (script := script_of(args)) and copies and copies[-1].read_bytes() != script.read_bytes():
        say(f"This run was made by other code than {script.name}. Its own is saved as {copies[-1]}.")


def choose_folder(args: RunArgs, algorithm: str) -> Path:
    if file := resumed_file(args):
        return file.parent
    if given := args.resume or args.run_dir:
        return Path(given)
    experiment = args.exp_name or (script_of(args) or Path(algorithm)).stem
    name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{experiment}__{args.seed}")
    return Path("runs", f"{name}__{time.time_ns() // 1000}")  # microseconds: runs that start together stay apart


def resumed_file(args: RunArgs) -> Path | None:
    """The checkpoint that --resume names, if it does not name a folder."""
    path = Path(args.resume or "")
    return path if path.suffix == ".pt" and path.is_file() else None


def _numbered_copies(folder: Path) -> dict[int, Path]:
    matches = {path: re.fullmatch(r"checkpoint_(\d+)", path.stem) for path in folder.glob("checkpoint_*.pt")}
    return {int(match[1]): path for path, match in matches.items() if match}


def rewind(folder: Path, source: Path, step: int) -> bool:
    """If the run goes on from a checkpoint that is not its last, set the later ones aside, and say that it does."""
    latest = folder / "checkpoint.pt"
    later = [path for number, path in _numbered_copies(folder).items() if number > step]
    if source == latest and not later:
        return False
    say(f"Going on from step {step:,}. Other checkpoints and later rows are set aside as *.old.")
    videos = [path for path in folder.glob("videos/step-*.mp4") if int(path.name.split("-")[1]) > step]
    for path in [*later, *videos, folder / "best.pt"]:
        set_aside(path)
    if source != latest:
        set_aside(latest)
        with source.open("rb") as original, atomic(latest) as file:
            shutil.copyfileobj(original, file)
    return True


def check_unused(folder: Path, resuming: bool, from_file: bool = False) -> None:
    """A new run takes an empty folder, or one in which a run died before it wrote anything."""
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    holds_run = bool(names & {"args.json", "checkpoint.pt"})
    if holds_run and not resuming:
        raise UsageError(f"{folder} already holds a run: go on with --resume {folder}, or choose another --run-dir")
    if "checkpoint.pt" not in names and not from_file and (copies := _numbered_copies(folder)):
        raise UsageError(f"{folder} has no checkpoint.pt: go on with --resume {copies[max(copies)]}")
    if folder.is_file() or (not holds_run and names - {".lock", "args.json.tmp"}):
        raise UsageError(f"{folder} holds something other than a run: choose a new or empty folder")


def lock_folder(folder: Path) -> BaseFileLock:
    """The operating system drops this lock when its process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock")
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"{folder} is in use by another process: stop that one, or choose another folder") from None
    except OSError as error:
        raise UsageError(f"cannot write to {folder} ({error.strerror}): choose another --run-dir") from None
    return lock


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("readable-rl", "torch", "numpy", "gymnasium", "mujoco"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def write_record(folder: Path, args: RunArgs, algorithm: str, device: torch.device, step: int) -> None:
    """args.json, and a copy of the script. A script edited before a resume is kept beside the first."""
    script, commit = script_of(args), None
    with suppress(OSError, subprocess.SubprocessError):
        git = ["git", "-C", str(script.parent if script else "."), "rev-parse", "HEAD"]
        commit = subprocess.check_output(git, text=True, stderr=subprocess.DEVNULL).strip()
    record = {"algorithm": algorithm, "script": script and script.name, "args": portable(dataclasses.asdict(args))}
    record |= {"versions": _versions(), "device": str(device), "commit": commit}
    record["history"] = history(folder, dataclasses.asdict(args), step)
    with atomic(folder / "args.json") as file:
        file.write(json.dumps(record, indent=1).encode())
    if script:
        copy, source = folder / script.name, script.read_bytes()
        if copy.exists() and copy.read_bytes() != source:
            copy = copy.with_stem(f"{script.stem}_from_step_{step}")
        with atomic(copy) as file:
            file.write(source)

"""What makes two runs seeds of one experiment: the same script text, and the same flags once defaults are filled in."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from common.harness.flags import RunArgs, flag

# Flags that name a run, place it or log it. At most they change its rounding, as another seed would.
_NEUTRAL = {*RunArgs.CHANGEABLE, "seed", "resume", "run_dir", "stochastic", "log_every", "log_experiences"}
_NEUTRAL |= {"ray_address", "num_workers"}
_NEUTRAL -= {"total_timesteps", "episodes", "vector"}


def code_of(scripts: Iterable[Path]) -> str:
    text = "\0".join(path.read_text(encoding="utf-8") for path in scripts)
    return hashlib.sha256(text.encode()).hexdigest()[:12] if text else ""


def saved_code(folder: Path, script: str) -> str:
    """Of the script's copies in a run folder: one that was edited before a resume has several."""
    later = sorted(folder.glob(f"{Path(script).stem}_from_step_*.py"))
    return code_of(path for path in [folder / script, *later] if path.is_file())


def words_of(args: Mapping[str, Any]) -> list[str]:
    """Flags as a command line that repeats the run."""
    words = []
    for name, value in args.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple):
            words += [flag(name), *map(str, value)] if value else []
        elif value is not None and name not in ("resume", "run_dir"):
            words.append(f"{flag(name)}={value}")
    return words


def settings_of(command: str) -> dict[str, str]:
    """The flags in a run's command that define its experiment, by name, each in one spelling."""
    settings = {}
    for word in re.split(r"\0(?=--)", "\0".join(shlex.split(command)))[1:]:
        spelled, _, value = word.replace("\0", "=", 1).replace("\0", " ").partition("=")
        name = spelled[2:].replace("-", "_")
        if name == "env_kwargs":
            value = json.dumps(json.loads(value), sort_keys=True)
        elif re.fullmatch(r"-?\d+\.0", value):  # from Python, 1 and 1.0 are the same flag
            value = value[:-2]
        settings[name if value else name.removeprefix("no_")] = f"{spelled} {value}".strip()
    idle = ["--no-raw-frames", *(f"--vector {way}" for way in ("auto", "sync", "workers", "async"))]
    neutral = _NEUTRAL | ({"num_envs"} if "num_children" in settings else set())  # the GA's only shares out the work
    return {name: words for name, words in settings.items() if name not in neutral and words not in idle}

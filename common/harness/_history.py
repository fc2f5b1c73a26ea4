"""What decides a run besides its script and its flags: the files that it started from, and its earlier budgets."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.harness.flags import RunArgs, flag


def digests(args: Mapping[str, Any]) -> dict[str, str]:
    """Of the content of each file or run that a flag names as an input."""
    found = {}
    for name in sorted(args.keys() - {"resume", "run_dir", *RunArgs.CHANGEABLE}):
        named = str(args[name]) if isinstance(args[name], str | Path) else ""
        path = os.path.join(named, "checkpoint.pt") if os.path.isdir(named) else named
        if os.path.isfile(path):
            with open(path, "rb") as file:
                found[f"{name}_content"] = f"{flag(name)} content {hashlib.file_digest(file, 'sha256').hexdigest()[:7]}"
    return found


def history(folder: Path, args: Mapping[str, Any], step: int) -> dict[str, str]:
    """For the args.json of a run that starts or goes on at `step`."""
    if not step:
        return digests(args)
    with suppress(OSError, ValueError, KeyError):
        before = json.loads((folder / "args.json").read_text(encoding="utf-8"))
        found, budget = dict(before.get("history", {})), before["args"]["total_timesteps"]
        if budget != args["total_timesteps"]:
            found[f"budget_until_{step}"] = f"a budget of {budget:,} until step {step:,}"
        return found
    return {}

"""Everything that a script needs and that is not its algorithm, under one name. docs/api.md lists what is stable."""

from common.harness._bounds import Bounds
from common.harness._compile import compilable, compiled
from common.harness._experience_log import ExperienceLog
from common.harness._observations import any_batch
from common.harness._replay import replayed
from common.harness.cluster import spread
from common.harness.device import can_fuse, require_memory, to_host
from common.harness.entry import load_agent, main, play_run
from common.harness.env import PlainEnv, Sizes, derive_seed, make_env, require_finite
from common.harness.errors import TrainingError, UsageError, say
from common.harness.experience import announce_log, read_experiences
from common.harness.flags import (
    AtMost,
    Count,
    Fraction,
    NonNegative,
    Positive,
    RunArgs,
    VectorArgs,
    Whole,
    check_batch,
    note_idle,
    resolve,
)
from common.harness.run import Run
from common.harness.vector import Envs, Step
from common.logger import Episode

__all__ = [
    "AtMost", "Count", "Fraction", "NonNegative", "Positive", "Whole",
    "RunArgs", "VectorArgs", "check_batch", "note_idle", "resolve",
    "Envs", "Episode", "PlainEnv", "Sizes", "Step", "any_batch", "derive_seed", "make_env", "require_finite", "spread",
    "Run", "TrainingError", "UsageError", "announce_log", "ExperienceLog", "read_experiences", "say",
    "Bounds", "can_fuse", "compilable", "compiled", "replayed", "require_memory", "to_host",
    "load_agent", "main", "play_run",
]  # fmt: skip

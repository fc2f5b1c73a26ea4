"""Everything that a script needs and that is not its algorithm, under one name. docs/api.md lists what is stable.

A folder imports only from those before it: this one's own modules, `envs`, `runs`, `tools`.
"""

import os

import common

if os.path.dirname(__path__[0]) not in common.__path__:  # its modules would silently stand in for ours
    raise ImportError(f"your package {[*common.__path__][0]} hides readable-rl's `common`: give yours another name")

from common.harness.compiling import compilable, compiled
from common.harness.device import can_fuse, to_host
from common.harness.envs.contract import require_finite
from common.harness.envs.making import make_env
from common.harness.envs.plain import PlainEnv
from common.harness.envs.spaces import ILLEGAL, Bounds, Sizes, any_batch
from common.harness.envs.vector import Envs, Step
from common.harness.errors import TrainingError, UsageError, say, say_once
from common.harness.flags import AtMost, Count, Fraction, NonNegative, Positive, RunArgs, VectorArgs, Whole, note_idle
from common.harness.limits import check_batch, require_memory
from common.harness.runs.run import Run, on_evaluation
from common.harness.runs.saved_flags import resolve
from common.harness.seeds import derive_seed
from common.harness.tools.cluster import spread
from common.harness.tools.entry import load_agent, main, play_run
from common.harness.tools.experience import ExperienceLog, read_experiences
from common.logger import Episode

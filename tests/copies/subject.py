"""The script that is being checked. All that it must have is `Args`, `train`, `load_agent` and the agent's `act`."""

import dataclasses
import functools
import linecache
import sys
import tempfile
import traceback
import types
import uuid
from contextlib import contextmanager
from pathlib import Path

import probes
import pytest

from common.harness import UsageError

# Of these flags a script gets those that it has. No two sizes are equal, so that no axis can pass for another.
TINY = dict(num_envs=3, total_timesteps=144, hidden_size=16, learning_rate=0.01, num_steps=8, num_minibatches=2)
TINY |= dict(update_epochs=2, batch_size=12, learning_starts=45, kwng_basis=6, num_children=4, leader_episodes=1)
QUIET = dict(cuda=False, compile=False, checkpoint_every=0, episodes=0, threads=1)


def fail(message):
    pytest.fail(message, pytrace=False)


class Subject:
    def __init__(self, path):
        self.path = path

    @classmethod
    def problem_with(cls, path):
        """Why this file cannot be checked at all, in one line."""
        if not path.is_file():
            return f"there is no file {path}: give --script the path of your copy"
        try:
            module = cls(path).load()
        except (Exception, SystemExit) as error:
            return f"{path.name} does not import: {cls(path).explain(error, quote=False)}"
        missing = [name for name in ("Args", "train", "load_agent") if not hasattr(module, name)]
        return missing and f"{path.name} has no `{missing[0]}`: keep that name from the script that you copied"

    def load(self):
        """Afresh, as a new process would, so that no global variable carries over from another run."""
        module = types.ModuleType(f"{self.path.stem}_{uuid.uuid4().hex}")
        module.__file__, sys.modules[module.__name__] = str(self.path), module
        if str(self.path.parent) not in sys.path:  # for the user's own modules beside it
            sys.path.append(str(self.path.parent))
        exec(compile(self.path.read_bytes(), self.path, "exec"), vars(module))
        return module

    @functools.cached_property
    def defaults(self):
        args = self.load().Args()
        return {field.name: getattr(args, field.name) for field in dataclasses.fields(args)}

    @functools.cached_property
    def discrete(self):
        """Whether it has to be given discrete actions, because it refuses a Box."""
        refusals = []
        for discrete in (False, True):
            module = self.load()
            with self.explained():
                try:
                    module.train(module.Args(**self.flags("Mixed", discrete, TINY)))
                    return discrete
                except UsageError as refusal:
                    refusals.append(str(refusal))
        fail(f"{self.path.name} refuses a tiny run: {' Or: '.join(dict.fromkeys(refusals))}")

    def flags(self, task, discrete, flags):
        known = {name: value for name, value in (QUIET | flags).items() if name in self.defaults}
        task = dict(env_id=f"{probes.__name__}:probe/{task}-v0", env_kwargs={"discrete": discrete})
        return known | task | {"run_dir": tempfile.mkdtemp(dir=Path.cwd())}

    def train(self, task="Mixed", module=None, discrete=None, **flags):
        """The folder of a run, which is tiny unless the flags say otherwise."""
        flags = self.flags(task, self.discrete if discrete is None else discrete, TINY | flags)
        module = module or self.load()
        with self.explained():
            module.train(module.Args(**flags))
        return Path(flags["run_dir"])

    def agent(self, folder):
        with self.explained():
            return self.load().load_agent(folder)

    def line(self, number):
        return f"line {number} of {self.path.name}: `{linecache.getline(str(self.path), number).strip()}`"

    def explain(self, error, quote=True):
        """An exception, and the script's last line on the way to it."""
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.path)]
        said = f"{type(error).__name__}: {(str(error).splitlines() or [''])[0]}"
        if isinstance(error, NotImplementedError) and frames:
            return f"`{frames[-1].name}` is not written yet, at line {frames[-1].lineno}. {error}"
        if not frames:
            return said
        return f"{said}\nLook at {self.line(frames[-1].lineno)}" if quote else f"{said} (line {frames[-1].lineno})"

    @contextmanager
    def explained(self):
        try:
            yield
        except Exception as error:
            raise pytest.fail.Exception(f"The script stopped. {self.explain(error)}", pytrace=False) from None

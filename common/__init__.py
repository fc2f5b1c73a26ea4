"""What the scripts share: GAE, running statistics, random features and logging. No algorithm lives here.

`harness` has the rest, which nobody opens a script to learn: flags, environments, the run folder and play.
"""

import importlib
import sys

# Copies of released scripts import the harness's modules as `common.run` and so on: these are the same objects.
for _name in "checkpoint cluster device env errors experience flags folder play run vector".split():  # noqa: SIM905
    globals()[_name] = sys.modules[f"common.{_name}"] = importlib.import_module(f"common.harness.{_name}")

"""How far does one update move the policy, with each way of limiting it?

    python examples/ideas/step_limits.py

PPO gets about 17 times its usual learning rate, so that an update would go much too far if nothing held it back.
"""

from types import ModuleType
from typing import Any

import tyro
from experiment import by_seed, print_header, print_row, read_table, trained
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_kl
import trpo

HASTY = {"learning_rate": 1e-2, "anneal_lr": False}
LIMITS: dict[str, tuple[ModuleType, dict[str, Any]]] = {
    "None": (ppo_kl, HASTY | {"clip": False, "kl_penalty": False}),
    "Clipping": (ppo_kl, HASTY | {"kl_penalty": False}),
    "KL penalty": (ppo_kl, HASTY | {"clip": False}),
    "Trust region": (trpo, {}),
}


def largest_kl_and_return(limit: str, seed: int, steps: int = 20_480) -> tuple[float, float]:
    script, flags = LIMITS[limit]
    with trained(script, env_id="InvertedPendulum-v4", total_timesteps=steps, seed=seed, **flags) as folder:
        divergences = EventAccumulator(str(folder)).Reload().Scalars("losses/kl")
        return max(point.value for point in divergences), read_table(folder / "eval.tsv")["mean_return"][-1]


def main(seeds: tuple[int, ...] = (1, 2, 3)) -> None:
    print_header("Limit", "Largest KL of an update", "Final return")
    for limit in LIMITS:
        divergences, returns = zip(*[largest_kl_and_return(limit, seed) for seed in seeds], strict=True)
        print_row(limit, by_seed(divergences, ".3f"), by_seed(returns, ",.0f"))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

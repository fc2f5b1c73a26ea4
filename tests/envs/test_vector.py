import json
import os

import numpy as np
import pytest

from common.harness.envs.vector import Envs
from common.harness.flags import VectorArgs


def toy(seed=1, **kwargs):
    return Envs(VectorArgs(env_id="toy_envs:Toy-v0", env_kwargs=json.dumps(kwargs), num_envs=2, seed=seed))


def test_every_episode_of_every_environment_and_run_has_its_own_seed():
    starts = []
    for seed in (1, 2):
        with toy(seed, length=1) as envs:
            for _ in range(3):
                starts += envs.obs[:, 1].tolist()
                envs.step(np.zeros((2, 2)))
    assert len(set(starts)) == 12


def test_discrete_actions_count_from_start_and_box_actions_are_clipped():
    with toy(act="discrete") as envs:
        assert envs.step(envs.sizes.stretch(np.array([[0], [2]]))).next_obs[:, 2].tolist() == [-1, 1]
    with toy() as envs:
        assert envs.step(np.float32([[-99, -99], [99, 99]])).next_obs[:, 2].tolist() == [9, 21]


@pytest.mark.linux
def test_halfcheetah_is_made_without_noise_or_a_stray_file(capfd):
    with Envs(VectorArgs(env_id="HalfCheetah-v4", num_envs=2, vector="workers", env_workers=2)) as envs:
        assert envs.obs.shape == (2, 17)
    assert capfd.readouterr() == ("", "") and os.listdir() == []

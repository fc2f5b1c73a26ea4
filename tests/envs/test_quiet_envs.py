"""A user's environment never gives a wrong result in silence: it trains rightly, or is refused with the cause."""

import multiprocessing
import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import quiet_envs
from helpers import assert_same_run, finish, is_running, launch, resource, scalars, spy, table, tiny, train, wait_for

from common import harness
from common.harness import UsageError, limits

WORKERS = dict(vector="workers", env_workers=3, num_envs=6, total_timesteps=96, eval_every=0)


def run(kind, env=None, name="ppo_kl", folder="run", **flags):
    return train(name, folder, env, env_id=f"quiet_envs:{kind}-v0", **flags)


@pytest.mark.linux
@pytest.mark.parametrize("generator", ["numpy", "python", "torch"])
def test_global_generators_give_distinct_episodes_and_the_same_ones_again(generator):
    first, again, other = (
        table(run("Dice", {"generator": generator}, folder=folder, seed=seed, **WORKERS) / "episodes.tsv")["return"]
        for folder, seed in [("first", 1), ("again", 1), ("other", 2)]
    )
    assert first.tolist() == again.tolist() and len({*first, *other}) == 2 * 30


def helpers_left():
    return [pid for pid in Path("helpers.txt").read_text().split() if is_running(pid)]


@pytest.mark.linux
@pytest.mark.parametrize("forked", [False, True])
def test_workers_close_their_environments_and_those_their_helpers(forked):
    run("Helped", {"forked": forked}, **WORKERS)
    assert len(Path("helpers.txt").read_text().split()) > 6 and not helpers_left()


@pytest.mark.linux
def test_the_workers_of_a_killed_run_close_their_environments_and_leave_no_shared_memory():
    shared = set(os.listdir("/dev/shm"))
    flags = WORKERS | dict(env_id="quiet_envs:Helped-v0", total_timesteps=1e6, run_dir="run")
    process = launch("ppo_kl", tiny("ppo_kl", **flags))
    wait_for(Path("run/checkpoint.pt").exists, process)
    own = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    mapped = [line for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines() if "/dev/shm/" in line]
    process.kill()
    finish(process)
    left = helpers_left()
    for pid in left:  # a process that got SIGKILL cannot close its own two
        os.kill(int(pid), signal.SIGKILL)
    assert len(left) == 2 and set(left) <= set(own)
    assert mapped and not any(name in line for line in mapped for name in set(os.listdir("/dev/shm")) - shared)


@pytest.mark.linux
@pytest.mark.parametrize("flags", [{}, WORKERS, dict(name="ga_eps")], ids=str)
@pytest.mark.parametrize(("outcome", "rate"), [(True, 1), ("nan", 0)])
def test_an_episodes_info_is_read_before_the_reset(flags, outcome, rate):
    points = scalars(run("Notebook", {"outcome": outcome}, log_info="clock", **flags))
    for tag, value in {"charts/success_rate": rate, "eval/success_rate": rate, "info/clock": 3}.items():
        assert {logged for _, logged in points[tag]} == {value}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pictures_from_0_to_1_that_claim_to_be_uint8_are_refused(dtype):
    with pytest.raises(UsageError, match=f"declared as uint8, but are {dtype} from 0 to 1"):
        run("Camera", {"dtype": dtype, "white": 1})


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_pictures_of_another_type_in_the_right_range_are_read_as_they_are(dtype):
    runs = [run("Camera", {"dtype": kind, "white": 255}, folder=kind, total_timesteps=16) for kind in (dtype, "uint8")]
    assert_same_run(*runs)


def test_an_environment_that_only_this_process_knows_names_spawning(monkeypatch):
    monkeypatch.setitem(gym.registry, "Local-v0", gym.envs.registration.EnvSpec("Local-v0", quiet_envs.Short))
    with pytest.raises(UsageError, match="a spawned worker does not know.*module:Id"):
        train("ppo_kl", "run", env_id="Local-v0", vector="async", num_envs=1)


@pytest.mark.linux
@pytest.mark.parametrize("vector", ["workers", "async"])
def test_workers_inside_a_pool_are_refused_by_name(vector, monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    with pytest.raises(UsageError, match="multiprocessing.Pool cannot start workers"):
        train("ppo_kl", "run", **WORKERS | dict(vector=vector))


@pytest.mark.linux
def test_too_few_file_handles_are_named():
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), multiprocessing.active_children()
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 12, limits[1]))
    try:
        with pytest.raises(UsageError, match="too few file handles"):
            harness.Envs(harness.VectorArgs("CartPole-v1", vector="workers", env_workers=200, num_envs=200)).__enter__()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert multiprocessing.active_children() == before


@pytest.mark.linux
def test_an_environment_that_needs_cuda_is_pointed_to_async():
    with pytest.raises(UsageError, match="uses CUDA.*--vector async"):
        run("Gpu", **WORKERS)


VERSION_1 = {"cpu/job/cpu.cfs_quota_us": 350_000, "cpu/job/cpu.cfs_period_us": 100_000}
VERSION_1 |= {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000, "memory/job/memory.limit_in_bytes": 10**6}
NESTED_2 = {"slurm/job/cpu.max": "300000 100000", "slurm/job/step/cpu.max": "max 100000"}
NESTED_2 |= {"slurm/memory.max": 10**6, "slurm/job/memory.max": 10**7, "slurm/job/step/memory.max": "max"}


@pytest.mark.linux
@pytest.mark.parametrize(
    ("membership", "files"), [("4:cpu,cpuacct:/job\n3:memory:/job\n", VERSION_1), ("0::/slurm/job/step\n", NESTED_2)]
)
def test_a_containers_limits_are_seen(membership, files, monkeypatch):
    for name, content in (files | {"membership": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(str(content))
    monkeypatch.setattr(limits, "_MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(limits, "_GROUPS", Path())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (limits.usable_cores(), limits.usable_memory()) == (3, 10**6)


@pytest.mark.parametrize("env_id", ["ALE/Breakout-v5", "PongNoFrameskip-v4"])
def test_an_atari_reset_loads_no_rom_and_its_seed_alone_decides_the_episode(env_id, monkeypatch):
    ale_py, _ = pytest.importorskip("ale_py"), pytest.importorskip("cv2")

    def episode(seed):
        env.reset(seed=seed)
        return np.array([env.step(action)[0] for action in np.random.default_rng(0).integers(4, size=40)])

    with harness.make_env(harness.RunArgs(env_id), images=True) as env:
        loads = spy(monkeypatch, ale_py.ALEInterface, "loadROM")
        first, other, again = episode(1), episode(2), episode(1)
    assert (first == again).all() and (first != other).any() and not loads


def test_fire_is_pressed_with_continuous_actions():
    pytest.importorskip("ale_py"), pytest.importorskip("cv2")
    with harness.make_env(harness.RunArgs("ALE/Breakout-v5", '{"continuous": true}'), images=True) as env:
        env.reset(seed=1)
        assert min(env.step(np.zeros(3))[-1]["lives"] for _ in range(100)) < 4  # no ball is lost until it is served

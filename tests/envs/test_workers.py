"""Environments on several cores: the same numbers as on one, and a clean end whatever fails."""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.synchronize
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ENVIRON,
    assert_same_run,
    finish,
    is_running,
    launch,
    load,
    play,
    resume,
    saved,
    spy,
    tiny,
    train,
    undisturbed,
    wait_for,
)

import ppo_kl
from common import harness
from common.harness.envs import workers as _workers
from common.harness.errors import TrainingError
from common.harness.runs.folder import lock_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and forks")
HOPPER = dict(env_id="Hopper-v4", num_envs=5, total_timesteps=200, eval_every=0, episodes=3, max_episode_steps=30)


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.mark.linux
@pytest.mark.parametrize(("name", "count"), [("ppo_kl", 3), ("trpo", 9), ("ddpg_replay", 2)])
def test_workers_change_no_number(name, count, capsys):
    before = children(os.getpid())
    train(name, "workers", vector="workers", env_workers=count, **HOPPER)
    assert f"5 environments in {min(count, 5)} processes" in capsys.readouterr().err
    assert_same_run("workers", train(name, "sync", vector="sync", **HOPPER))
    assert children(os.getpid()) == before


@pytest.mark.linux
@pytest.mark.parametrize("env", [{"obs": "image", "act": "discrete"}, {"obs": "dict", "act": "matrix"}], ids=str)
def test_a_resume_is_exact_with_any_number_of_workers(env):
    flags = dict(env=env, num_envs=4, anneal_lr=False)
    train("ppo_kl", "run", vector="workers", env_workers=3, total_timesteps=32, **flags)
    resume("ppo_kl", "run", env_workers=2, total_timesteps=64)
    resume("ppo_kl", "run", vector="sync", total_timesteps=96)
    assert_same_run("run", train("ppo_kl", "whole", **flags))


def test_the_ga_uses_the_cores_and_changes_no_number(monkeypatch):
    workers = spy(monkeypatch, _workers, "_Worker")
    flags = dict(env_id="Hopper-v4", num_children=5, total_timesteps=600, eval_every=0)
    assert_same_run(train("ga_eps", "three", env_workers=3, **flags), train("ga_eps", "one", env_workers=1, **flags))
    assert len(workers) == 2


@pytest.mark.linux
@pytest.mark.parametrize(
    ("flags", "cores", "place"),
    [
        (dict(env_id="Hopper-v4", num_envs=8), 3, "3 processes"),
        (dict(env_id="Hopper-v4", num_envs=4), 64, "2 processes"),
        (dict(env_id="Hopper-v4", num_envs=8), 1, "this process"),
        (dict(env_id="Hopper-v4", num_envs=8, env_workers=1), 3, "this process"),
        (dict(env_id="Hopper-v4", num_envs=1), 3, "this process"),
        (dict(env_id="CartPole-v1", num_envs=8), 3, "this process"),
        (dict(env_id="toy_envs:Toy-v0", num_envs=8), 3, "this process"),
    ],
    ids=str,
)
def test_auto_forks_only_for_stock_simulators(flags, cores, place, monkeypatch):
    monkeypatch.setattr(_workers, "usable_cores", lambda: cores)
    with harness.Envs(harness.VectorArgs(**flags)) as envs:
        assert str(envs).endswith(place)


@pytest.mark.linux
@pytest.mark.ci
def test_a_program_without_a_main_guard_a_thread_and_a_pool():
    Path("program.py").write_text(
        "import multiprocessing, threading, ppo_kl\n"
        f"def run(folder): ppo_kl.train(ppo_kl.Args(run_dir=folder, **{tiny('ppo_kl', env_workers=2, **HOPPER)}))\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: pool.apply(run, ['pool'])\n"
        "run('plain')\n"
        "threading.Thread(target=run, args=['thread']).start()\n"
    )
    status, _, err = finish(launch("program.py", {}))
    assert status == 0 and err.count("in 2 processes") == 2 and err.count("in this process") == 1, err
    assert_same_run("plain", "thread")
    assert_same_run("plain", "pool")


def test_environments_that_are_never_closed_do_not_hold_up_the_exit():
    program = "from common.harness import *; Envs(VectorArgs(vector='workers', env_workers=2, num_envs=2))"
    assert subprocess.run([sys.executable, "-c", program], env=ENVIRON, timeout=100).returncode == 0


LONG = dict(total_timesteps=480, eval_every=0, env={"length": 7})


@pytest.mark.linux
@pytest.mark.parametrize(
    ("victim", "number", "status", "cause"),
    [
        ("worker", signal.SIGKILL, 1, "a worker process was killed by SIGKILL"),
        ("parent", signal.SIGKILL, -signal.SIGKILL, ""),
        ("group", signal.SIGINT, 130, "Stopped and saved"),
        pytest.param("group", signal.SIGTERM, 143, "Stopped and saved", marks=pytest.mark.slow),
    ],
)
def test_a_kill_loses_nothing_and_leaves_no_process(victim, number, status, cause):
    process = launch("ppo_kl", tiny("ppo_kl", vector="workers", env_workers=2, run_dir="run", **LONG))
    wait_for(Path("run/checkpoint.pt").exists, process)
    (worker,) = children(process.pid)
    os.kill({"worker": worker, "parent": process.pid, "group": -process.pid}[victim], number)
    ended, _, err = finish(process)  # which waits for everyone who holds its pipes
    assert ended == status and cause in err and "Traceback" not in err
    wait_for(lambda: not is_running(worker))
    assert 0 < saved("run")["step"] < 480
    assert_same_run(resume("ppo_kl", "run", vector="sync"), train("ppo_kl", "whole", **LONG))


@pytest.mark.linux
def test_a_stuck_worker_dies_with_its_parent_and_leaves_the_folder_unlocked():
    flags = dict(env={"fault": "hang in a worker"}, vector="workers", env_workers=2, eval_every=0, total_timesteps=400)
    os.mkdir("run")  # so that it is locked before the fork
    process = launch("ppo_kl", tiny("ppo_kl", run_dir="run", **flags))
    wait_for(Path("hanging").exists, process)
    (worker,) = children(process.pid)
    process.kill()
    process.wait()
    killed = time.monotonic()
    wait_for(lambda: not is_running(worker))
    assert time.monotonic() - killed < 30  # it would hang for 100 seconds
    lock_folder(Path("run")).release()
    finish(process)


@pytest.mark.linux
@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("raise in a worker", ZeroDivisionError, "own bug"),
        ("raise oddly in a worker", RuntimeError, "Odd: 1 and 2"),
        ("die in a worker", TrainingError, "killed by SIGKILL"),
    ],
)
def test_a_workers_failure_is_named_and_keeps_its_traceback(fault, error, words):
    with pytest.raises(error, match=words) as caught:
        train("ppo_kl", "run", {"fault": fault}, vector="workers", env_workers=2, total_timesteps=400)
    assert error is TrainingError or 'toy_envs.py", line' in caught.value.__notes__[0]
    assert saved("run")["step"] == 64 and not multiprocessing.active_children()


@pytest.mark.linux
@pytest.mark.ci
def test_async_workers_find_the_module_change_nothing_and_name_a_death():
    flags = dict(env={"length": 3, "obs": "dict"}, num_envs=1)
    assert_same_run(train("trpo", "async", vector="async", **flags), train("trpo", "sync", **flags))
    with pytest.raises(TrainingError, match="killed by SIGKILL"):
        train("ppo_kl", "run", {"fault": "die in a worker"}, vector="async", num_envs=1, total_timesteps=400)


def test_evaluation_is_batched_and_plays_the_same_episodes(monkeypatch):
    """Against one episode after another on a plain Gymnasium environment. Eighteen need a second wave."""
    folder = train("ppo_kl", "run", **HOPPER | dict(max_episode_steps=0))
    agent, expected = ppo_kl.load_agent(folder), []
    with harness.make_env(ppo_kl.Args()) as env:
        for episode in range(18):
            obs, total, done = env.reset(seed=harness.derive_seed(1, episode))[0], 0, False
            while not done:
                obs, reward, done, _, _ = env.step(agent.act(obs[None])[0])
                total += reward
            expected.append(total)
    calls = spy(monkeypatch, ppo_kl.Agent, "act")
    returns = play("ppo_kl", folder, episodes=18, env_workers=3, save_trajectories="played.npz")
    assert returns == pytest.approx(expected, rel=1e-3) and len(set(returns)) == 18
    played = np.load("played.npz")
    assert len(calls) < len(played["rewards"]) / 4 and (np.diff(played["episode"]) >= 0).all()
    assert np.bincount(played["episode"], played["rewards"]) == pytest.approx(returns)
    assert play("ppo_kl", folder, episodes=18, vector="sync") == returns


@pytest.mark.linux
def test_evaluation_forks_no_process_that_has_threads(monkeypatch):
    workers = spy(monkeypatch, _workers, "_Worker")
    for threads in (2, 1):
        train("ppo_kl", f"run{threads}", env_workers=2, threads=threads, **HOPPER | dict(total_timesteps=40))
    assert len(workers) == 1 + 2  # the environments' own is forked before any thread starts


@pytest.mark.linux
def test_a_step_sends_nothing_through_a_pipe(monkeypatch):
    with harness.Envs(harness.VectorArgs("toy_envs:Toy-v0", vector="workers", env_workers=4, num_envs=8)) as envs:
        sent = spy(monkeypatch, multiprocessing.connection.Connection, "send_bytes")
        received = spy(monkeypatch, multiprocessing.connection.Connection, "recv_bytes")
        for _ in range(12):
            envs.step(np.zeros((8, 2)))
        assert len(envs.pop_episodes()) == 16 and not sent and not received


@pytest.mark.linux
def test_a_ctrl_c_while_a_workers_close_hangs_ends_it(monkeypatch):
    monkeypatch.setattr(load("toy_envs").Toy, "close", lambda _: multiprocessing.parent_process() and time.sleep(100))
    envs = harness.Envs(harness.VectorArgs("toy_envs:Toy-v0", vector="workers", env_workers=3, num_envs=3))
    with pytest.raises(KeyboardInterrupt), envs:
        threading.Timer(0.2, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    assert not multiprocessing.active_children()


@pytest.mark.linux
def test_a_ctrl_c_during_a_fork_is_not_swallowed():
    armed = [True]
    os.register_at_fork(after_in_parent=lambda: armed and armed.pop() and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train("ppo_kl", "run", vector="workers", env_workers=2)
    assert not multiprocessing.active_children()


def test_a_worker_never_collects_what_it_inherited():
    class Cycle:
        def __del__(self):
            Path(f"collected_{os.getpid()}").touch()

    class Collector:
        collect, close = staticmethod(lambda: multiprocessing.parent_process() and gc.collect()), staticmethod(int)

    gc.disable()
    try:
        garbage = Cycle()
        garbage.itself, garbage = garbage, None
        with contextlib.closing(_workers.Workers([Collector] * 2)) as workers:
            workers.call("collect")
        assert os.listdir() == []
    finally:
        gc.enable()
        gc.collect()


@pytest.mark.linux
def test_without_timed_semaphores_as_on_macos_workers_block_on_their_pipe(monkeypatch):
    monkeypatch.setattr(_workers, "_BELLS", False)
    monkeypatch.setattr(multiprocessing.synchronize.SemLock, "_make_methods", lambda _: None)  # so any use raises
    assert_same_run(train("trpo", "run", vector="workers", env_workers=2), undisturbed("trpo"))


def test_the_ga_uses_the_cores_by_default_where_there_is_a_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(_workers, "usable_cores", lambda: 3)
    workers, ga = spy(monkeypatch, _workers, "_Worker"), load("ga_eps")
    with harness.spread(ga.Player, harness.resolve(ga.Args(), "ga_eps")):
        assert len(workers) == 2

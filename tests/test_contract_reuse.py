"""Every script as a library and as a starting point: called twice, from a thread, copied, installed, run for long."""

import gc
import importlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import (
    ONE_OF_EACH,
    ROOT,
    SCRIPTS,
    SHIPPED,
    assert_same_run,
    finish,
    launch,
    load,
    saved,
    scalars,
    spy,
    tiny,
    train,
    words,
)

from common.harness.run import Run

each_script = pytest.mark.parametrize("name", SCRIPTS)
each_kind = pytest.mark.parametrize("name", ONE_OF_EACH)
LOSS_EDITS = {
    "ppo_kwng": ("args.ent_coef * entropy", "args.idea * entropy"),
    "ppo_kl": ("args.vf_coef * value_loss", "args.idea * value_loss"),
    "trpo": ("returns[rows], args.critic_l2", "returns[rows], args.idea"),
    "td3_uncertainty": ("args.reward_scale * batch.rewards", "args.idea * batch.rewards"),
    "ddpg_replay": ("args.reward_scale * batch.rewards", "args.idea * batch.rewards"),
    "ga_eps": ("rewards - args.survival_bonus", "-args.idea * rewards"),
}


@each_kind
def test_twice_and_from_a_thread_with_nothing_left_behind(name, tmp_path):
    def belongings():
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return (
            [link for link in links if str(tmp_path) in link],
            handlers,
            threading.enumerate(),
            torch.get_num_threads(),
        )

    before = belongings()
    args = load(name).Args(**tiny(name, threads=2))
    first = load(name).train(args)
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(load(name).train, args).result()
    assert first != second and belongings() == before
    assert_same_run(first, second)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_renamed_copy_with_a_new_flag_loss_and_metric(name, tmp_path, monkeypatch):
    source = (ROOT / f"{name}.py").read_text()
    for old, new in [
        LOSS_EDITS[name],
        ("Args):\n", "Args):\n    idea: float = 3.0\n"),
        ("run.end_iteration(", "run.log({'mine/idea': args.idea})\n            run.end_iteration("),
    ]:
        assert source.count(old) == 1
        source = source.replace(old, new)
    (tmp_path / f"my_{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    copy = importlib.import_module(f"my_{name}")

    folder, parent = copy.train(copy.Args(**tiny(name, idea=7.0))), train(name, "parent")
    with pytest.raises(AssertionError):
        torch.testing.assert_close(saved(folder)["state"]["agent"], saved(parent)["state"]["agent"])
    copy.train(copy.Args(resume=str(folder), total_timesteps=160))
    assert scalars(folder)["mine/idea"][-1] == (saved(folder)["step"], 7) and saved(folder)["step"] > 140
    assert (folder / f"my_{name}.py").read_text() == source and f"__my_{name}__" in folder.name
    assert len(copy.play(copy.Args(play=str(folder)))) == 10
    assert copy.play(copy.Args(play=str(parent))) == load(name).play(load(name).Args(play=str(parent)))


@pytest.mark.parametrize("name", [n if n == "ppo_kwng" else pytest.param(n, marks=pytest.mark.slow) for n in SCRIPTS])
def test_memory_and_work_per_step_stay_flat_over_a_long_run(name, monkeypatch):
    """Work is counted in Python calls, which a busy machine cannot disturb; benchmarks/speed.py has the clock."""
    calls, marks, save_if_due = [0], {}, Run.save_if_due

    def count(*_):
        calls[0] += 1

    def measure(run):
        save_if_due(run)
        if run.every(240):
            gc.collect()
            tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
            marks[run.step // 240] = (tracemalloc.get_traced_memory()[0], tensors, calls[0])

    train(name, "warm")  # lazy imports and caches
    monkeypatch.setattr(Run, "save_if_due", measure)
    tracemalloc.start()
    sys.setprofile(lambda frame, event, _: event == "call" and "genexpr" not in frame.f_code.co_name and count())
    try:
        train(name, "run", total_timesteps=960, eval_every=240, checkpoint_every=240)
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    assert marks[4][0] - marks[2][0] < 40_000  # bytes
    assert marks[4][1] - marks[2][1] < 10  # tensors
    assert marks[4][2] - marks[3][2] < 1.15 * (marks[2][2] - marks[1][2])


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "docs", "tests", "benchmarks", "*.egg-info")
    shutil.copytree(ROOT, "source", ignore=ignored)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target", "site"]
    subprocess.run([*pip, "./source"], check=True)
    shutil.rmtree("source")
    assert {f"{name}.py" for name in SHIPPED} <= set(os.listdir("site"))
    shutil.copy("site/ppo_kwng.py", "mine.py")
    outside = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    flags = words(tiny("ppo_kwng", env_id="Pendulum-v1", run_dir="run"))
    subprocess.run([sys.executable, "-m", "ppo_kwng", *flags], env=outside, check=True)
    status, out, _ = finish(launch("mine.py", dict(play="run", episodes=1), env=outside))
    assert status == 0 and "mean_return=" in out


def test_track_mirrors_tensorboard_offline(monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    sent = spy(monkeypatch, wandb.Run, "log")
    folder = train("ppo_kl", "run", track=True)
    wandb.teardown()
    mirrored = [(a[1]["global_step"], pytest.approx(a[1]["losses/kl"])) for a, _ in sent if "losses/kl" in a[1]]
    assert scalars(folder)["losses/kl"] == mirrored and len(mirrored) == 6
    assert list(folder.glob("wandb/offline-run-*/*.wandb"))

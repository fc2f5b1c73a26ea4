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
    ROOT,
    SCRIPTS,
    SHIPPED,
    assert_same_run,
    finish,
    launch,
    load,
    one_script,
    path_of,
    play,
    resume,
    scalars,
    spy,
    tiny,
    train,
    undisturbed,
    words,
)

from common.harness.runs.run import Run


@pytest.mark.linux
@one_script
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
def test_a_copy_is_the_same_and_says_whose_run_it_opens(name, tmp_path, monkeypatch, capsys):
    source = path_of(name).read_text()
    (tmp_path / f"my_{name}.py").write_text(f"{source}# mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    copy = importlib.import_module(f"my_{name}")

    folder = copy.train(copy.Args(**tiny(name)))
    assert_same_run(folder, undisturbed(name))
    assert (folder / f"my_{name}.py").read_text().startswith(source) and f"__my_{name}__" in folder.name
    returns = copy.play(copy.Args(play=str(folder), episodes=1))
    assert "other code" not in capsys.readouterr().err
    assert play(name, folder, episodes=1) == returns
    resume(name, folder)
    assert capsys.readouterr().err.count(f"other code than {name}.py. Its own is saved as {folder}/my_{name}.py") == 2


@pytest.mark.parametrize("name", [n if n == "ppo_kl" else pytest.param(n, marks=pytest.mark.slow) for n in SCRIPTS])
@pytest.mark.ci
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


@pytest.mark.ci
def test_the_wheel_runs_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "docs", "tests", "benchmarks", "*.egg-info")
    shutil.copytree(
        ROOT,
        "source",
        ignore=lambda folder, names: ignored(folder, names) | ({"runs"} if folder == str(ROOT) else set()),
    )
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target", "site"]
    subprocess.run([*pip, "./source"], check=True)
    shutil.rmtree("source")
    assert {f"{name}.py" for name in SHIPPED} <= set(os.listdir("site"))
    shutil.copy("site/ppo_kwng.py", "mine.py")
    outside = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    flags = words(tiny("ppo_kwng", env_id="Pendulum-v1", run_dir="run"))
    subprocess.run([sys.executable, "-m", "ppo_kwng", *flags, "--episodes=0"], env=outside, check=True)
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

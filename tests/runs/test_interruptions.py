"""Signals, closed pipes, going back to an older checkpoint, and files that cannot be read or written."""

import os
import shutil
import signal
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_run,
    at_step,
    files,
    finish,
    launch,
    load,
    one_script,
    play,
    resource,
    resume,
    saved,
    spy,
    table,
    tiny,
    train,
    undisturbed,
)

from common.harness import TrainingError, UsageError
from common.harness.runs.checkpoint import load_checkpoint, save_checkpoint


@pytest.mark.linux
@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP"])
def test_a_signal_that_was_ignored_stays_ignored(name):
    number = getattr(signal, name)
    signal.signal(number, signal.SIG_IGN)
    at_step(23, lambda: signal.raise_signal(number))
    assert saved(train("trpo", "run"))["step"] == 96 and signal.getsignal(number) == signal.SIG_IGN


@pytest.mark.linux
def test_a_programs_own_handler_for_a_schedulers_warning_stays():
    heard = []
    before = signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
    at_step(23, lambda: signal.raise_signal(signal.SIGUSR1))
    try:
        assert saved(train("trpo", "run"))["step"] == 96 and heard == [1]
    finally:
        signal.signal(signal.SIGUSR1, before)


@one_script
@pytest.mark.parametrize("numbers", [[signal.SIGTERM], [signal.SIGINT] * 2], ids=str)
@pytest.mark.parametrize("eval_every", [32, 0])
def test_a_signal_in_an_evaluation_saves_at_once_and_a_resume_repeats_it(name, numbers, eval_every, monkeypatch):
    real, later_steps = load("common.harness.runs.run").evaluate, []

    def interrupt():
        load("toy_envs").hooks["step"] = lambda: later_steps.append(1)
        for number in numbers:
            signal.raise_signal(number)

    flags = dict(checkpoint_every=0, eval_every=eval_every)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt if numbers[1:] else SystemExit):
        patch.setattr("common.harness.runs.run.evaluate", lambda *args: (at_step(3, interrupt), real(*args)))
        train(name, "run", **flags)
    assert not later_steps and saved("run")["step"] >= 32
    assert_same_run(resume(name, "run"), train(name, "whole", **flags))


def test_a_second_ctrl_c_waits_for_a_save(monkeypatch):
    save = torch.save
    at_step(19, lambda: signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr(torch, "save", lambda *args: (signal.raise_signal(signal.SIGINT), save(*args)))
    with pytest.raises(SystemExit):
        train("trpo", "run")
    assert saved("run")["step"] == 16


@pytest.mark.linux
@pytest.mark.ci
def test_a_closed_pipe_harms_nothing():
    reader, writer = os.pipe()
    os.close(reader)
    for flags in (tiny("trpo", run_dir="run"), dict(play="run", save_trajectories="played.npz")):
        assert finish(launch("trpo", flags, stdout=writer, stderr=writer))[0] == 0
    os.close(writer)
    assert saved("run")["step"] == 96 and len(np.load("played.npz")["rewards"]) == 50


@pytest.mark.parametrize(("name", "way"), [("ppo_kl", "copied"), ("ddpg_replay", "named")])
def test_going_back_sets_the_later_work_aside(name, way, capsys):
    before = files(train(name, "run", keep_checkpoints=True))
    first = f"run/checkpoint_{table('run/eval.tsv')['step'][0]:.0f}.pt"
    if way == "copied":
        del before[Path(shutil.copy(first, "run/checkpoint.pt"))]
    resume(name, first if way == "named" else "run", total_timesteps=64)
    assert "set aside" in capsys.readouterr().err and saved("run")["step"] <= 64
    kept = files("run").values()
    assert {str(path) for path, content in before.items() if content not in kept and path.suffix == ".pt"} <= {first}
    lines = {line for content in kept for line in content.splitlines()}
    assert set(before[Path("run/episodes.tsv")].splitlines()) <= lines
    assert (np.diff(table("run/eval.tsv")["step"]) > 0).all()


def test_resume_takes_the_checkpoints_own_path(capsys):
    train("trpo", "run")
    assert resume("trpo", "run/checkpoint.pt", total_timesteps=128) == Path("run")
    assert saved("run")["step"] == 128 and all("args.json" in path.name for path in Path("run").glob("*.old"))


@contextmanager
def without_rights(path):
    """Root may do anything, so it becomes nobody for a while."""
    user, mode = os.geteuid(), os.stat(path).st_mode
    os.chmod(".", 0o755), os.chmod(path, 0o555 if os.path.isdir(path) else 0)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        os.chmod(path, mode)


@pytest.mark.linux
def test_a_file_or_folder_without_permission_is_named():
    pytest.importorskip("imageio_ffmpeg"), pytest.importorskip("pygame")
    train("trpo", "run", env_id="CartPole-v1")
    play("trpo", shutil.copytree("run", "copy"), episodes=1, capture_video=True)  # nobody may be unable to import
    for attempt in (play, resume):
        with without_rights("run/checkpoint.pt"), pytest.raises(UsageError, match="cannot read.*Permission denied"):
            attempt("trpo", "run")
    with without_rights("run"), pytest.raises(UsageError, match="cannot write to run.*Permission denied"):
        play("trpo", "run", save_trajectories="run/played.npz")
    with without_rights("run"), pytest.raises(UsageError, match="--export cannot write to run.*Permission denied"):
        play("trpo", "run", export="run/policy.pt2")
    Path("run/videos").touch()
    with pytest.raises(UsageError, match="--capture-video cannot write to run/videos"):
        play("trpo", "run", capture_video=True)


@contextmanager
def spare_memory(size):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.linux
def test_too_little_memory_is_named():
    save_checkpoint(Path("checkpoint.pt"), {"algorithm": "a", "rows": torch.zeros(25_000_000)})
    with spare_memory(50_000_000), pytest.raises(UsageError, match="too large for this process's memory"):
        load_checkpoint(".", "a")
    with spare_memory(500_000_000), pytest.raises(TrainingError, match="out of memory.*lower the sizes"):
        train("ddpg_replay", "run", hidden_size=16_000)


@pytest.mark.parametrize("attempt", [play, resume])
def test_a_checkpoint_is_verified_once(attempt, monkeypatch):
    train("trpo", "run")
    checks = spy(monkeypatch, zipfile.ZipFile, "testzip")
    attempt("trpo", "run")
    assert [archive.filename for (archive,), _ in checks].count("run/checkpoint.pt") == 1


@pytest.mark.parametrize("refusals", [3, 1000])
def test_training_goes_on_while_a_reader_holds_the_checkpoint(refusals, monkeypatch):
    """As on Windows, where a file that is open cannot be replaced."""
    replace, left = Path.replace, iter(range(refusals))

    def refusing(path, target):
        if target.name == "checkpoint.pt" and target.exists() and next(left, None) is not None:
            raise PermissionError
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refusing)
        patch.setattr("time.sleep", lambda _: None)
        train("trpo", "run")
    last = "run/checkpoint.pt" if refusals == 3 else "run/checkpoint_96.pt"
    assert_same_run(resume("trpo", last), undisturbed("trpo"))

"""Every script, every interruption: nothing is lost, and the result is the uninterrupted run's."""

import errno
import os
import pathlib
import random
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from helpers import (
    SCRIPTS,
    VECTORISED,
    Crash,
    assert_same_run,
    at_step,
    crash,
    each_kind,
    each_script,
    files,
    finish,
    launch,
    load,
    one_script,
    play,
    resource,
    resume,
    saved,
    scalars,
    table,
    tiny,
    train,
    undisturbed,
    wait_for,
)

from common.harness.errors import TrainingError, UsageError
from common.harness.runs.checkpoint import load_checkpoint
from common.harness.runs.folder import resume_command
from common.harness.runs.run import Run
from common.logger import Logger

ROWS = Logger.rows


CRASHES = [(name, [65, 45]) for name in SCRIPTS] + [("ppo_kl", [3]), ("ddpg_replay", [30]), ("ga_eps", [60, 2, 50])]


@pytest.mark.parametrize(("name", "moments"), CRASHES, ids=str)
def test_crashes_before_and_between_checkpoints(name, moments, tmp_path):
    with pytest.raises(Crash):
        at_step(moments[0], crash)
        train(name, "broken")
    for moment in moments[1:]:
        with pytest.raises(Crash):
            at_step(moment, crash)
            resume(name, "broken")
    with open("broken/episodes.tsv", "a") as file:
        file.write("999\t0\t1.")  # a torn line
    shutil.move("broken", "moved and renamed")
    assert_same_run(resume(name, "moved and renamed"), undisturbed(name))


@pytest.mark.linux
@pytest.mark.parametrize(
    ("name", "number"),
    [("ppo_kl", "SIGINT"), ("ddpg_replay", "SIGTERM"), ("ga_eps", "SIGHUP"), ("trpo", "SIGUSR1")],
)
def test_a_signal_saves_and_prints_the_command(name, number, capsys):
    number = getattr(signal, number)
    at_step(23, lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit) as stop:
        train(name, "stopped", checkpoint_every=0)
    assert stop.value.code == 128 + number
    assert f"{name}.py --resume stopped" in capsys.readouterr().err
    assert 23 - 16 <= saved("stopped")["step"] <= 24  # the last whole iteration
    assert_same_run(resume(name, "stopped"), undisturbed(name))


@pytest.mark.linux
@one_script
def test_a_folder_that_is_moved_under_a_live_run(name):
    at_step(60, lambda: os.rename("run", "moved"))
    with pytest.raises(TrainingError, match="cannot write run/(best|checkpoint).pt"):
        train(name, "run")
    assert_same_run(resume(name, "moved"), undisturbed(name))


def test_a_second_ctrl_c_stops_at_once():
    at_step(3, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        train("ppo_kl", "run")
    assert not os.path.exists("run/checkpoint.pt")


def kill_repeatedly(name, kills, steps, tmp_path, **flags):
    """SIGKILL a requeued command: every other time inside a checkpoint's write, otherwise at a random moment."""
    flags = tiny(name, total_timesteps=steps, eval_every=320, **flags)
    folder, chance, in_write = tmp_path / "killed", random.Random(name), 0
    checkpoint, temporary = folder / "checkpoint.pt", folder / "checkpoint.pt.tmp"
    for kill in range(kills):
        temporary.unlink(missing_ok=True)
        process = launch(name, flags | {"resume": folder})
        before = checkpoint.stat().st_mtime_ns if checkpoint.exists() else 0
        wait_for(lambda t=before: checkpoint.exists() and checkpoint.stat().st_mtime_ns != t, process)
        if kill == 0:
            with pytest.raises(UsageError, match="in use by another process"):
                process.send_signal(signal.SIGSTOP)
                resume(name, folder)
            process.send_signal(signal.SIGCONT)
        time.sleep(chance.uniform(0, 0.05))
        if kill % 2 == 0:
            wait_for(temporary.exists, process)
        process.kill()
        assert finish(process)[0] == -signal.SIGKILL
        in_write += temporary.exists()
        assert 0 < load_checkpoint(folder, name)["step"] < steps
    print(f"{name}: {kills} kills, {in_write} inside a write")
    assert_same_run(resume(name, folder), load(name).train(load(name).Args(**flags, run_dir="whole")))


@pytest.mark.linux
@pytest.mark.parametrize("name", ["ppo_kwng"])
def test_sigkill_and_a_second_process(name, tmp_path):
    kill_repeatedly(name, 1, 640, tmp_path)


@pytest.mark.linux
@pytest.mark.slow
@each_script
def test_twenty_sigkills_on_hopper(name, tmp_path):
    kill_repeatedly(name, 20, 12_000 if name == "ga_eps" else 6400, tmp_path, env_id="Hopper-v4")


@pytest.mark.linux
@pytest.mark.slow
def test_sigkill_on_the_compiled_path(tmp_path):
    defaults = load("ppo_kwng").Args()
    real = {flag: getattr(defaults, flag) for flag in tiny("ppo_kwng") if flag not in ("total_timesteps", "eval_every")}
    kill_repeatedly("ppo_kwng", 2, 16_384, tmp_path, **real | dict(checkpoint_every=2048, episodes=1, cuda=False))


@pytest.mark.linux
@pytest.mark.slow
def test_ctrl_c_to_the_group_with_async_workers(tmp_path):
    flags = dict(total_timesteps=1600, eval_every=0, env={"length": 7})
    process = launch("ppo_kl", tiny("ppo_kl", vector="async", run_dir="stopped", **flags))
    wait_for((tmp_path / "stopped/checkpoint.pt").exists, process)
    os.killpg(process.pid, signal.SIGINT)
    status, _, err = finish(process)
    assert status == 130 and "Traceback" not in err
    assert_same_run(resume("ppo_kl", "stopped", vector="sync"), train("ppo_kl", "whole", **flags))


@each_kind
def test_a_finished_run_stays_finished_until_its_budget_grows(name):
    before = table(train(name, "run") / "episodes.tsv")
    assert_same_run(resume(name, "run"), undisturbed(name))
    after = table(resume(name, "run", total_timesteps=192) / "episodes.tsv")
    assert 176 < saved("run")["step"] <= 192
    assert after["return"][: len(before["return"])].tolist() == before["return"].tolist()
    assert len(set(zip(after["step"], after["env"], strict=True))) == len(after["step"]) > len(before["step"])
    assert (np.diff(table("run/eval.tsv")["step"]) > 0).all()


@pytest.mark.parametrize("name", ["ppo_kwng", "ppo_kl"])
def test_annealing_goes_on_after_a_resume(name):
    with pytest.raises(Crash):
        at_step(70, crash)
        train(name, "run", learning_rate=0.6)
    rates = [rate for _, rate in scalars(resume(name, "run"))["charts/learning_rate"]]
    assert rates == pytest.approx([0.6, 0.5, 0.4, 0.3, 0.2, 0.1])
    assert saved("run")["state"]["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.1)


@pytest.mark.linux
@one_script
@pytest.mark.parametrize("where", ["checkpoint", "table"])
def test_a_full_disk_keeps_the_last_checkpoint(name, where, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if where == "checkpoint":  # writes really fail, part of the way through a file
        at_step(
            60,
            lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("run/checkpoint.pt") - 999, limits[1])),
        )
    else:
        at_step(60, lambda: monkeypatch.setattr(Logger, "rows", full))
    try:
        with pytest.raises(TrainingError, match="File too large|No space left"):
            train(name, "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        monkeypatch.setattr(Logger, "rows", ROWS)
    assert 32 <= saved("run")["step"] <= 45 and not os.path.exists("run/checkpoint.pt.tmp")
    assert_same_run(resume(name, "run"), undisturbed(name))


@pytest.mark.parametrize("name", VECTORISED[:1])
def test_an_environment_that_ignores_its_seed_gets_fresh_episodes(name, capsys):
    train(name, "run", env={"seeded": False})
    lengths = table(resume(name, "run", total_timesteps=160) / "episodes.tsv")["length"]
    assert capsys.readouterr().err.count("starting fresh ones") == 1
    assert set(lengths) == {5}


@one_script
def test_resume_is_exact_on_mujoco(name, monkeypatch):
    flags = dict(env_id="Hopper-v4", total_timesteps=480, max_episode_steps=30, eval_every=0)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Run, "evaluation_due", lambda run: run.step > 250 and crash())
        train(name, "run", **flags)
    assert_same_run(resume(name, "run"), train(name, "whole", **flags))


@one_script
def test_flags_on_a_resume(name):
    train(name, "run", seed=5)
    before = files("run")
    with pytest.raises(UsageError, match="--seed 5, not 1"):  # 1 is the default, but it was given
        resume(name, "run", seed=1)
    with pytest.raises(UsageError, match="toy_envs:Toy-v0, not Pendulum-v1"):
        resume(name, "run", env_id="Pendulum-v1")
    with pytest.raises(UsageError, match="already holds a run"):
        train(name, "run")
    with pytest.raises(UsageError, match="no run in nowhere"):
        resume(name, "nowhere")
    assert files("run") == before and not os.path.exists("nowhere")


@one_script
def test_a_flag_that_is_new_since_the_save_takes_its_default(name):
    checkpoint = saved(train(name, "run"))
    del checkpoint["args"]["episodes"]
    torch.save(checkpoint, "run/checkpoint.pt")
    assert table(resume(name, "run", total_timesteps=128) / "eval.tsv")["episodes"][-1] == 10


@one_script
def test_a_raised_budget_outlives_an_early_crash(name):
    train(name, "run")
    with pytest.raises(Crash):
        at_step(12, crash)  # after the unfinished episodes' replay, and before any new checkpoint
        resume(name, "run", total_timesteps=1.92e2)
    assert saved(resume(name, "run"))["step"] > 176


@each_kind
def test_a_lost_checkpoint_loses_no_log(name):
    logs = [
        content
        for path, content in files(train(name, "run", keep_checkpoints=True)).items()
        if path.suffix in (".tsv", ".txt")
    ]
    newest = f"checkpoint_{saved('run')['step']}.pt"
    os.remove("run/checkpoint.pt")
    with pytest.raises(UsageError, match=newest):
        resume(name, "run")
    for path in pathlib.Path("run").glob("*.pt"):
        path.unlink()
    after = files(resume(name, "run", total_timesteps=32)).values()
    assert all(content in after for content in logs)


@one_script
def test_numbered_checkpoints_can_be_played(name):
    folder = train(name, "run", keep_checkpoints=True)
    evaluations = table(folder / "eval.tsv")
    first = folder / f"checkpoint_{evaluations['step'][0]:.0f}.pt"
    assert np.mean(play(name, first, episodes=2)) == evaluations["mean_return"][0]


def test_the_command_that_resumes_is_quoted_for_the_shell_at_hand(monkeypatch):
    args = load("trpo").Args()
    assert resume_command(args, "trpo", pathlib.Path("my run")).endswith("--resume 'my run'")
    monkeypatch.setattr("sys.platform", "win32")
    assert resume_command(args, "trpo", pathlib.Path("my run")).endswith('--resume "my run"')

"""What a run folder stores is data. It chooses no code in that folder, no path outside it, and no address."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import filelock
import pytest
import torch
from helpers import files, load, play, resume, saved, train

from common import harness
from common.harness import UsageError

PAYLOAD = "open('ran', 'w').close()\n"


def edit(folder, part, **changes):
    checkpoint = saved(folder)
    checkpoint[part] |= changes
    torch.save(checkpoint, Path(folder, "checkpoint.pt"))


@pytest.fixture
def shared(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield train("trpo", "inbox/shared", env_id="Pendulum-v1")
    for name in [name for name in sys.modules if name.partition(".")[0] in ("inbox", "extra")]:
        del sys.modules[name]


def fine_tune(name, folder, **flags):
    return load(name).train(load(name).Args(init_from=str(folder), **flags))


@pytest.mark.parametrize("attempt", [play, resume, fine_tune])
@pytest.mark.parametrize(
    ("file", "module"), [("extra.py", "inbox.shared.extra"), ("__init__.py", "inbox.shared.other")]
)
def test_a_stored_id_imports_nothing_from_its_folder(shared, attempt, file, module):
    (shared / file).write_text(PAYLOAD)
    edit(shared, "args", env_id=f"{module}:Pendulum-v1")
    with pytest.raises(UsageError, match=f"would run code from its own folder.*--env-id {module}:Pendulum-v1"):
        attempt("trpo", shared)
    assert not Path("ran").exists()


def test_nor_from_inside_the_folder_unless_the_user_gives_the_id(shared, monkeypatch):
    (shared / "extra.py").write_text(PAYLOAD)
    edit(shared, "args", env_id="extra:Pendulum-v1")
    monkeypatch.chdir(shared)
    with pytest.raises(UsageError, match="would run code"):
        play("trpo", "checkpoint.pt")
    assert not Path("ran").exists() and play("trpo", ".", env_id="extra:Pendulum-v1", episodes=1)
    assert Path("ran").exists()


@pytest.mark.parametrize("absolute", [False, True])
def test_a_stored_log_name_changes_nothing_outside(shared, absolute):
    Path("notes.txt").write_text("mine\n")
    edit(shared, "logs", **{str(Path("notes.txt").resolve()) if absolute else "../../notes.txt": (0, "")})
    resume("trpo", shared, total_timesteps=112)
    assert (
        files(".").keys() - files("inbox").keys() == {Path("notes.txt")} and Path("notes.txt").read_text() == "mine\n"
    )


@pytest.mark.linux
@pytest.mark.parametrize("name", ["args.json.tmp", "checkpoint.pt.tmp", "trpo.py", "episodes.tsv", ".lock", "best.pt"])
@pytest.mark.parametrize("target", ["notes.txt", "new.txt"])
def test_a_link_in_the_folder_changes_nothing_outside(shared, name, target):
    Path("outside").mkdir()
    shutil.copy(shared / "episodes.tsv", "outside/notes.txt")
    before = files("outside")
    (shared / name).unlink(missing_ok=True)
    (shared / name).symlink_to(Path("outside", target).resolve())
    resume("trpo", shared, total_timesteps=112)
    assert files("outside") == before and saved(shared)["step"] == 112


@pytest.mark.linux
@pytest.mark.parametrize("link", ["videos", "videos/play-episode-0.mp4"])
def test_a_video_is_not_written_through_a_link(shared, link):
    pytest.importorskip("imageio_ffmpeg"), pytest.importorskip("pygame")
    Path("outside").mkdir(), (shared / link).parent.mkdir(exist_ok=True)
    (shared / link).symlink_to(Path("outside", *Path(link).parts[1:]).resolve())
    play("trpo", shared, capture_video=True, episodes=1, max_episode_steps=2)
    assert not files("outside") and (shared / "videos/play-episode-0.mp4").stat().st_size


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_where_data_is_sent_holds_only_if_it_is_given_again(has_checkpoint, capsys):
    theirs = dict(track=True, wandb_entity="them", wandb_project_name="theirs", ray_address="their-host:6379")
    edit(train("ga_eps", "run"), "args", **theirs)
    if not has_checkpoint:
        record = json.loads(Path("run/args.json").read_text())
        Path("run/args.json").write_text(json.dumps(record | {"args": record["args"] | theirs}))
        Path("run/checkpoint.pt").unlink()
    args = harness.resolve(load("ga_eps").Args(resume="run", wandb_entity="me"), "ga_eps")
    assert [getattr(args, name) for name in theirs] == [False, "me", None, None]
    assert "This run had --track, --wandb-project-name, --ray-address" in capsys.readouterr().err


def test_another_python_file_in_the_folder_is_not_taken_for_the_runs_script(shared, capsys):
    (shared / "plot.py").write_text("# mine\n")
    play("trpo", shared, episodes=1)
    assert "other code" not in capsys.readouterr().err


def test_a_backup_of_hard_links_does_not_change():
    train("ddpg_replay", "run", keep_checkpoints=True)
    before = files(shutil.copytree("run", "backup", copy_function=os.link))
    resume("ddpg_replay", "run/checkpoint_64.pt", total_timesteps=128)
    assert files("backup") == before


@pytest.mark.linux
def test_on_a_file_system_without_locks_it_trains_and_a_stale_marker_is_named(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert saved(train("trpo", "run"))["step"] == 96
    monkeypatch.setattr(filelock.FileLock, "acquire", Mock(side_effect=filelock.Timeout(".lock")))
    with pytest.raises(UsageError, match=r"if there is none, delete run/\.lock"):
        resume("trpo", "run")

"""A resume deletes nothing. Everything in a run folder survives, in place or as a copy."""

import contextlib
import csv
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    Crash,
    assert_same_run,
    at_step,
    crash,
    files,
    resume,
    saved,
    stored_run,
    table,
    train,
    undisturbed,
)

from common import harness

NAME, LOG = "ddpg_replay", Path("run/experiences_log.txt")


def killed(moment=75, folder="run", **flags):
    with pytest.raises(Crash):
        at_step(moment, crash)
        train(NAME, folder, **flags)


def everything(folder="run"):
    return b"\n".join(files(folder).values())


def test_a_kill_leaves_the_rows_after_the_checkpoint_beside_the_table():
    killed(100)
    assert table(LOG)["Step"][-1] > saved("run")["step"]
    os.truncate(LOG, LOG.stat().st_size - 70)  # as a kill tears the last row
    assert_same_run(resume(NAME, "run"), undisturbed(NAME))
    (rest,) = Path("run").glob("experiences_log.txt.*.old")
    assert rest.read_text().startswith("Epoch\tStep") and rest.read_text().count("\n") > 10


def test_a_copys_own_column_named_time_is_not_taken_for_a_repeat():
    for reading in (1.5, 2.5):
        with harness.Run(harness.RunArgs(resume="run", cuda=False, checkpoint_every=1), "test") as run:
            run.keep(harness.Sizes((1,), 1))
            if not run.resumed:
                run.write("mine.tsv", {"Time": 0.5}), run.advance(1, []), run.save_if_due()
            run.write("mine.tsv", {"Time": reading})
            if run.resumed:
                run.advance(1, []), run.save_if_due()
    assert table("run/mine.tsv")["Time"].tolist() == [0.5, 2.5] and b"Time\n1.5\n" in files("run").values()


EDITS = {
    "crlf": lambda content: content.replace(b"\n", b"\r\n"),
    "a column of notes": lambda content: content.replace(b"\n", b"\tnote\n"),
    "utf-16": lambda content: content.decode("latin-1").encode("utf-16"),
    "one digit": lambda content: content.replace(b"1", b"2", 1),
    "shortened": lambda content: content[: len(content) // 4],
    "appended": lambda content: content + b"my own remark\n",
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("release", [None, "9863890"])
def test_a_log_that_was_saved_in_between_keeps_every_row(edit, release):
    stored_run(NAME, "run", release) if release else killed()
    logs = [LOG, Path("run/episodes.tsv")]
    edited = [EDITS[edit](log.read_bytes()) for log in logs]
    for log, content in zip(logs, edited, strict=True):
        log.write_bytes(content)
    resume(NAME, "run", total_timesteps=128)
    assert all(line in everything() for content in edited for line in content.splitlines())
    assert table(LOG)["Step"][-1] == 127 and (np.diff(table(LOG)["Step"]) == 1).all()


def test_rows_that_cannot_be_played_again_survive_as_a_log_to_train_from():
    killed(100, env={"seeded": False})
    later = table(LOG)["o_1"][saved("run")["step"] :]
    resume(NAME, "run")
    (rest,) = Path("run").glob("experiences_log.txt.*.old")
    assert table(rest)["o_1"].tolist() == later.tolist() and len(later) > 10
    state = saved(train(NAME, "again", {"seeded": False}, prefill=str(rest), total_timesteps=20))["state"]
    assert state["buffer"]["added"] == len(later) + 20


def test_other_peoples_event_files_and_a_table_under_one_of_our_names_stay():
    killed(20)
    theirs = {"events.out.tfevents.1798186465.host.4242.0": b"a writer of my own", "critic_lp_log.txt": b"mine\n"}
    for name, content in theirs.items():
        Path("run", name).write_bytes(content)
    resume(NAME, "run")
    assert Path("run", next(iter(theirs))).exists() and set(theirs.values()) <= set(files("run").values())


@pytest.mark.parametrize("source", ["run", "run/checkpoint_32.pt"])
@pytest.mark.ci
def test_a_kill_at_any_write_of_a_resume_loses_nothing_that_anybody_made(source, monkeypatch):
    killed(100, "start", env={"seeded": False}, keep_checkpoints=True)
    chance, writes = random.Random(source), [0, 0]  # so far, and the one that is fatal

    def fatal(real):
        def call(*args, **kwargs):
            writes[0] += 1
            if writes[0] >= writes[1] > 0:
                raise Crash
            return real(*args, **kwargs)

        return call

    for owner, name in [(os, "truncate"), (os, "fsync"), (os, "replace"), (shutil, "copyfileobj")]:
        monkeypatch.setattr(owner, name, fatal(getattr(owner, name)))
    for number in range(1, 100):
        writes[1] = 0
        shutil.rmtree("run", ignore_errors=True), shutil.copytree("start", "run")
        texts = sorted(path for path in Path("run").iterdir() if path.suffix != ".pt" and path.name != ".lock")
        edited = chance.sample(texts, 3)
        for path in edited:
            path.write_bytes(EDITS[chance.choice(list(EDITS))](path.read_bytes()))
        Path("run/notes.txt").write_text("mine")
        made = {line for path in [LOG, Path("run/notes.txt"), *edited] for line in path.read_bytes().splitlines()}

        writes[:], finished = [0, number], False
        with contextlib.suppress(Crash):
            finished = resume(NAME, source, total_timesteps=68)
        writes[1] = 0
        resume(NAME, source, total_timesteps=68)
        found = everything()
        whole = [line for line in made if line in found]
        assert len(made) - len(whole) <= sum("events" in path.name for path in edited)  # whose cut need not end a line
        if finished or number > 16:  # from there on, it is training
            break
    assert number > 12


def write(*tables):
    with harness.Run(harness.RunArgs(run_dir="run", cuda=False), "test") as run:
        run.keep(harness.Sizes((1,), 1))
        for columns in tables:
            run.write("mine.tsv", columns)
    return Path("run/mine.tsv")


def test_writing_no_rows_writes_nothing():
    assert not write({"step": 1, "x": np.zeros((0, 3))}, {}, {"x": []}).exists()


@pytest.mark.parametrize("kind", ["U", "O", *"T" * hasattr(np.dtypes, "StringDType")])
def test_text_stays_in_its_cell(kind):
    texts = np.array(["a\tb", "c\r\nd", '"quoted', "=1+1", "-1.5", "März"], kind)
    with write({"a\tkey": texts, "n": np.arange(6)}).open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file, delimiter="\t")
    assert header == ["a\\tkey", "n"] and [number for _, number in rows] == list("012345")
    assert [text for text, _ in rows] == ["a\\tb", "c\\r\\nd", '"quoted', "'=1+1", "-1.5", "März"]

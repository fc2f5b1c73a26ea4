import json
from pathlib import Path

import numpy as np
import publish
import pytest
import race
import report
import speed
import sweep
from helpers import ENVIRON, ROOT, SHIPPED, assert_same_run, final_return, finish, launch, tiny, train, words

from common.harness.errors import TrainingError, UsageError


def test_a_sweep_survives_a_failure_resumes_and_skips(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", ENVIRON["PYTHONPATH"])
    flags = {k: v for k, v in tiny("ga_eps").items() if k not in ("env_id", "env_kwargs")}
    variants = ("bad=--num-parents 1", "good=")
    args = sweep.Args((ROOT / "ga_eps.py",), ("toy_envs:Toy-v0",), (4,), variants, " ".join(words(flags)), Path("out"))
    folder = sweep.plan(args)[1].folder
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # a broken run, with a checkpoint
        patch.setattr("common.harness.run.Run.evaluation_due", lambda run: 1 / (run.step < 60) and run.every(32))
        train("ga_eps", folder, seed=4)
    assert sweep.main(args) == 1
    out = capsys.readouterr().out
    assert "too few to breed" in out and "1 done, 0 already finished, 1 failed" in out
    assert "resumed at step 45" in Path(f"{folder}.log").read_text()
    assert_same_run(folder, train("ga_eps", "whole", seed=4))
    args.variants = ("good=",)
    assert sweep.main(args) == 0 and "0 done, 1 already finished" in capsys.readouterr().out
    args.variants = ("--no-kwng",)
    with pytest.raises(UsageError, match="NAME=FLAGS"):
        sweep.main(args)


def test_a_sweep_on_ray():
    pytest.importorskip("ray")
    Path("fake.py").write_text("import os, sys; os.makedirs(sys.argv[2])")
    flags = dict(scripts="fake.py", env_ids="E", seeds=1, out="out", ray_address="local")
    status, out, err = finish(launch(ROOT / "benchmarks/sweep.py", flags))
    assert status == 0 and "1 done" in out and Path("out/E__fake__default__1/sweep.json").exists(), err


def test_the_report_has_every_finished_seed_and_reads_its_own_data(capsys):
    pytest.importorskip("matplotlib")
    scores = [final_return(train("trpo", f"runs/{seed}", seed=seed)) for seed in (1, 2, 3)]
    with pytest.raises(TrainingError):
        train("trpo", "runs/broken", {"fault": "reward"}, seed=4)
    report.main([Path("runs")], Path("first"), ("losses/kl",))
    assert "Leaving out runs/broken" in capsys.readouterr().err
    scores = np.round(scores, 2)
    assert (
        f"| {scores.mean():.2f} ± {scores.std(ddof=1) / 3**0.5:.2f} | 1: {scores[0]:.2f}; 2:"
        in Path("first/table.md").read_text()
    )
    assert "--seed=2" in json.loads(Path("first/runs.jsonl").read_text().splitlines()[1])["command"]
    report.main([Path("first/runs.jsonl")], Path("second"), ("losses/kl",))
    for name in ("table.md", "steps.png", "seconds.png", "diagnostics.png"):
        assert Path("first", name).read_bytes() == Path("second", name).read_bytes()


def test_binning(monkeypatch):
    monkeypatch.setattr(report, "POINTS", 4)
    assert report.binned(np.array([[5, 1], [10, 3], [40, 7.0]]), 40) == [[7.5, 2], [40, 7]]


def test_the_race_ends_when_twenty_episodes_average_the_goal():
    returns = [9000] + [0] * 30 + [2000] * 20
    Path("episodes.tsv").write_text("header\n" + "".join(f"{n}\t0\t{value}\n" for n, value in enumerate(returns, 1)))
    assert race.arrival(Path("episodes.tsv")) == 31 + 15


def test_every_script_has_a_speed_row_and_the_docs_tables_are_the_datas():
    assert {row.script for _, rows in speed.GROUPS.values() for row in rows} == set(SHIPPED) == set(publish.SCRIPTS)
    for page, text in publish.pages().items():
        assert page.read_text(encoding="utf-8") == text, "run benchmarks/publish.py"

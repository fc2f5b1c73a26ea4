import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import gpu
import identity
import members
import numpy as np
import publish
import pytest
import race
import report
import speed
import sweep
from helpers import (
    ENVIRON,
    ROOT,
    SHIPPED,
    assert_same_run,
    at_step,
    files,
    final_return,
    finish,
    launch,
    load,
    resume,
    stored_run,
    tiny,
    train,
    words,
)

from common.harness.errors import TrainingError, UsageError
from common.harness.flags import parse


def test_a_sweep_survives_a_failure_resumes_and_skips(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", ENVIRON["PYTHONPATH"])
    flags = {k: v for k, v in tiny("ga_eps").items() if k not in ("env_id", "env_kwargs")}
    variants = ("bad=--num-parents 1", "good=")
    args = sweep.Args((ROOT / "ga_eps.py",), ("toy_envs:Toy-v0",), (4,), variants, " ".join(words(flags)), Path("out"))
    folder = sweep.plan(args)[1].folder
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # a broken run, with a checkpoint
        patch.setattr("common.harness.runs.run.Run.evaluation_due", lambda run: 1 / (run.step < 60) and run.every(32))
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


@pytest.mark.slow
def test_a_sweep_on_ray():
    pytest.importorskip("ray")
    Path("fake.py").write_text(
        "import os, sys; os.makedirs(sys.argv[2]); assert not os.environ['CUDA_VISIBLE_DEVICES']"
    )
    flags = dict(scripts="fake.py", env_ids="E", seeds=1, out="out", ray_address="local")
    status, out, err = finish(launch(ROOT / "benchmarks/sweep.py", flags))
    assert status == 0 and "1 done" in out and Path("out/E__fake__default__1/sweep.json").exists(), err


def test_on_a_cluster_a_run_reserves_its_share_of_the_gpus():
    def share(flags, **resources):
        return sweep._gpu_share(resources, sweep.Job(Path(), Path(), flags))

    assert [share([], CPU=16, GPU=2), share([], CPU=1, GPU=4), share([], CPU=8)] == [0.125, 1, 0]
    assert share(["--no-cuda"], CPU=16, GPU=2) == 0


@pytest.fixture
def swept(monkeypatch, capsys):
    """Sweeps `mine.py`, a copy of the GA, in this process. It returns the status and all that was printed."""
    shutil.copy(ROOT / "ga_eps.py", "mine.py")

    def call(command, **_):
        monkeypatch.setattr(sys, "argv", command[1:])
        module = sweep._load(Path(command[1]), Path(command[1]).read_text())
        module.train(parse(module.Args))

    def run(more="", variants=("default=",)):
        flags = {k: v for k, v in tiny("ga_eps").items() if k not in ("env_id", "env_kwargs")}
        flags = f"{' '.join(words(flags))} {more}"
        status = sweep.main(sweep.Args((Path("mine.py"),), ("toy_envs:Toy-v0",), (1,), variants, flags, Path("out")))
        return status, "".join(capsys.readouterr())

    monkeypatch.setattr(sweep, "subprocess", SimpleNamespace(call=call))
    return run


def test_a_sweep_reuses_only_the_same_code_and_flags_and_the_report_keeps_the_rest_apart(swept):
    assert "1 done" in swept("--mutation-std 0.5")[1]
    before = files("out/toy_envs_Toy-v0__mine__default__1")
    assert "0 done, 1 already finished" in swept("--mutation-std=5e-1 --crossover gene --eval-every 16")[1]
    assert "__v2" in swept()[1]  # a flag dropped
    assert "__v3" in swept("--mutation-std 0.5 --total-timesteps 60")[1]
    Path("mine.py").write_text(Path("mine.py").read_text().replace("CLIP = 5", "CLIP = 1"))
    assert "__v4: done" in swept("--mutation-std 0.5")[1]
    assert "0 done, 1 already finished" in swept("--mutation-std 0.5")[1]
    assert files("out/toy_envs_Toy-v0__mine__default__1") == before
    labels = report.grouped(report.read([Path("out")]))["toy_envs:Toy-v0"]
    assert len(labels) == 4 and len({label.rpartition("code ")[2] for label in labels}) == 2
    assert sum("--total-timesteps 60, --mutation-std 0.5, code" in label for label in labels) == 1


def test_a_sweep_names_the_cause_of_bad_flags(swept):
    status, printed = swept(variants=("typo=--mutation-sdt 1", "good="))
    assert status == 1 and "1 done, 0 already finished, 1 failed" in printed
    assert "--mutation-sdt" in printed and "─" not in printed
    with pytest.raises(UsageError, match="variant odd: No closing quotation"):
        swept(variants=("odd=--env-kwargs '{}",))


def test_a_released_sweep_folder_is_still_finished():
    folder = stored_run("trpo", "out/toy_envs_Toy-v0__trpo__default__1", "9863890")
    about = json.loads(Path(folder, "args.json").read_text())
    for path in (Path("trpo.py"), Path(folder, "trpo.py")):
        path.write_text((ROOT / "trpo.py").read_text())
    Path(folder, "sweep.json").write_text("[]")
    flags = shlex.join(identity.words_of(about["args"]))
    (job,) = sweep.plan(sweep.Args((Path("trpo.py"),), ("toy_envs:Toy-v0",), (1,), flags=flags, out=Path("out")))
    assert job.finished and report.read([Path("out")])[0]["score"] == final_return(folder)


def test_the_report_separates_unlike_runs_and_counts_each_once(capsys):
    train("trpo", "runs/a")
    train("trpo", "runs/b", seed=2, eval_every=16, vector="sync", gamma=0.99)
    train("trpo", "runs/c", seed=3, learning_rate=0.01)
    train("trpo", "runs/d", {"length": 3})
    Path("runs/other").mkdir()
    Path("runs/other/args.json").write_text("[1]")
    records = report.read([Path("runs")])
    assert "runs/other: its args.json is not a run's" in capsys.readouterr().err
    report.write(records, Path("new.jsonl"))
    report.write([{k: v for k, v in run.items() if k != "code"} for run in records], Path("released.jsonl"))
    lines = report.grouped(report.read([Path("released.jsonl"), Path("runs"), Path("new.jsonl"), Path("runs/a")]))
    rate = load("trpo").Args.learning_rate
    assert {label: [run["seed"] for run in runs] for label, runs in lines["toy_envs:Toy-v0"].items()} == {
        f"trpo.py, --env-kwargs {{}}, --learning-rate {rate}": [1, 2],
        "trpo.py, --env-kwargs {}, --learning-rate 0.01": [3],
        f'trpo.py, --env-kwargs {{"length": 3}}, --learning-rate {rate}': [1],
    }


def test_the_report_has_every_finished_seed_and_reads_its_own_data(capsys):
    pytest.importorskip("matplotlib")
    scores = [final_return(train("trpo", f"runs/{seed}", seed=seed)) for seed in (1, 2, 3)]
    with pytest.raises(TrainingError):
        train("trpo", "runs/broken", {"fault": "reward"}, seed=4)
    report.main([Path("runs")], Path("first"), ("losses/kl",))
    assert "Leaving out runs/broken" in capsys.readouterr().err
    mean, error, first = map(report.number, [np.mean(scores), np.std(scores, ddof=1) / 3**0.5, scores[0]])
    assert f"| {mean} ± {error} | 1: {first}; 2:" in Path("first/table.md").read_text()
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
    assert race.progress(Path(), race.HOPPER) == {"step": 31 + 15}


def test_the_off_policy_race_ends_at_the_first_whole_evaluation_that_reaches_the_goal():
    Path("eval.tsv").write_text("header\n5000\t4999.4\t9000\n10000\t-3\t0\n15000\t6000")
    assert race.progress(Path(), race.CHEETAH) == {"step": None, "best": 4999}
    Path("eval.tsv").write_text(Path("eval.tsv").read_text() + "\t0\n20000\t7000\t0\n")
    assert race.progress(Path(), race.CHEETAH) == {"step": 15000}


def test_a_racer_that_is_out_of_time_has_not_arrived(monkeypatch):
    monkeypatch.setitem(
        race.RACERS, "trpo.py", race.Racer("TRPO", track := race.HOPPER._replace(max_seconds=0.5), "trpo.py")
    )
    assert "| TRPO | not in 1 | no score yet |" in race.markdown({"trpo.py": [race.race("trpo.py", 1)]}, track)


def test_a_race_keeps_the_other_seeds_and_what_it_finished_before_an_interruption(monkeypatch):
    def finish_seed_two_only(racer, seed):
        if seed != 2:
            raise KeyboardInterrupt
        return {"seed": seed, "seconds": 7}

    out = Path("race.json")
    out.write_text(json.dumps({"sb3": [{"seed": seed, "seconds": 99} for seed in (1, 2, 3)]}))
    monkeypatch.setattr(race, "race", finish_seed_two_only)
    with pytest.raises(KeyboardInterrupt):
        race.main(("sb3", "sbx"), (2, 3), out)
    seconds = {racer: [run["seconds"] for run in runs] for racer, runs in json.loads(out.read_text()).items()}
    assert seconds == {"sb3": [99, 7, 99], "sbx": [7]}


def test_every_peer_of_a_speed_row_is_defined():
    rows = [row for _, rows in speed.GROUPS.values() for row in rows]
    peers = {peer.replace("SBX", "SB3") for row in rows for peer in row.peers} - {row.name for row in rows}
    assert peers - {"no policy", "SB3 evaluate_policy", "SB3 predict"} == set(members.PEERS)


def test_every_script_has_a_speed_row_and_the_docs_tables_are_the_datas():
    assert {row.script for _, rows in speed.GROUPS.values() for row in rows} >= set(SHIPPED) == set(publish.SCRIPTS)
    for page, text in publish.pages().items():
        assert page.read_text(encoding="utf-8") == text, "run benchmarks/publish.py"


def test_the_report_keeps_small_scores_and_tells_an_extended_run_from_a_straight_one():
    train("ppo_kl", "runs/straight", {"reward": 2e-4})
    resume("ppo_kl", train("ppo_kl", "runs/extended", {"reward": 2e-4}, total_timesteps=32), total_timesteps=96)
    records = report.read([Path("runs")])
    assert set(report.grouped(records)["toy_envs:Toy-v0"]) == {"ppo_kl.py", "ppo_kl.py, a budget of 32 until step 32"}
    assert all(f"| 1: 0.001{mark} | 0.001 |" in report.table(records) for mark in ("", " (resumed)"))


def test_a_sweep_starts_anew_when_its_source_has_changed(swept):
    train("ga_eps", "source")
    assert "1 done" in swept("--init-from source")[1] and "1 already finished" in swept("--init-from source")[1]
    resume("ga_eps", "source", total_timesteps=128)
    assert "__v2: done" in swept("--init-from source")[1]
    labels = report.grouped(report.read([Path("out")]))["toy_envs:Toy-v0"]
    assert len(labels) == 2 and all("--init-from content" in label for label in labels)


def test_runs_from_other_logs_under_one_name_are_told_apart():
    for seed in (1, 2):
        shutil.copy(train("ddpg_replay", f"source{seed}", seed=seed, total_timesteps=20) / "experiences_log.txt", "log")
        train("ddpg_replay", f"runs/{seed}", prefill="log", total_timesteps=4)
    assert len(report.read([Path("runs")])) == 2


@pytest.mark.slow
def test_the_gpu_benchmark_runs_its_cpu_rows(monkeypatch):
    on_a_gpu = [label for label in gpu.entrants(gpu.USUAL, "cuda") if ".py" in label]
    assert len(on_a_gpu) == 5 * 4 + 3
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "psutil", None)  # the benchmark needs no extra
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "")  # so that it is put back
    flags = "--no-compile --no-cuda --threads 1 --episodes 1 --max-episode-steps 5 --total-timesteps 2048"
    gpu.main(("ddpg_replay.py",), 0.02, flags, Path("results.json"))
    results = json.loads(Path("results.json").read_text())
    assert results["ddpg_replay.py, on the CPU, steps/s"] > 0 and not any("stopped" in str(r) for r in results.values())
    assert "status 0" in results["The README's command"] and "Final return" in results["The README's command"]


def test_runs_with_other_results_are_never_repeats(monkeypatch):
    train("ppo_kwng", "runs/before")
    with monkeypatch.context() as patch:
        patch.setattr(load("ppo_kwng"), "embed", lambda mean, std, values, noise, obs: mean)
        train("ppo_kwng", "runs/replaced"), train("ppo_kwng", "runs/replaced_2", seed=2)
    monkeypatch.setattr("common.stats.unit", lambda var: 2 + 0 * var)
    train("ppo_kwng", "runs/with_other_imports")
    experiments = report.grouped(report.read([Path("runs")]))["toy_envs:Toy-v0"]
    assert {label[:18]: len(runs) for label, runs in experiments.items()} == {
        "ppo_kwng.py": 1,
        "ppo_kwng.py, embed": 2,
        "ppo_kwng.py, take ": 1,
    }


def test_the_report_marks_a_resumed_seed():
    train("trpo", "runs/1")
    with pytest.raises(ZeroDivisionError):
        at_step(70, lambda: 1 / 0)
        train("trpo", "runs/2", seed=2)
    resume("trpo", "runs/2")
    assert re.search(r"\| 1: [-\d.]+; 2: [-\d.]+ \(resumed\) \|", report.table(report.read([Path("runs")])))


@pytest.mark.parametrize(("name", "shown"), [("fee_$5_vs_$10", r"fee\_\$5_vs\_\$10"), ("a|*b*\nc", r"a\|\*b\*\\nc")])
def test_an_experiments_name_stays_text_in_the_report(name, shown):
    pytest.importorskip("matplotlib")
    train("trpo", "runs/named", exp_name=name), train("trpo", "runs/plain")
    report.main([Path("runs")], Path("out"), baseline="default")
    for page, count in [("table.md", 4), ("comparison.md", 3)]:
        text = Path("out", page).read_text()
        assert f"| trpo.py, {shown} |" in text and len(text.splitlines()) == count

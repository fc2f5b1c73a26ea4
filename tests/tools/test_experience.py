"""What the two off-policy scripts share: the buffer, action bounds, the log, and reading it back."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import WITH_UNITS, files, load, play, raw_rows, resume, saved, spy, table, train

from common.harness.envs.spaces import Sizes
from common.harness.errors import UsageError
from common.harness.tools.experience import read_experiences

each_script = pytest.mark.parametrize("name", WITH_UNITS)
SIZES, WIDTHS = Sizes((2,), 1, low=(-1,), high=(1,)), {"o": 2, "a": 1, "r": 1, "o2": 2, "d": 1}
LOG = """Epoch Step o_0 o_1 a_0 r o2_0 o2_1 d Time
0 0 0.5 -1.25 0.125 1234.5 1e-05 2 0 0.1
0 1 1e-05 2 -1 -3 7 8 1 0.2
""".replace(" ", "\t")
ROWS = np.float32([[0.5, -1.25, 0.125, 1234.5, 1e-5, 2, 0], [1e-5, 2, -1, -3, 7, 8, 1]])


def read(content, name="log.txt"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return np.float32(
        np.vstack([np.hstack(list(block.values())) for block in read_experiences(name, WIDTHS, SIZES, "Env-v0")])
    )


def each_line(change, text=LOG):
    return "".join(change(number, line) + "\n" for number, line in enumerate(text.splitlines()))


SAME = {
    "as written": LOG,
    "commas": LOG.replace("\t", ","),
    "semicolons": LOG.replace("\t", "; "),
    "windows": ("\ufeff" + LOG.replace("\n", "\r\n")),
    "index column": each_line(lambda n, line: f"{n - 1 if n else ''}\t{line}"),
    "title and blank lines": "My run, März\n\n".encode("cp1252") + LOG.replace("\n", "\n\t\t\n\n").encode(),
    "booleans": LOG.replace("\t0\t0.1", "\tFalse\t0.1").replace("\t1\t0.2", "\tTRUE\t0.2"),
    "np.savetxt": "# " + each_line(lambda n, line: " ".join(line.split("\t")[2:])),
    "np.savetxt with commas": "# " + each_line(lambda n, line: ",".join(line.split("\t")[2:])),
    "upper case": LOG.upper(),
    "quoted": each_line(lambda n, line: ",".join(f'"{cell}"' for cell in line.split("\t"))),
    "reordered": each_line(lambda n, line: "\t".join(line.split("\t")[::-1])),
    "no last newline": LOG.rstrip(),
    "r last, and no newline": each_line(lambda n, line: "\t".join(np.roll(line.split("\t"), 4))).rstrip(),
    "torn last line": LOG + "0\t2\t0.5\t0.",
    "repeated header": each_line(lambda n, line: line + ("\n" + LOG.splitlines()[0]) * (n == 1)),
}
REFUSED = {
    "line 2 passes the limit of 1,000,350 characters": LOG.replace("0.125", "0" * 1_000_400),
    "line 2, column o_0: '0,5'.*decimal points": LOG.replace("\t", ";").replace(".", ","),
    "line 3, column r: nan": LOG.replace("\t-3\t", "\t\t"),
    "line 3, column o2_0: inf": LOG.replace("\t7\t", "\t1e39\t"),
    "line 3, column a_0: -2.0 is not inside the bounds": LOG.replace("\t-1\t", "\t-2\t"),
    "line 3, column d: 2.0": LOG.replace("\t1\t0.2", "\t2\t0.2"),
    "line 2 has 9 cells": LOG.replace("\t0.125", ""),
    "line 2 has 11 cells": LOG.replace("\t", ",").replace("1234.5", "1,234.5"),
    "column r is missing": LOG.replace("\tr\t", "\treward\t"),
    "column o_2 is one too many": LOG.replace("Time", "o_2"),
    "column r twice": LOG.replace("Time", "R"),
    "no transitions": LOG.splitlines()[0] + "\n",
    "no header": "PK\x03\x04",
    "If it is UTF-16, save it as UTF-8": LOG.encode("utf-16"),
    "if it is gzip, end its name with .gz": gzip.compress(LOG.encode()),
}


@pytest.mark.parametrize("form", SAME)
def test_other_ways_of_saving_give_the_same_rows(form, capsys):
    np.testing.assert_array_equal(read(SAME[form]), ROWS)
    assert ("cut short" in capsys.readouterr().err) == (form == "torn last line")


def test_a_log_that_is_named_as_compressed_loads_unless_it_is_cut_short():
    packed = gzip.compress(SAME["windows"].encode())
    np.testing.assert_array_equal(read(packed, "log.txt.gz"), ROWS)
    with pytest.raises(UsageError, match="end-of-stream"):
        read(packed[:-9], "log.txt.gz")


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_is_named(cause):
    with pytest.raises(UsageError, match=cause):
        read(REFUSED[cause])


@each_script
@pytest.mark.parametrize("env", [{"act": 3, "end": "truncated", "offset": 1e-3}, {"act": "float64"}], ids=str)
def test_a_log_loads_back_into_the_same_buffer(name, env, monkeypatch):
    first = saved(train(name, "first", env))["state"]["buffer"]  # 96 transitions, so its 51 rows have wrapped
    updates = spy(monkeypatch, load(name), "learn")
    second = saved(train(name, "second", env, prefill="first/experiences_log.txt", total_timesteps=4))["state"][
        "buffer"
    ]
    untouched = [row for row in range(51) if row not in range(96 % 51, 100 % 51)]
    np.testing.assert_array_equal(second["rows"][untouched], first["rows"][untouched])
    assert second["added"] == 100 and len(updates) == 1  # the warm-up counts as done
    Path("first/experiences_log.txt").unlink()
    assert saved(resume(name, "second", total_timesteps=8))["state"]["buffer"]["added"] == 104


def test_each_script_reads_the_others_log():
    for name, other in [WITH_UNITS, WITH_UNITS[::-1]]:
        log = train(other, other) / "experiences_log.txt"
        assert saved(train(name, f"from_{other}", prefill=str(log)))["state"]["buffer"]["added"] == 192
    for source in WITH_UNITS:  # TD3 has no heads, and DDPG's uniform warm-up has none either
        with pytest.raises(UsageError, match="a_mu_0"):
            train("ddpg_replay", "run", critic_input="distribution", prefill=f"{source}/experiences_log.txt")


@each_script
def test_a_log_from_another_environment_is_refused(name):
    before = files(train(name, "first"))
    with pytest.raises(UsageError, match="run on toy_envs:Toy-v0, not toy_envs:space/Toy-v0"):
        train(name, "second", env_id="toy_envs:space/Toy-v0", prefill="first/experiences_log.txt")
    with pytest.raises(UsageError, match="--env-kwargs {}, not .*reward"):
        train(name, "second", {"reward": 3}, prefill="first/experiences_log.txt")
    with pytest.raises(UsageError, match="a_2 is missing.*another environment"):
        train(name, "second", {"act": 3}, prefill=shutil.copy("first/experiences_log.txt", "log.txt"))
    assert files("first") == before and not Path("second").exists()


@each_script
def test_a_deleted_log_does_not_stop_a_resume(name):
    (train(name, "run") / "experiences_log.txt").unlink()
    assert table(resume(name, "run", total_timesteps=100) / "experiences_log.txt")["Step"].tolist() == [96, 97, 98, 99]


@each_script
def test_the_buffer_wraps_and_saves_only_what_is_filled(name):
    buffer = load(name).ReplayBuffer(7, {"o": 1}, torch.device("cpu"))
    for start in range(0, 12, 3):
        buffer.add({"o": np.arange(start, start + 3)})
    assert buffer.rows.flatten().tolist() == [7, 8, 9, 10, 11, 5, 6]
    buffer.add({"o": np.arange(12, 30)})
    assert buffer.rows.flatten().tolist() == [28, 29, 23, 24, 25, 26, 27]
    assert (train(name, "run", buffer_size=1_000_000) / "checkpoint.pt").stat().st_size < 200_000


@each_script
@pytest.mark.parametrize("num_envs", [3, 8])
def test_updates_per_step_do_not_depend_on_num_envs(name, num_envs, monkeypatch):
    updates = spy(monkeypatch, load(name), "learn")
    train(name, "run", num_envs=num_envs)
    assert len(updates) == (96 - 16) / 4


@each_script
def test_each_dimension_has_its_own_bounds_and_its_own_noise(name):
    script = load(name)
    flags = {"exploration": "gaussian", "hidden_size": 8, "norm_obs": False}
    agent = script.Agent(Sizes((3,), 2, low=(-1, 10), high=(1, 20)), script.Args(**flags))
    assert agent.bounds.to_unit(torch.tensor([[-1.0, 20], [0, 10]])).tolist() == [[-1, 1], [0, -1]]
    np.testing.assert_allclose(agent.act(np.zeros((5000, 3)), stochastic=True).std(0), [0.1, 0.5], rtol=0.05)
    actions = agent.act(1e4 * np.random.default_rng(0).normal(size=(5000, 3)))
    assert (actions.min(0).tolist(), actions.max(0).tolist()) == ([-1, 10], [1, 20])


@each_script
def test_prefill_from_saved_trajectories(name):
    play(name, train(name, "source", {"act": "matrix"}), episodes=3, save_trajectories="played.npz")
    data = dict(np.load("played.npz"))
    rows = raw_rows(train(name, "run", {"act": "matrix"}, prefill="played.npz", total_timesteps=16))
    first = np.column_stack([data["observations"], data["actions"].reshape(15, 4)])
    last = np.column_stack([data["rewards"], data["next_observations"], data["terminated"]])
    np.testing.assert_allclose(rows[:15, :7], first, atol=1e-6)
    np.testing.assert_allclose(rows[:15, -5:], last, atol=1e-6)
    with pytest.raises(UsageError, match=r"`actions` has shape \(15, 2, 2\), and this run needs \(15, 2\)"):
        train(name, "other", prefill="played.npz")
    data["rewards"][3] = np.nan
    np.savez("played.npz", **data)
    with pytest.raises(UsageError, match="row 3 of `rewards`: nan"):
        train(name, "other", {"act": "matrix"}, prefill="played.npz")

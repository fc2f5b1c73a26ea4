"""An environment that fails takes no whole iteration with it, and a copy's state is not silently reset."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    WITH_UNITS,
    assert_same_run,
    at_step,
    each_script,
    finish,
    launch,
    resume,
    saved,
    table,
    tiny,
    train,
    undisturbed,
    wait_for,
)

from common import harness


@each_script
def test_when_an_environment_raises_the_last_whole_iteration_is_saved_and_the_resume_is_exact(name):
    flags = dict(log_every=16) if name in WITH_UNITS else {}  # a resume knows no loss from before it
    with pytest.raises(ZeroDivisionError):
        at_step(66, lambda: 1 / 0)  # of which an evaluation took ten
        train(name, "run", checkpoint_every=0, **flags)
    assert 56 - 16 < saved("run")["step"] < 56
    assert_same_run(resume(name, "run"), train(name, "whole", **flags) if flags else undisturbed(name))


def test_a_rig_that_drops_its_link_loses_no_transition(monkeypatch):
    monkeypatch.setenv("RIG_FAILS_AT", "61")
    with pytest.raises(ConnectionError, match="dropped its link"):
        train("ddpg_replay", "run", env_id="case_envs:Rig-v0", num_envs=1, episodes=0)
    before = table("run/experiences_log.txt")["o_0"]
    assert len(before) == saved("run")["state"]["buffer"]["added"] == 60
    assert table(resume("ddpg_replay", "run") / "experiences_log.txt")["o_0"][:60].tolist() == before.tolist()


@pytest.mark.linux
def test_ctrl_c_that_also_ends_the_simulator_saves():
    flags = dict(env_id="case_envs:Piped-v0", total_timesteps=1e6, num_steps=200, checkpoint_every=0, episodes=0)
    process = launch("trpo", tiny("trpo", run_dir="run", **flags))
    wait_for(lambda: Path("run/episodes.tsv").exists() and Path("run/episodes.tsv").stat().st_size > 100, process)
    os.killpg(process.pid, signal.SIGINT)
    status, _, err = finish(process)
    assert (status, "Traceback" in err) in [(1, True), (130, False)]  # the second, if it came between two rollouts
    assert saved("run")["step"] >= table("run/episodes.tsv")["step"][-1] > 0


def test_a_diverged_policy_does_not_replace_the_last_checkpoint(monkeypatch):
    stretch, calls = harness.Sizes.stretch, iter(range(99))
    monkeypatch.setattr(harness.Sizes, "stretch", lambda *args: stretch(*args) + (np.nan if next(calls) == 26 else 0))
    with pytest.raises(harness.TrainingError, match="diverged"):
        train("trpo", "run", episodes=0)
    assert saved("run")["step"] == 32


class Prioritized:
    def __init__(self):
        self.rows, self.priorities, self.visits = torch.zeros(9), torch.ones(9), np.zeros(9)

    def state_dict(self):
        return {"filled": self.rows[:4]}

    def load_state_dict(self, state):
        self.rows[:4] = state["filled"]


def test_what_no_state_dict_has_is_saved_and_named(capsys):
    for session in (1, 2):
        agent, buffer, log_alpha = (
            torch.nn.Sequential(torch.nn.Linear(1, 1)),
            Prioritized(),
            torch.zeros((), requires_grad=True),
        )
        agent[0].average, optimizer = torch.zeros(2), torch.optim.Adam([*agent.parameters(), log_alpha], 1.0)
        with harness.Run(harness.RunArgs(resume="run", cuda=False, checkpoint_every=1), "test") as run:
            run.keep(harness.Sizes((1,), 1), agent=agent, buffer=buffer, optimizer=optimizer)
            (-log_alpha).backward(), optimizer.step()
            buffer.priorities += 1
            buffer.visits, agent[0].average = buffer.visits + 1, agent[0].average + 1
            run.advance(1, []), run.save_if_due()
        found = [log_alpha.item(), buffer.priorities[8] - 1, buffer.visits[8], agent[0].average[1]]
        assert found == pytest.approx([session] * 4)
    assert (
        "saving agent.0.average, buffer.priorities, buffer.visits, optimizer.params[2], which"
        in capsys.readouterr().err
    )


@each_script
def test_our_own_scripts_leave_nothing_loose(name):
    assert "_loose" not in saved(undisturbed(name))["state"]

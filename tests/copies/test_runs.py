"""Does it keep the promises of a run? What is stopped, loaded, exported or compiled must be what was trained."""

import copy
import signal
from contextlib import nullcontext

import numpy as np
import probes
import pytest
import torch
from helpers import at_step, saved, table
from subject import TINY, fail
from torch.utils._pytree import keystr, tree_leaves_with_path

from common.harness import UsageError


def differences(first, second, atol=0):
    """The names of what differs between two states."""
    ours, theirs = ({keystr(path): leaf for path, leaf in tree_leaves_with_path(state)} for state in (first, second))

    def same(a, b):
        if not (torch.is_tensor(a) and torch.is_tensor(b)):
            return type(a) is type(b) and (a == b or a != a)
        return a.shape == b.shape and a.double().allclose(b.double(), rtol=atol, atol=atol, equal_nan=True)

    return [name.replace("']['", ".").strip("[']") for name in ours if not same(ours[name], theirs.get(name))]


def broken_twice(subject, how, raises):
    """The last state of a run in which a step of the environment twice calls `how`."""
    flags = subject.flags("Mixed", subject.discrete, TINY)
    for stop_after in (56, 37, None):
        at_step(stop_after, how)
        module = subject.load()
        with subject.explained(), pytest.raises(raises) if stop_after else nullcontext():
            module.train(module.Args(**flags | {"resume": flags["run_dir"]}))
    return saved(flags["run_dir"])["state"]


def test_a_stopped_and_resumed_run_is_the_unbroken_one(subject):
    whole = saved(subject.train())["state"]
    if unlike := differences(whole, broken_twice(subject, lambda: signal.raise_signal(signal.SIGINT), SystemExit)):
        if differences(whole, saved(subject.train())["state"]):
            fail("Two runs with the same seed differ. Look for a random generator that has no seed, or for the time.")
        fail(
            f"A run that was stopped and resumed ends with another `{unlike[0]}` than an unbroken one. Look for what"
            " changes in training and is not given to `run.keep`: an optimizer, a network, or a plain number or list,"
            " which is saved only in a `state_dict`."
        )
    if unlike := differences(whole, broken_twice(subject, lambda: 1 / 0, ZeroDivisionError)):
        fail(
            f"After an exception in the environment, a resumed run ends with another `{unlike[0]}`. Look for what an"
            " iteration changes before `envs.step`, such as noise that advances. A resume repeats that: move it after."
        )


def test_act_is_a_function_of_the_observation(subject):
    folder = subject.train(episodes=4)
    agent, env = subject.agent(folder), probes.Mixed(subject.discrete)
    obs = np.array([env.reset(seed=seed)[0] for seed in range(7)])
    before = copy.deepcopy(agent.state_dict())
    with subject.explained():
        batch, again, alone = agent.act(obs), agent.act(obs), [agent.act(row) for row in obs]
    if unlike := differences(before, agent.state_dict()):
        fail(
            f"`act` changes the agent's `{unlike[0]}`, so an evaluation changes the training. Only training may learn."
        )
    if not np.array_equal(batch, again):
        fail(
            "`act` answers the same observation differently. Without `stochastic` it must add no noise and no dropout."
        )
    if not np.allclose(batch, alone, atol=1e-4):
        fail("An action depends on the other rows of its batch. Look for a mean, a sum or a norm over the wrong axis.")


def test_the_saved_agent_plays_to_the_final_score(subject):
    if not hasattr(module := subject.load(), "play"):
        pytest.skip("the script has no `play`")
    folder = subject.train(episodes=4)
    with subject.explained():
        played = np.mean(module.play(module.Args(play=str(folder), episodes=4, cuda=False)))
    if not np.allclose(played, final := table(folder / "eval.tsv")["mean_return"][-1:], atol=1e-5):
        fail(
            f"The saved agent scores {played:.3f}, but the run's last evaluation had {final[0]:.3f}. Look for something"
            " that `act` uses and that is not in the agent's `state_dict`, and at what `end_iteration` is given."
        )


def test_the_exported_policy_is_act(subject):
    folder, module = subject.train(), subject.load()
    if not (hasattr(module, "play") and hasattr(subject.agent(folder), "for_export")):
        pytest.skip("the script has no `play` or no `for_export`")
    refusal = None
    with subject.explained():
        try:
            module.play(module.Args(play=str(folder), export="policy.pt2"))
        except UsageError as error:
            refusal = f"--export refuses it: {error}."
    if refusal:
        fail(refusal)


@pytest.mark.slow
@pytest.mark.compiled
def test_a_compiled_run_is_the_eager_one(subject):
    flags = dict(learning_rate=1e-3, total_timesteps=72)
    eager, compiled = (saved(subject.train(compile=on, **flags))["state"]["agent"] for on in (False, True))
    if unlike := differences(eager, compiled, atol=5e-4):
        fail(
            f"With --compile, the run ends with another `{unlike[0]}`. Look in the functions that are marked"
            " `compilable` for random numbers that are not torch's, and compare with --no-compile."
        )

"""Do the gradients go where they should? A tiny run is watched from outside, and repeated with other flags."""

import re

import numpy as np
import probes
import pytest
import torch
from helpers import saved
from subject import fail
from torch.nn.utils import parameters_to_vector
from watching import refuse_broadcasts, watched


def test_no_operation_broadcasts_a_column_against_a_row(subject):
    refuse_broadcasts(subject)


def test_every_weight_learns(subject):
    watcher = watched(subject)
    if forgotten := [weight for weight in watcher.still() if weight not in watcher.stepped]:
        fail(
            f"A loss depends on {watcher.name(forgotten)}, but no optimizer steps them. Look at what each optimizer"
            " is given, and at whether its `step` is called. A network that is meant to be fixed needs"
            " `requires_grad_(False)`."
        )
    if still := watcher.still():
        fail(
            f"An optimizer holds {watcher.name(still)}, but they never move. Look for a `detach` or a `no_grad` on"
            " the way to the loss, a term that the loss lacks, or a `zero_grad` between `backward` and `step`."
            " A network that is meant to be fixed needs `requires_grad_(False)`."
        )


def test_no_gradient_is_used_twice(subject):
    for line, weight in watched(subject).stale.items():
        fail(
            f"The gradient of {watched(subject).name([weight])} still holds that of the step before."
            f" Call this optimizer's `zero_grad` before `backward`.\nLook at {subject.line(line)}"
        )


# Two values of each usual flag, so far apart that even a tiny run must tell them apart
FLAGS = dict(learning_rate=(0.02, 0.003), gamma=(0.9, 0.3), gae_lambda=(0.9, 0.1), clip_coef=(0.9, 1e-3))
FLAGS |= dict(ent_coef=(0, 0.5), max_grad_norm=(100, 1e-4), update_epochs=(2, 3), tau=(0.3, 0.01))
FLAGS |= dict(policy_noise=(0.6, 0), noise_clip=(0.9, 1e-3), exploration_noise=(0.5, 0.01), policy_frequency=(2, 3))


def weights_of(folder):
    return torch.cat([part.flatten() for part in saved(folder)["state"]["agent"].values() if torch.is_tensor(part)])


@pytest.mark.ci
def test_every_usual_flag_that_it_reads_has_an_effect(subject, capsys):
    source = subject.path.read_text(encoding="utf-8", errors="replace")
    first = {name: values[0] for name, values in FLAGS.items() if name in subject.defaults and f"args.{name}" in source}
    usual = weights_of(subject.train(**first))
    for name in first:
        flag = f"--{name.replace('_', '-')}"
        same = weights_of(subject.train(**first | {name: FLAGS[name][1]})).equal(usual)
        if same and f"{flag} has no effect" not in capsys.readouterr().err:
            fail(
                f"With {flag} {FLAGS[name][0]} and {FLAGS[name][1]}, training ends on the same weights. Look at where"
                f" `args.{name}` is used: its result is thrown away, or it comes too late to count."
            )


def need(subject, flag):
    if flag not in subject.defaults or f"args.{flag}" not in subject.path.read_text("utf-8", errors="replace"):
        pytest.skip(f"this check is for algorithms that have --{flag.replace('_', '-')}")


def leans(subject, folder):
    """200 sampled actions in the one state of `Pays`."""
    probe, agent = probes.Pays(subject.discrete), subject.agent(folder)
    with subject.explained():
        return np.array([probe.lean(action) for action in agent.act(np.tile(probe.look(0), (200, 1)), True)])


def test_the_entropy_bonus_widens_the_policy(subject):
    need(subject, "ent_coef")
    flags = dict(ent_coef=1e4, kwng=False)  # so that nothing but the entropy moves the policy
    before, after = (
        leans(subject, subject.train("Pays", learning_rate=rate, **flags)).std(0) for rate in (1e-12, 0.05)
    )
    if after.mean() < 0.8 * before.mean():
        fail("A large --ent-coef makes the policy's actions vary less. Look at the entropy's sign in the loss.")


def test_clipping_holds_the_policy_back(subject):
    need(subject, "clip_coef")
    flags = dict(total_timesteps=96, num_steps=32, num_minibatches=1, update_epochs=60, learning_rate=2e-3, ent_coef=0)
    flags |= dict(kl_penalty=False, wasserstein="off")
    tight, loose = (leans(subject, subject.train("Pays", clip_coef=c, **flags))[:, 0].mean() for c in (0.05, 100))
    if abs(tight) > max(0.2, 0.7 * loose):  # something else may hold both back
        fail(
            "With --clip-coef 0.05, one rollout moves the policy nearly as far as without clipping. Look at the minimum"
            " of the two surrogates, at what is clipped, and at whether the old probabilities stay fixed."
        )


def test_a_small_tau_makes_the_target_slow(subject):
    need(subject, "tau")
    lags = []
    for tau in (1e-3, 0.9):
        folder = subject.train(tau=tau)
        live, state = dict(subject.agent(folder).named_parameters()), saved(folder)["state"]
        if not (shared := sorted(live.keys() & state.get("target", {}).keys())):
            pytest.skip("the script keeps no copy of its agent as `target`")
        lags.append(parameters_to_vector(live[name] - state["target"][name] for name in shared).norm())
    if lags[0] <= lags[1]:
        fail("The targets lag less with --tau 0.001 than with 0.9. Look at which side τ weights, and which moves.")


def test_every_target_network_is_used_and_follows(subject):
    need(subject, "tau")
    watcher = watched(subject)
    named = {name: weight for weight, name in watcher.names.items()}
    targets = {name: weight for name, weight in named.items() if name.startswith("target.")}
    for name, weight in targets.items():
        live = named.get(name.replace("target.", "agent.", 1))
        if weight in watcher.read and live in watcher.stepped and weight.equal(watcher.first_values[live]):
            fail(
                f"`{name}` is used, but never follows the live network. Look at which networks the soft update covers."
            )
        twin = targets.get(re.sub(r"\.[1-9](?=\.\d+\.)", ".0", name, count=1))
        if weight not in watcher.read and twin in watcher.read:
            fail(
                f"Nothing uses `{name}`, although its twin is used. Look for an index that was copied and not changed."
            )


@pytest.mark.ci
def test_training_explores_around_the_policy(subject):
    probes.Pays.seen.clear()
    agent, probe = subject.agent(subject.train("Pays", learning_rate=1e-12, total_timesteps=360)), probes.Pays()
    taken = np.array(probes.Pays.seen[-200:])
    if taken.std(0).min() < 1e-4:
        fail(
            "After the warm-up, training always takes the same action in the same state. Look at where noise is added."
        )
    if "learning_rate" in subject.defaults and not subject.discrete:
        above = (taken > probe.lean(agent.act(probe.look(0)))).mean(0)
        if above.min() < 0.02 or above.max() > 0.98:
            fail("Training's actions all lie on one side of `act`'s. Look for `rand` where `randn` belongs.")

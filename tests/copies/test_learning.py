"""Does it learn? Each probe needs one more part of the algorithm than those before it."""

import inspect

import probes
import pytest
from subject import fail

NEED_A_CRITIC = (probes.Discount, probes.TimeLimit, probes.LastObservation)
SIZES = dict(hidden_size=32, learning_rate=5e-3, tau=0.1, max_kl=0.03)
ROLLOUTS = dict(total_timesteps=4096, num_envs=16, num_steps=16, num_minibatches=2, update_epochs=4, kwng_basis=16)
REPLAY = dict(total_timesteps=800, num_envs=4, learning_starts=400, batch_size=64)
OTHERS = dict(total_timesteps=6000, num_envs=16, num_children=16, child_episodes=3, leader_episodes=3)


def learns(subject, probe, discrete, seed=1):
    """A copy that learns slowly gets a second chance: a lower learning rate, and four times the steps."""
    kind = REPLAY if "learning_starts" in subject.defaults else ROLLOUTS if "num_steps" in subject.defaults else OTHERS
    flags = SIZES | kind | dict(gamma=probe.GAMMA, seed=seed)
    patient = dict(total_timesteps=4 * flags["total_timesteps"], learning_rate=1.5e-3)
    for more in ({}, patient):
        agent = subject.agent(subject.train(probe.__name__, discrete=discrete, **flags | more))
        with subject.explained():
            if probe(discrete).passes(agent.act):
                return True
    return False


def applies(subject, probe):
    return probe not in NEED_A_CRITIC or ("gamma" in subject.defaults and subject.defaults.get("critic", True))


@pytest.mark.parametrize(
    "probe",
    [pytest.param(probe, marks=() if probe is probes.Follows else pytest.mark.ci) for probe in probes.PROBES],
    ids=lambda probe: probe.__name__,
)
def test_it_learns(subject, probe):
    if not applies(subject, probe):
        pytest.skip("the script has no --gamma, or no critic, so it does not value states")
    if not learns(subject, probe, subject.discrete):
        fail(" ".join(inspect.getdoc(probe).split()))

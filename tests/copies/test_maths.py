"""Is it still the original's algorithm? The copy's `ALGORITHM` says which. No failure shows the answer's code."""

import lockstep
import numpy as np
import pytest
import torch
from helpers import SCRIPTS, path_of, saved, table
from subject import Subject, fail
from terms import TERMS
from watching import refuse_broadcasts

pytestmark = pytest.mark.maths
# Steps so large that every clip and bound comes into play, and no two flags with the same value
STRAINED = dict(learning_rate=0.02, gamma=0.8, gae_lambda=0.6, clip_coef=0.1, vf_coef=0.7, ent_coef=0.05, tau=0.15)
STRAINED |= dict(max_grad_norm=0.4, policy_noise=0.5, noise_clip=0.3, exploration_noise=0.45, policy_frequency=3)
STRAINED |= dict(buffer_size=56, total_timesteps=96, episodes=3)


@pytest.fixture
def original(subject):
    if (name := getattr(subject.load(), "ALGORITHM", None)) not in SCRIPTS:
        fail(f"ALGORITHM is {name!r}, so there is no original to compare with. Ours are {', '.join(SCRIPTS)}.")
    return Subject(path_of(name))


def test_each_term_has_its_value(subject, original):
    script, wrong = subject.load(), []
    for function, term, compute, right in TERMS[original.path.stem]:
        torch.manual_seed(0)
        with subject.explained():
            found = torch.as_tensor(compute(script)).double().numpy(force=True)
        if found.shape != np.shape(right) or not np.allclose(found, right, atol=1e-4):
            wrong.append(
                f"In `{function}`, check {term}: what it returns {lockstep.in_words(found, np.array(right, float))}."
            )
    if wrong:
        fail(
            "\n".join(wrong) + "\nOne mistake can spoil several terms, so mend the first one first." * (len(wrong) > 1)
        )


def test_a_whole_run_is_the_originals(subject, original):
    if subject.path == original.path:
        pytest.skip("this is the original itself")
    for name in sorted(original.defaults.keys() & subject.defaults.keys()):
        if subject.defaults[name] != original.defaults[name]:
            fail(f"The default of `{name}` is {subject.defaults[name]}, and the original's {original.defaults[name]}.")
    notes, ends = [], []
    for script in (subject, original):
        module = script.load()
        notes.append(lockstep.traced(module))
        folder = script.train(module=module, discrete=False, **STRAINED)
        state = saved(folder)["state"]
        kept = {name: state[name] for name in ("agent", "target") if name in state}
        ends.append(lockstep.numbers(kept, "") | {"score": table(folder / "eval.tsv")["mean_return"]})
    found, right = ends
    if any(key not in found or not near(found[key], right[key]) for key in right):
        refuse_broadcasts(subject)  # the commonest cause, and one that has a line
        fail(f"On the same seed, a tiny run ends otherwise than the original's. {lockstep.first_difference(*notes)}")


def near(found, right):
    """Another way of writing the same equation rounds differently, and Adam magnifies that in a few weights."""
    return found.shape == right.shape and np.linalg.norm(found - right) <= 2e-3 * np.linalg.norm(right) + 1e-6

"""Each exercise is marked rightly: the gap, the real body, another right one, and typical wrong ones."""

import ast
import subprocess
import sys
import textwrap
from pathlib import Path

import exercise
import pytest
import test_gradients
import test_learning
import test_maths
import test_runs
from helpers import ROOT, path_of
from probes import TimeLimit
from subject import Subject

from common.harness import UsageError

# Another right body, and three wrong ones: a piece of that body, what replaces it, and the term that must be named
ANSWERS = {
    "log_prob": (
        "z = (actions - self.actor(obs)) * (-self.log_std).exp()\n"
        "return -(z * z / 2 + self.log_std + math.log(2 * math.pi) / 2).sum(dim=-1)",
        (" + self.log_std + ", " + ", "the term in log σ"),
        (" * (-self.log_std).exp()", "", "the division of the distance by σ"),
        ("z * z / 2", "z * z", "the squared distance"),
    ),
    "ppo_loss": (
        "policy = torch.distributions.Normal(agent.actor(batch.obs), agent.log_std.exp())\n"
        "ratio, clip = (policy.log_prob(batch.actions).sum(1) - batch.old_log_probs).exp(), args.clip_coef\n"
        "worse = torch.max(-batch.advantages * ratio, -batch.advantages * ratio.clip(1 - clip, 1 + clip)).mean()\n"
        "error = nn.functional.mse_loss(agent.critic(batch.obs)[:, 0], batch.returns) / 2\n"
        "return worse + args.vf_coef * error - args.ent_coef * policy.entropy().sum(1).mean(), {}",
        ("torch.max(-batch.advantages * ratio, ", "(", "the minimum"),
        ("batch.returns) / 2", "batch.returns)", "the value loss"),
        ("- args.ent_coef", "+ args.ent_coef", "the entropy bonus"),
    ),
    "conjugate_gradient": (
        "x, r, p = 0 * target, target, target\n"
        "for _ in range(iterations):\n"
        "    if r.dot(r) < 1e-20:\n        break\n"
        "    fp = product(p)\n    alpha = r.dot(r) / p.dot(fp)\n"
        "    x, old, r = x + alpha * p, r, r - alpha * fp\n"
        "    p = r + r.dot(r) / old.dot(old) * p\n"
        "return x, r.norm()",
        ("r.dot(r) / old.dot(old) * p", "0", "the direction of the second move"),
        ("r.dot(r) < 1e-20", "False", "standing still"),
        ("r.norm()", "r.dot(r)", "the residual's norm"),
    ),
    "damped_solve": (
        "b, scaled = metric.whitened, gradient / metric.delta\n"
        "x, info = torch.linalg.solve_ex(damping * torch.eye(len(b)) + metric.gram, b @ scaled)\n"
        "return (gradient - b.T @ x) / metric.delta / damping, info == 0",
        (" / damping", "", "the factor 1/ε"),
        ("b @ scaled", "b @ gradient", "the Δ⁻¹ in BΔ⁻¹g"),
        ("damping * torch.eye", "torch.eye", "the ε inside"),
    ),
    "td_target": (
        "noise = torch.clip(torch.randn(batch.actions.shape) * args.policy_noise, -args.noise_clip, args.noise_clip)\n"
        "pairs = torch.hstack([batch.next_obs, torch.clip(target.actor(batch.next_obs) + noise, -1, 1)])\n"
        "value = torch.stack([critic(pairs) for critic in target.critics]).amin(0)\n"
        "return batch.rewards + torch.where(batch.terminated > 0, 0, args.gamma * value)",
        (".amin(0)", ".mean(0)", "the choice between the two critics"),
        ("batch.terminated > 0", "batch.terminated > 1", "after a termination"),
        ("-args.noise_clip, args.noise_clip", "-9, 9", "the clip of the smoothing noise"),
    ),
    "posterior_noise": (
        "deviations = samples - samples.mean(dim=0, keepdim=True)\n"
        "return torch.einsum('kea,keo->ea', deviations, weights) / (len(samples) - 1) ** 0.5",
        (" - samples.mean(dim=0, keepdim=True)", "", "the centring"),
        ("(len(samples) - 1) ** 0.5", "(len(samples) - 1)", "the division by √(K − 1)"),
        ("deviations, weights", "deviations, weights.abs() ** 0", "the weighted sum"),
    ),
    "select": (
        "scores = [*parents, *children]\n"
        "order = sorted(range(len(scores)), key=lambda n: (scores[n], n >= len(parents), -n), reverse=True)\n"
        "order.remove(champion)\n"
        "return [champion] + order[: len(parents) - 1]",
        ("reverse=True", "reverse=False", "fittest first"),
        ("n >= len(parents)", "n < len(parents)", "a tie"),
        ("order.remove(champion)", "champion = order.pop(0)", "a champion that is not the fittest"),
    ),
}


def subject_of(source):
    Path("answer.py").write_text(source, encoding="utf-8")
    return Subject(Path("answer.py").resolve())


def marks(name, body=None, whole_run=False):
    """What the check says of this answer: nothing, if it passes."""
    source = exercise.exercise(name)
    subject = subject_of(exercise.with_body(source, name, body) if body else source)
    original = Subject(path_of(exercise.TO_WRITE[name]))
    try:
        test_maths.test_each_term_has_its_value(subject, original)
        if whole_run:
            test_maths.test_a_whole_run_is_the_originals(subject, original)
    except pytest.fail.Exception as failure:
        return str(failure)
    return ""


@pytest.mark.parametrize("name", exercise.TO_WRITE)
def test_an_exercise_is_marked_rightly(name):
    gap = exercise.exercise(name).partition("raise NotImplementedError")[0].count("\n") + 1
    assert f"`{name}` is not written yet, at line {gap}. Replace this line" in marks(name)
    source = exercise.text_of(exercise.TO_WRITE[name])
    (function,) = [node for node in ast.walk(ast.parse(source)) if getattr(node, "name", None) == name]
    real = "\n".join(source.splitlines()[function.body[0].end_lineno : function.end_lineno])
    assert real.splitlines()[-1] not in exercise.exercise(name) and not marks(name, textwrap.dedent(real))
    right, *mistakes = ANSWERS[name]
    assert not marks(name, right, whole_run=True)
    for old, new, term in mistakes:
        assert right.count(old) == 1 and term in marks(name, right.replace(old, new))


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_an_answer_that_broadcasts_is_told_its_line():
    message = marks("ppo_loss", ANSWERS["ppo_loss"][0].replace("[:, 0]", ""), whole_run=True)
    assert "meets one of shape" in message and "error = nn.functional.mse_loss" in message


def test_a_missing_outer_factor_is_not_blamed_on_the_inner_one():
    assert "inside" not in marks("damped_solve", ANSWERS["damped_solve"][0].replace(" / damping", ""))


def test_the_check_finds_a_change_that_a_resume_after_a_failure_would_repeat():
    source, step = exercise.text_of("plain_td3"), "            step = envs.step("
    early = source.replace(step, "            agent.actor[0].bias.data *= 0.99\n" + step)
    with pytest.raises(pytest.fail.Exception, match="After an exception in the environment.*before `envs.step`"):
        test_runs.test_a_stopped_and_resumed_run_is_the_unbroken_one(subject_of(early))


def test_the_check_finds_the_hidden_broadcast():
    with pytest.raises(pytest.fail.Exception, match="(?s)meets one of shape.*value_loss = "):
        test_gradients.test_no_operation_broadcasts_a_column_against_a_row(subject_of(exercise.exercise("bug_in_ppo")))


@pytest.mark.slow
def test_the_check_finds_the_hidden_time_limit():
    with pytest.raises(pytest.fail.Exception, match="only `terminated` belongs"):
        test_learning.test_it_learns(subject_of(exercise.exercise("bug_in_td3")), TimeLimit)


def test_an_exercise_never_replaces_a_students_work():
    exercise.main("select")
    with pytest.raises(UsageError, match="exercise_select.py.*File exists"):
        exercise.main("select")


@pytest.mark.parametrize(
    ("text", "line"),
    [(None, "there is no file"), ("import nowhere", "does not import: ModuleNotFoundError"), ("", "has no `Args`")],
)
def test_a_file_that_cannot_be_checked_gets_one_line(text, line):
    if text is not None:
        Path("mine.py").write_text(text)
    assert line in (problem := Subject.problem_with(Path("mine.py").resolve())) and "\n" not in problem


@pytest.mark.slow
def test_the_command_marks_a_file_that_lies_anywhere():
    exercise.main("ppo_loss")
    command = [sys.executable, "-m", "pytest", "tests/copies", "--script", str(Path("exercise_ppo_loss.py").resolve())]
    done = subprocess.run([*command, "-m", "maths", "-x"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "`ppo_loss` is not written yet" in done.stdout and "1 failed" in done.stdout
    assert "another exception" not in done.stdout

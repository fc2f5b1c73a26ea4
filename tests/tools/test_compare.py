"""The report's answer to "is my change better?", on made-up runs whose truth is known."""

import math

import compare
import numpy as np
import pytest
import report

from common.harness import UsageError


def test_the_interquartile_mean_is_the_middle_half_with_tasks_of_equal_weight():
    scores = np.array([100, 3, -50, 1, 8, 2, 40, 0.0])
    assert compare.interquartile_mean([scores[:4], scores[4:]]) == pytest.approx((1 + 2 + 3 + 8) / 4)
    assert compare.interquartile_mean([np.zeros(9), np.ones(3)]) == pytest.approx(0.5)


def test_the_probability_of_improvement_counts_pairs():
    pairs = [(np.array([1, 5, 9]), np.array([5, 6])), (np.array([3]), np.array([1, 2]))]
    assert compare.probability_of_improvement(pairs) == pytest.approx((2.5 / 6 + 1) / 2)


@pytest.mark.parametrize("gap", [0, 1])
@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize(
    ("statistic", "tasks"),
    [(compare.mean_difference, 1), (compare.iqm_difference, 3), (compare.probability_of_improvement, 3)],
)
def test_an_interval_covers_the_truth_about_as_often_as_it_claims(statistic, tasks, seeds, gap):
    generator, covered = np.random.default_rng(1), []
    truth = (1 + math.erf(gap / 2)) / 2 if statistic is compare.probability_of_improvement else gap
    for _ in range(400):
        pairs = [(generator.normal(gap, 1, seeds), generator.normal(0, 1, seeds)) for _ in range(tasks)]
        found = compare.estimate(statistic, pairs, replicates=400)
        covered.append(found.low <= truth <= found.high)
    assert 0.91 <= np.mean(covered) <= 0.985


def runs(env, variant, scores, flags=""):
    command = f"python a.py --env-id={env} --total-timesteps=10 {flags}"
    common = dict(env=env, script="a.py", variant=variant, budget=10, command=command)
    return [common | dict(seed=seed, score=score) for seed, score in enumerate(scores)]


def test_the_verdicts():
    records = [run for env in "AB" for run in runs(env, "default", [10, 12, 14, 16])]
    records += runs("A", "up", [30, 32, 34, 36]) + runs("B", "up", [40, 41, 45])
    records += runs("A", "down", [-30, -31, -35]) + runs("B", "down", [9, 15, 14], "--total-timesteps=20")
    records += runs("A", "same", [9, 15, 18]) + runs("B", "same", [90, 91])
    records += runs("A", "mixed", [1, 2, 3], "--gamma=0.9") + runs("B", "mixed", [1, 2, 3], "--gamma=0.5")
    rows = [[cell.strip() for cell in row.split("|")[1:-1]] for row in report.comparison(records, "a.py").splitlines()]
    found = {(label[6:], on): (value, verdict) for label, on, value, _, verdict in rows[2:]}
    assert found["up", "A"] == ("20", "**better**") and found["down", "A"] == ("-45", "**worse**")
    assert found["up", "2 tasks: probability of improvement"] == ("1.00", "**better**")
    assert found["same", "A"] == ("1.00", "no significant difference")
    assert found["same", "B"] == ("78", "no verdict under 3 seeds")
    assert found["down", "B"] == ("", "not comparable: it has --total-timesteps 20")
    assert found["mixed", "all tasks"][1].startswith("not pooled")
    with pytest.raises(UsageError, match="They are 'a.py', 'a.py, down'"):
        report.comparison(records, "b.py")


def test_the_interquartile_mean_drops_whole_runs_as_rliable_does():
    """A quarter of nine runs is two, and of six it is one."""
    assert compare.interquartile_mean(list(np.arange(9.0).reshape(3, 3) ** 2)) == pytest.approx(90 / 5)
    assert compare.interquartile_mean(list(np.arange(6.0).reshape(2, 3) ** 2)) == pytest.approx(30 / 4)


@pytest.mark.parametrize(("unit", "shown"), [(1, "3.00"), (1e-3, "0.003"), (1e-20, "3e-20")])
def test_the_verdict_does_not_depend_on_the_unit(unit, shown):
    low, high = np.array([1.0, 1.1, 1.2]), np.array([3.6, 4.1, 4.6])
    found, in_ones = (compare.estimate(compare.mean_difference, [(u * high, u * low)]) for u in (unit, 1))
    assert np.divide(found, unit) == pytest.approx(in_ones)
    row = report.comparison(runs("A", "default", unit * low) + runs("A", "up", unit * high), "a.py")
    assert f"| {shown} |" in row and "**better**" in row


def test_the_second_verdict_is_on_the_mean_of_a_runs_evaluations():
    records = []
    for variant, early in [("default", 10), ("soon", 50)]:
        for run in runs("A", variant, [100, 102, 104]):
            records.append(run | {"evaluations": [[0, 999 * early], [5, early], [10, run["score"]]]})
    final, mean = report.comparison(records, "a.py").splitlines()[2:]
    assert "no significant difference" in final and "| A, mean evaluation | 20 |" in mean and "**better**" in mean

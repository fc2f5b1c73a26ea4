"""The docs' verdicts on the ideas follow from the runs."""

import ablations


def runs(variant, early, final, env="Hopper-v4", budget=200, seeds=3):
    about = {"script": "ga_eps.py", "variant": variant, "env": env, "budget": budget}
    return [
        about | {"score": final + noise, "evaluations": [[100, early + noise], [200, final + noise]]}
        for noise in (-1, 0, 1)[:seeds]
    ]


def test_the_table_has_gains_and_losses_and_marks_the_significant_ones():
    records = runs("default", 900, 1000) + runs("no-crossover", 100, 1100) + runs("no-epsilon", 900, 1000)
    records += runs("default", 0, 50, "Ant-v4") + runs("no-crossover", 30, 20, "Ant-v4")
    found = ablations.pair(records)
    cells = ablations.table(found).splitlines()[-1].split(" | ")
    assert cells[2:7] == ["Hopper-v4", "200", "3", "1,000", "1,100"]
    assert cells[7].startswith("**-100** (") and cells[8].startswith("**350** (")


def test_only_enough_seeds_of_one_task_and_budget_are_compared():
    without = runs("no-crossover", 0, 0)
    assert not ablations.pair(without + runs("default", 1, 1, budget=300) + runs("default", 1, 1, env="Ant-v4"))
    assert not ablations.pair(without + runs("default", 1, 1, seeds=2))
    (found,) = ablations.pair(without + runs("default", 1, 1) + runs("default", 9, 9, budget=300))
    assert found.final_gain().value == 1

import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ENVIRON,
    ROOT,
    assert_same_run,
    final_return,
    finish,
    launch,
    play,
    saved,
    scalars,
    table,
    tiny,
    train,
)
from torch.nn import functional

import ga_eps as ga
from common.harness.envs.spaces import Sizes
from common.stats import RunningStats

NAME = "ga_eps"


def moments(rows):
    stats = RunningStats()
    stats.update(rows)
    return stats


@pytest.mark.parametrize("eta", [2, 20])
def test_beta_has_its_closed_form_distribution(eta):
    beta = np.sort(ga.spread_factor(np.random.default_rng(0).random(100_000), eta))
    cdf = np.where(beta <= 1, 0.5 * beta ** (eta + 1), 1 - 0.5 * beta ** -(eta + 1))
    assert np.abs(cdf - np.linspace(0, 1, len(beta))).max() < 0.006


def test_twins_average_to_their_parents_mean():
    first, second, beta = torch.randn(3, 50)
    torch.testing.assert_close(ga.cross(first, second, beta) + ga.cross(first, second, -beta), first + second)


def test_each_kind_of_crossover_and_the_mutation():
    parents, task = torch.stack([torch.zeros(20_000), torch.ones(20_000)]), ga.Task(0, 1, 7, 0)
    gene, genome, none = (ga.breed(parents, task, ga.Args(crossover=c)) for c in ("gene", "genome", "none"))
    assert (gene > 0.5).float().mean() == pytest.approx(0.5, abs=0.02) and (gene - gene.round()).abs().mean() < 0.05
    assert len(genome.unique()) == 1 and 0 < genome[0].abs() < 0.2 and not none.any()
    halfway = ga.plan(0, 50, ga.Args(num_parents=2, mutation_std=0.4, mutation_decay=0.5, total_timesteps=100))[0]
    assert ga.breed(parents, halfway, ga.Args(crossover="none")).std() == pytest.approx(0.3, rel=0.02)
    assert all(task.first != task.second for task in ga.plan(0, 0, ga.Args(num_parents=2, num_leaders=1)))


@pytest.mark.parametrize(
    ("children", "ratio", "expected"), [(3, 16, [0.6, 0.15, 0.0375]), (2, 1, [0.6, 0.6]), (1, 16, [0.6])]
)
def test_sigma_falls_from_child_to_child_in_equal_ratios(children, ratio, expected):
    args = ga.Args(
        num_children=children, mutation_std=0.8, mutation_range=ratio, mutation_decay=0.5, total_timesteps=100
    )
    assert [task.mutation_std for task in ga.plan(0, 50, args)[:children]] == pytest.approx(expected)


def test_selection_keeps_the_champion_and_gives_ties_to_children():
    assert ga.select(np.array([1.0, 5, 3]), np.array([3.0, 0, 9]), champion=1) == [1, 5, 3]
    assert ga.select(np.zeros(3), np.zeros(4), champion=0) == [0, 3, 4]
    assert ga.select(np.array([-9.0, 1]), np.array([2.0]), champion=0) == [0, 2]


def test_one_lucky_episode_does_not_make_a_champion():
    args = ga.Args(num_parents=3, num_children=1, num_leaders=2, leader_episodes=1)
    agent = ga.Agent(Sizes((2,), 2, True, choices=(2,)), args)
    agent.fitness, agent.plays, veteran = np.array([8.0, 20, 1]), np.array([9, 1, 1]), agent.genomes[0]
    outcomes = [ga.Outcome(score, 1, {"return": score}, 0, None) for score in (0.0, 8.0, 2.0)]
    ga.next_generation(agent, ga.plan(0, 0, args), outcomes, args)
    assert agent.fitness.tolist() == [8, 11, 1] and agent.plays.tolist() == [10, 2, 1]
    assert torch.equal(agent.genomes[0], veteran)


def test_a_whole_generation_worked_out():
    """Parent 0 has 30 episodes at 4, of which 20 count; parent 1 has 1 at 9; parent 2 has never played."""
    args = ga.Args(num_parents=3, num_children=2, child_episodes=2, num_leaders=2, leader_episodes=2)
    agent, tasks = ga.Agent(Sizes((2,), 2, True, choices=(2,)), args), ga.plan(0, 0, args)
    agent.fitness, agent.plays, parents = np.array([4.0, 9, 0]), np.array([30, 1, 0]), agent.genomes
    scores = [-30.0, -20, -16, -14, 14, 16, 5, 7]  # two episodes each: child 0, child 1, leader 0, leader 1
    ga.next_generation(agent, tasks, [ga.Outcome(s, 1, {"return": s}, 0, None) for s in scores], args)
    # Means of 110/22 and 21/3. Charged with two episodes at −20, they are 70/24 and −19/5: parent 0 stays champion.
    assert agent.fitness.tolist() == [5, 7, -15] and agent.plays.tolist() == [22, 3, 2] and agent.generation == 1
    torch.testing.assert_close(agent.genomes, torch.stack([parents[0], parents[1], ga.breed(parents, tasks[2], args)]))
    assert ga.choose_champion(np.array([5.0, 7]), np.array([22, 3]), average=4.0) == 1


@pytest.mark.parametrize("policy", ["linear", "mlp"])
@pytest.mark.parametrize("obs_shape", [(11,), (2, 40, 36)])
def test_the_batched_pass_is_one_network_at_a_time(policy, obs_shape):
    agent = ga.Agent(Sizes(obs_shape, 3, True, choices=(3,)), ga.Args(policy=policy, num_parents=7))
    obs = torch.randint(256, (7, *obs_shape), dtype=torch.uint8) if len(obs_shape) == 3 else torch.randn(7, 11)
    obs = obs / 255 if len(obs_shape) == 3 else obs
    together = ga.forward(ga.unpack(agent.genomes, agent.shapes), obs)
    for g in range(7):
        alone = ga.unpack(agent.genomes[g : g + 1], agent.shapes)
        assert torch.equal(
            ga.forward(alone, obs[g : g + 1])[0], together[g]
        )  # to the bit, or Ray's shares would differ
        x, layers = obs[g], [(weights[0].T, biases[0, 0]) for weights, biases in alone]
        if len(obs_shape) == 3:
            x = functional.conv2d(x, layers[0][0].reshape(8, 2, 8, 8), layers[0][1], stride=4).relu()
            x = functional.conv2d(x, layers[1][0].reshape(16, 8, 4, 4), layers[1][1], stride=2).relu().flatten()
            layers = layers[2:]
        for layer in layers[:-1]:
            x = functional.linear(x, *layer).tanh()
        torch.testing.assert_close(together[g], functional.linear(x, *layers[-1]))


def test_the_rate_of_random_actions_is_epsilon():
    generators, outputs = [np.random.default_rng(0)] * 20_000, np.zeros((20_000, 4), np.float32)
    discrete = ga.Agent(Sizes((1,), 4, True, choices=(4,)), ga.Args()).choose(outputs[:, None], 0.3, generators)
    assert np.bincount(discrete) / 20_000 == pytest.approx([0.775, 0.075, 0.075, 0.075], abs=0.01)
    box = ga.Agent(Sizes((1,), 2, low=(-1, 10), high=(1, 20)), ga.Args(action_noise=0)).choose(
        outputs[:, :2], 0.3, generators
    )
    assert (box[:, 1] != 15).mean() == pytest.approx(0.3, abs=0.01)
    assert (*box.min(0), *box.max(0)) == pytest.approx((-1, 10, 1, 20), abs=0.02)
    args = ga.Args(start_e=0.5, end_e=0.1, exploration_fraction=0.5, total_timesteps=100)
    assert [ga.epsilon_at(step, Sizes((1,), 4, True, choices=(4,)), args) for step in (0, 25, 90)] == pytest.approx(
        [0.5, 0.3, 0.1]
    )


def test_both_fitness_rules_and_the_novelty():
    outcome = ga.score(np.array([3.0, 2, 5]), RunningStats(), 0, ga.Args(survival_bonus=1))
    assert (outcome.total, outcome.fitness) == (10, {"return": 7, "accumulated": 2 + 2 * 1 + 3 * 4})
    logits = 30 * torch.randn(5, 4)
    np.testing.assert_allclose(
        ga.entropy(logits.numpy()), torch.distributions.Categorical(logits=logits).entropy(), atol=1e-5
    )


def test_short_and_long_episodes_count_equally_and_the_statistics_see_every_step():
    args = ga.Args(num_parents=2, num_children=1, child_episodes=2, num_leaders=1, leader_episodes=1)
    agent, seen = ga.Agent(Sizes((2,), 2, True, choices=(2,)), args), np.random.default_rng(0).normal(5, 3, (108, 2))
    outcomes = [ga.score(np.ones(len(part)), moments(part), 0, args) for part in np.split(seen, [1, 101])]
    ga.next_generation(agent, ga.plan(0, 0, args), outcomes, args)
    assert agent.fitness.tolist() == [7, 50.5]
    np.testing.assert_allclose([agent.obs_stats.mean, agent.obs_stats.var], [seen.mean(0), seen.var(0)])


def merge(agent, seen):
    agent.generation = 1  # after the first, nothing is rescaled
    ga.merge_statistics(agent, [ga.score(np.ones(len(seen)), moments(seen), 0, agent.args)])


@pytest.mark.parametrize("policy", ["linear", "mlp"])
def test_a_merge_changes_no_genomes_action(policy):
    """The third input is constant, and the fourth is in tiny units."""
    agent, generator = ga.Agent(Sizes((4,), 3, True, choices=(3,)), ga.Args(policy=policy)), np.random.default_rng(0)
    obs = generator.uniform([-1, 0, 2, 0], [1, 1, 2, 1e-3], (10, 4))
    merge(agent, generator.normal([0, 0, 2, 0], [1, 1, 0, 1e-3], (50, 4)))
    agent.genomes = torch.randn_like(agent.genomes) / 3
    before, genomes = ga.forward(ga.unpack(agent.genomes, agent.shapes), agent.observe(obs)), agent.genomes
    for mean, std in [([0.5, -1, 2, 0], [0.7, 2, 0, 1e-3]), ([-2, 3, 2, 1e-3], [2, 0.1, 0, 3e-3])]:
        merge(agent, generator.normal(mean, std, (50, 4)))
        torch.testing.assert_close(ga.forward(ga.unpack(agent.genomes, agent.shapes), agent.observe(obs)), before)
    assert (agent.genomes - genomes).abs().max() > 0.3


def test_an_input_beyond_the_clip_does_not_blow_up_the_genomes():
    agent = ga.Agent(Sizes((2,), 3, True, choices=(3,)), ga.Args())
    merge(agent, np.random.default_rng(0).normal([3000, 0], [1000, 0], (50, 2)))
    agent.genomes = torch.randn_like(agent.genomes)
    merge(agent, np.random.default_rng(0).normal([3000, 0], [1000, 1e4], (50, 2)))  # the constant starts to move
    assert agent.genomes.abs().max() < 20


@pytest.mark.parametrize(("replays", "keeps"), [([13.0, 11], False), ([13.0, 1500], True)])
def test_a_champion_that_fails_its_replays_loses_its_place(replays, keeps):
    args = ga.Args(num_parents=2, num_children=1, num_leaders=2, leader_episodes=2)
    agent = ga.Agent(Sizes((2,), 2, True, choices=(2,)), args)
    agent.fitness, agent.plays, champion = np.array([1534.0, 900]), np.array([23, 9]), agent.genomes[0]
    outcomes = [ga.Outcome(score, 1, {"return": score}, 0, None) for score in (100.0, *replays, 900.0, 900.0)]
    ga.next_generation(agent, ga.plan(0, 0, args), outcomes, args)
    assert torch.equal(agent.genomes[0], champion) == keeps


FULL = dict(num_parents=10, num_children=32, num_leaders=3, leader_episodes=3, eval_every=0, checkpoint_every=0)


@pytest.mark.parametrize(("discrete", "flags"), [(False, {}), (True, dict(policy="mlp", fitness="accumulated"))])
def test_it_learns(discrete, flags):
    folder = train(NAME, "run", {"discrete": discrete}, env_id="toy_envs:Aim-v0", total_timesteps=3000, **FULL | flags)
    assert final_return(folder) > 3.7


def test_the_champion_changes_and_no_generation_is_longer_than_the_budget(capsys):
    norms = scalars(train(NAME, "run", total_timesteps=600))["population/champion_norm"]
    assert len({norm for _, norm in norms}) > 2 and "passes the budget" not in capsys.readouterr().err
    assert saved(train(NAME, "short", total_timesteps=7))["step"] == 6
    assert "Training cuts an episode at 2 steps" in capsys.readouterr().err


def test_ties_do_not_collapse_the_population():
    folder = train(NAME, "run", {"reward": 0, "length": 1}, total_timesteps=2000, mutation_decay=0, **FULL)
    assert len(saved(folder)["state"]["agent"]["genomes"].unique(dim=0)) == 10
    assert min(spread for _, spread in scalars(folder)["population/spread"]) > 0.1


def test_the_width_of_the_batch_changes_nothing():
    flags = dict(env_id="Hopper-v4", policy="mlp", num_children=5, total_timesteps=900, eval_every=0)
    assert_same_run(train(NAME, "wide", **flags), train(NAME, "narrow", num_envs=1, **flags))


def test_pong_trains_and_plays():
    pytest.importorskip("ale_py")
    folder = train(NAME, "run", env_id="ALE/Pong-v5", max_episode_steps=100, total_timesteps=300, episodes=1)
    assert table(folder / "episodes.tsv")["length"].tolist() == [100] * 3
    assert play(NAME, folder, episodes=1, max_episode_steps=0)[0] < -15  # a whole game, to 21


def test_ray_is_not_imported_without_the_flag():
    program = f"import sys, ga_eps as g; g.train(g.Args(**{tiny(NAME)})); sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], env=ENVIRON).returncode == 0


ON_RAY = dict(
    env_id="CartPole-v1", policy="mlp", num_children=9, total_timesteps=15_000, eval_every=0, checkpoint_every=0
)


@pytest.mark.ci
def test_a_copy_on_a_local_ray_finds_the_clone_that_is_not_installed_and_changes_nothing():
    pytest.importorskip("ray")
    Path("clone").mkdir()
    shutil.copy(ROOT / "ga_eps.py", "clone/mine.py"), shutil.copytree(ROOT / "common", "clone/common")
    flags = tiny(NAME, run_dir="ray", ray_address="local", num_workers=1, **ON_RAY | dict(total_timesteps=3000))
    status, _, err = finish(launch("clone/mine.py", flags, env=ENVIRON | {"PYTHONPATH": ""}))
    assert status == 0, err
    assert_same_run("ray", train(NAME, "here", **ON_RAY | dict(total_timesteps=3000)))


@pytest.fixture(scope="module")
def cluster():
    """The address of a private Ray on loopback, and an environment whose dead proxy keeps its clients there too."""
    pytest.importorskip("ray")
    private = dict.fromkeys(["http_proxy", "https_proxy"], "http://127.0.0.1:9") | {"no_proxy": "127.0.0.1,localhost"}
    private |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    program = "from common.harness.tools.cluster import ray_session\nwith ray_session('local', 2) as ray:\n"
    program += "    print(ray.get_runtime_context().gcs_address, flush=True), open(0).read()"
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-c", program], env=ENVIRON | private, **pipes) as head:
        yield head.stdout.readline().strip(), ENVIRON | private
        head.communicate(timeout=120)


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.parametrize("kill", [False, True])
def test_two_workers_on_a_cluster_from_a_copy_that_they_lack(cluster, kill, tmp_path):
    """The copy's workers leave their process ids behind; then the copy is deleted, and perhaps one of them killed."""
    address, environ = cluster
    marker = "        width = self.args.num_envs\n"
    source = (ROOT / "ga_eps.py").read_text()
    assert marker in source
    note = f"        step and Path({str(tmp_path)!r}, f'{{__import__(\"os\").getpid()}}.pid').touch()\n"
    (tmp_path / "mine.py").write_text(source.replace(marker, marker + note))
    process = launch("mine.py", tiny(NAME, run_dir="ray", ray_address=address, **ON_RAY), env=environ)
    while not (workers := list(tmp_path.glob("*.pid"))) and process.poll() is None:
        time.sleep(0.002)
    os.remove("mine.py")
    if kill and workers:
        os.kill(int(workers[0].stem), signal.SIGKILL)
    status, _, err = finish(process)
    assert status == 0, err
    assert len(list(tmp_path.glob("*.pid"))) == 2 + kill
    assert_same_run("ray", train(NAME, "here", **ON_RAY))


def test_a_child_travels_as_a_few_numbers():
    assert len(pickle.dumps(ga.plan(0, 0, ga.Args(num_children=1000, policy="mlp", hidden_size=512)))) < 50 * 1000

"""One whole update of each gradient script, against the same update written from its paper in plain PyTorch.

Every rate and weight differs from the others and from ½, the networks have left their starting values, and the
optimizer is SGD where the script allows, so that a gradient's size counts as well as its sign. The test chooses the
minibatches and the noise, so the order in which a script draws them does not matter.
"""

import copy
import types

import numpy as np
import pytest
import torch
from helpers import spy
from torch import distributions, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import ddpg_replay as ddpg
import ppo_kl
import ppo_kwng as kwng
import td3_uncertainty as td3
import trpo
from common.harness import Sizes

SIZES, ROWS = Sizes((3,), 2, low=(-1, 10), high=(1, 20)), 24


MINIBATCHES = torch.tensor([np.random.default_rng(epoch).permutation(ROWS).tolist() for epoch in (1, 2)]).view(4, -1)


@pytest.fixture
def noise(monkeypatch):
    drawn = torch.randn(ROWS, 2)
    monkeypatch.setattr(
        torch, "randn_like", lambda like: drawn if like.shape == drawn.shape else torch.randn(like.shape)
    )
    return drawn


def shaken(module, by=0.3):
    for weight in module.parameters():
        weight.data += by * torch.randn_like(weight)
    return module


def flat(module):
    return parameters_to_vector(module.parameters()).detach()


def gradient_of(loss, weights):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(weights), retain_graph=True)])


def move(module, step):
    vector_to_parameters(flat(module) + step.float(), module.parameters())


def assert_same_weights(ours, expected, start):
    assert (flat(expected) - start).abs().max() > 1e-3  # so there was an update to get right
    torch.testing.assert_close(flat(ours), flat(expected), atol=2e-5, rtol=0)


def gaussian(policy):
    mean, log_std = policy.chunk(2, -1)
    return distributions.Independent(distributions.Normal(mean, log_std.exp()), 1)


def standardised(advantages):
    """Stands in for the running statistics, which the rollout has applied."""
    return (advantages - 1.1) / 1.3


def papers_ppo_loss(new, old, values, old_values, actions, advantages, args):
    returns, c = advantages + old_values, args.clip_coef
    advantages = standardised(advantages)
    ratio = (new.log_prob(actions) - old.log_prob(actions)).exp()
    gain = advantages * torch.where(advantages > 0, ratio.clamp(max=1 + c), ratio.clamp(min=1 - c))
    clipped = old_values + (values - old_values).clamp(-c, c)
    error = torch.stack([values - returns, clipped - returns]).abs().amax(0)
    return (-gain + args.vf_coef * error**2 / 2 - args.ent_coef * new.entropy()).mean()


PPO = dict(
    hidden_size=5, num_minibatches=2, update_epochs=2, clip_coef=0.15, clip_vloss=True, vf_coef=0.7, ent_coef=0.03
)


def on_policy_batch(script, agent, drift):
    obs = torch.randn(ROWS, 3)
    with torch.no_grad():
        policy, values = agent(obs)
    policy = policy + drift * torch.randn_like(policy)
    actions, values, advantages = gaussian(policy).sample(), values + 0.3 * torch.randn(ROWS), 1 + torch.randn(ROWS)
    return script.Batch(obs, obs[:, :0], actions, policy, values, advantages, standardised(advantages))


@pytest.mark.parametrize("bound", [0.3, 100.0])
def test_ppo_kl(bound, monkeypatch):
    args = ppo_kl.Args(max_grad_norm=bound, target_kl=0.003, **PPO)
    agent = shaken(ppo_kl.Agent(SIZES, args), 0.1)
    batch, expected, start, beta = (
        on_policy_batch(ppo_kl, agent, 0.1),
        copy.deepcopy(agent),
        flat(agent),
        torch.tensor(0.4),
    )
    monkeypatch.setattr(ppo_kl, "minibatches", lambda *_: MINIBATCHES)
    logs = ppo_kl.learn(agent, torch.optim.SGD(agent.parameters(), 0.05), beta, batch, args)

    approximate_kls = []
    for rows in MINIBATCHES:
        policy, values = expected(batch.obs[rows])
        new, old, actions = gaussian(policy), gaussian(batch.old_policy[rows]), batch.actions[rows]
        loss = papers_ppo_loss(new, old, values, batch.old_values[rows], actions, batch.advantages[rows], args)
        g = gradient_of(loss + 0.4 * distributions.kl_divergence(old, new).mean(), expected.parameters())
        assert 0.3 < g.norm() < 100
        ratio = (new.log_prob(actions) - old.log_prob(actions)).exp().detach()
        approximate_kls.append((ratio - 1 - ratio.log()).mean())
        move(expected, -0.05 * g * min(1, bound / g.norm()))
    assert_same_weights(agent, expected, start)
    kl = distributions.kl_divergence(gaussian(batch.old_policy), gaussian(expected(batch.obs)[0])).mean().item()
    assert (logs["losses/kl"], beta) == pytest.approx((kl, 0.6), rel=1e-3)
    assert logs["losses/approx_kl"] == pytest.approx(torch.stack(approximate_kls).mean().item(), rel=1e-3)
    explained = 1 - batch.advantages.var() / (batch.advantages + batch.old_values).var()
    assert logs["losses/explained_variance"] == pytest.approx(explained.item())


def test_trpo(monkeypatch):
    flags = dict(max_kl=0.9, cg_damping=0.02, cg_iterations=60, backtrack_factor=0.7, critic_l2=0.03)
    args = trpo.Args(hidden_size=3, num_minibatches=2, update_epochs=2, **flags)
    agent = shaken(trpo.Agent(SIZES, args))
    batch, expected, start = on_policy_batch(trpo, agent, 0), copy.deepcopy(agent), flat(agent)
    monkeypatch.setattr(trpo, "minibatches", lambda *_: MINIBATCHES)
    logs = trpo.update_actor(agent, batch, args)
    trpo.fit_critic(agent, torch.optim.SGD(agent.critic.parameters(), 0.05), batch, args)

    old, theta = gaussian(batch.old_policy), flat(expected.actor)
    advantages = standardised(batch.advantages)

    def policy(theta):
        return gaussian(expected.policy_with(theta, batch.obs))

    def surrogate(theta):
        return ((policy(theta).log_prob(batch.actions) - old.log_prob(batch.actions)).exp() * advantages).mean()

    def kl(theta):
        return distributions.kl_divergence(old, policy(theta)).mean()

    fisher = torch.autograd.functional.hessian(kl, theta) + 0.02 * torch.eye(len(theta))
    x = torch.linalg.solve(fisher.double(), torch.autograd.functional.jacobian(surrogate, theta).double()).float()
    trials = [0.7**n * (1.8 / (x @ fisher @ x)).sqrt() * x for n in range(10)]
    gains = [(surrogate(theta + step) - surrogate(theta)).item() for step in trials]
    refused = next(n for n, step in enumerate(trials) if kl(theta + step) <= 0.9 and gains[n] > 0)
    move(expected.actor, trials[refused])
    for rows in MINIBATCHES:
        errors = expected.critic(batch.obs[rows])[:, 0] - (batch.advantages + batch.old_values)[rows]
        g = gradient_of(errors.square().mean() / 2, expected.critic.parameters())
        move(expected.critic, -0.05 * (g + 0.06 * flat(expected.critic)))
    assert logs["trpo/backtracks"] == refused > 0
    assert logs["trpo/actual_improvement"].item() == pytest.approx(gains[refused], rel=1e-3)
    assert_same_weights(agent, expected, start)


def dense_metric(z, weights, coordinates):
    """JᵀK⁻¹J, with the kernel's mixed derivatives and the whole Jacobian of z from autograd."""
    dz = torch.stack([gradient_of(entry, weights) for entry in z.flatten()]).view(*z.shape, -1).double()
    z = z.detach().double()
    h = torch.cdist(z[: len(coordinates)], z).square().mean() / 2
    mixed = torch.func.jacrev(torch.func.grad(lambda u, x: torch.exp(-(u - x).square().sum() / (2 * h))), argnums=1)
    c = torch.stack([torch.vmap(mixed, (None, 0))(z[a], z)[:, i] for a, i in enumerate(coordinates)])
    gram, jacobian = torch.einsum("and,bnd->ab", c, c) / len(z), torch.einsum("and,ndp->ap", c, dz) / len(z)
    return jacobian.T @ torch.linalg.solve(gram + 1e-4 * gram.diag().mean() * torch.eye(len(c)), jacobian)


@pytest.mark.parametrize("natural", [True, False])
def test_ppo_kwng(natural, monkeypatch):
    flags = dict(
        kwng_states=10, kwng_basis=5, kwng_critic_damping=0.07, kwng_critic_step=0.03, critic_learning_rate=0.11
    )
    flags |= dict(kwng=natural, wasserstein="exact", wasserstein_coef=1.3, optimizer="sgd", learning_rate=0.2)
    args = kwng.Args(max_grad_norm=0.3, **PPO | flags)
    agent, obs = shaken(kwng.Agent(SIZES, args), 0.1), torch.randn(ROWS, 3)
    expected, start = copy.deepcopy(agent), flat(agent)
    mean, std, values = (
        output.detach() + 0.05 * torch.randn_like(output) for output in agent.requires_grad_(False)(obs)
    )
    dual = torch.zeros(ROWS, 4, 2), torch.zeros(ROWS, 4, 32), torch.zeros(ROWS, 2, 32)
    actions, advantages = torch.normal(mean, std), 1 + torch.randn(ROWS)
    batch = kwng.Batch(obs, actions, mean, std, values, advantages, standardised(advantages), *dual)
    theta, damping = flat(agent), torch.tensor(0.4)
    optimizers = kwng.make_optimizers(theta, agent, args)
    for optimizer in optimizers.values():
        optimizer.param_groups[0]["lr"] *= 0.6
    samples = spy(monkeypatch, kwng, "with_noise")
    monkeypatch.setattr(kwng, "draw_minibatches", lambda *_: [kwng.Draws(rows, None) for rows in MINIBATCHES])
    logs = kwng.learn(agent, theta, optimizers, damping, batch, torch.tensor(0.15), 0, args)

    actor, critic = [expected.log_std, *expected.actor.parameters()], list(expected.critic.parameters())
    if natural:
        ((_, states),) = samples
        mu, sigma, v = expected(obs[states.rows])
        z = torch.cat([obs[states.rows], mu + sigma * states.noise[:, 0], v[:, None]], dim=1)
        assert z.shape == (10, 6)
        actor_metric, critic_metric = dense_metric(z, actor, [3, 4, 3, 4, 3]), dense_metric(z, critic, [5, 5, 5])
    average = None
    for rows in MINIBATCHES:
        mu, sigma, v = expected(obs[rows])
        new, old = (gaussian(torch.cat([m, s.log()], 1)) for m, s in [(mu, sigma), (mean[rows], std[rows])])
        penalty = 1.3 * ((mu - mean[rows]).square() + (sigma - std[rows]).square()).sum(1).mean()
        loss = papers_ppo_loss(new, old, v, values[rows], batch.actions[rows], batch.advantages[rows], args) + penalty
        g, g_critic = gradient_of(loss, actor).double(), gradient_of(loss, critic).double()
        share = gradient_of(penalty, actor).norm() / g.norm()
        critic_step = 0.11 * g_critic * min(1, 0.3 / g_critic.norm())
        if natural:
            g = torch.linalg.solve(actor_metric + 0.4 * torch.eye(len(g)), g)
            damped = critic_metric + 0.07 * torch.eye(len(g_critic))
            u = torch.linalg.solve(damped, g_critic)
            u = u / (u @ damped @ u).sqrt()
            average = u if average is None else 0.8 * average + 0.2 * u
            critic_step = 0.03 * average
        move(expected, -0.6 * torch.cat([0.2 * g * min(1, 0.3 / g.norm()), critic_step]))
    assert_same_weights(agent, expected, start)
    assert logs["wasserstein/gradient_share"] == pytest.approx(share.item(), rel=1e-3)


OFF_POLICY = dict(hidden_size=5, gamma=0.8, tau=0.15, reward_scale=1.7, saturation_penalty=0.6)


def off_policy_problem(script, args):
    agent = shaken(script.Agent(SIZES, args))
    [*agent.actor.parameters()][-1].data[0] += 2.5  # so that some of its outputs are saturated
    target = shaken(copy.deepcopy(agent)).requires_grad_(False)
    unit = 2 * torch.rand(ROWS, 2) - 1
    columns = dict(obs=torch.randn(ROWS, 3), next_obs=torch.randn(ROWS, 3), rewards=torch.randn(ROWS, 1))
    columns |= dict(actions=torch.tensor([0, 15]) + torch.tensor([1, 5]) * unit, terminated=torch.rand(ROWS, 1).round())
    if script is ddpg:
        columns |= dict(mu=torch.randn(ROWS, 2), alpha=-torch.rand(ROWS, 2), beta=torch.rand(ROWS, 1))
    others = [
        weight for name, weight in agent.named_parameters() if not name.startswith("actor") and weight.requires_grad
    ]
    optimizers = script.Optimizers(torch.optim.SGD(agent.actor.parameters(), 0.05), torch.optim.SGD(others, 0.02))
    return agent, target, optimizers, script.Batch(**columns), unit


def in_other_units(agent, batch):
    """A buffer with the raw batch of which `batch` is the normalised form, by statistics that the agent gets."""
    mean, std = torch.tensor([3.0, -70, 0.1]), torch.tensor([2.0, 30, 0.01])
    agent.obs_units.update(torch.stack([mean - std, mean + std]))
    agent.reward_units.update(torch.tensor([[1.0], [7]] * 20))  # a root mean square of 5
    raw = batch._replace(obs=mean + std * batch.obs, next_obs=mean + std * batch.next_obs, rewards=5 * batch.rewards)
    return types.SimpleNamespace(sample=lambda _: raw)


def thinned(network, masks, inputs):
    """Each row through a copy of the network whose weights are masked."""
    outputs = []
    for row, x in enumerate(inputs):
        weights = {
            f"{layer}.weight": network[layer].weight * mask[row] for layer, mask in zip((0, 2, 4), masks, strict=True)
        }
        outputs.append(torch.func.functional_call(network, weights, x))
    return torch.stack(outputs)


def past_the_knee(z):
    assert 0 < (z.abs() > 2.5).float().mean() < 1
    return 0.6 * (z - z.clamp(-2.5, 2.5)).square().mean()


def sgd(loss, module, rate):
    move(module, -rate * gradient_of(loss, module.parameters()))


@pytest.mark.parametrize(("turn", "bonus", "dropout"), [(1, 0.0, True), (1, 0.4, False), (0, 0.0, False)])
def test_td3(turn, bonus, dropout, noise, monkeypatch):
    flags = dict(rnd_bonus=bonus, train_dropout=dropout, dropout_rate=0.2, posterior_samples=3)
    args = td3.Args(policy_noise=0.6, noise_clip=0.7, rnd_hidden_size=4, **OFF_POLICY | flags)
    agent, target, optimizers, batch, unit = off_policy_problem(td3, args)
    live, slow, start = copy.deepcopy(agent), copy.deepcopy(target), flat(agent)
    agent.rnd.error_units.update(torch.tensor([[0.1, 2], [0.7, 14]] * 20))  # root mean squares of 0.5 and 10
    masks = []

    def drop(inputs, rate, training):
        if not training:
            return inputs
        masks.append((torch.rand(inputs.shape) >= rate) / (1 - rate))
        return inputs * masks[-1]

    monkeypatch.setattr(nn.functional, "dropout", drop)
    td3.learn(agent, target, optimizers, in_other_units(agent, batch), bool(turn), args)
    assert len(masks) == 9 * dropout and all((mask == 0).any() for mask in masks)
    masks = masks or [torch.ones(ROWS, 1)] * 9

    pairs, rnd = torch.cat([batch.obs, unit], 1), live.rnd
    misses = (
        rnd.actor_predictor(batch.obs) - rnd.actor_target(batch.obs),
        rnd.critic_predictor(pairs) - rnd.critic_target(pairs),
    )
    lengths = [miss.detach().square().sum(1, keepdim=True).sqrt() for miss in misses]
    y = 1.7 * batch.rewards + bonus * (lengths[0] / 0.5 + lengths[1] / 10) / 2
    next_actions = (slow.actor(batch.next_obs) + (0.6 * noise).clip(-0.7, 0.7)).clip(-1, 1)
    next_values = torch.cat([critic(torch.cat([batch.next_obs, next_actions], 1)) for critic in slow.critics], 1)
    y = torch.where(batch.terminated == 1, y, y + 0.8 * next_values.amin(1, keepdim=True))
    for critic, own in zip(live.critics, [masks[:3], masks[3:6]], strict=True):
        sgd((thinned(critic, own, pairs) - y).square().mean(), critic, 0.02)
    for miss, predictor in zip(misses, [rnd.actor_predictor, rnd.critic_predictor], strict=True):
        sgd(miss.square().mean(), predictor, 0.02)
    if turn:
        z = thinned(live.actor[:-1], masks[6:], batch.obs)
        sgd(past_the_knee(z) - live.critics[0](torch.cat([batch.obs, z.tanh()], 1)).mean(), live.actor, 0.05)
        for old, new in [(slow.actor, live.actor), (slow.critics, live.critics)]:
            vector_to_parameters(0.85 * flat(old) + 0.15 * flat(new), old.parameters())
    assert_same_weights(agent, live, start)
    torch.testing.assert_close(flat(target), flat(slow))


@pytest.mark.parametrize("flags", [{}, dict(critic_input="distribution"), dict(exploration="gaussian")], ids=str)
def test_ddpg(flags, noise):
    args = ddpg.Args(entropy_coef=0.3, **OFF_POLICY | flags)
    agent, target, optimizers, batch, unit = off_policy_problem(ddpg, args)
    live, slow, start = copy.deepcopy(agent), copy.deepcopy(target), flat(agent)
    ddpg.learn(agent, target, optimizers, in_other_units(agent, batch), args)

    def value_and_entropy(networks, obs, noise):
        """For two dimensions β is the ordinary correlation, and Σ can be written out."""
        if args.exploration == "gaussian":
            return networks.critic(torch.cat([obs, networks.actor.network(obs).tanh()], 1)), torch.zeros(())
        mu, alpha, beta = networks.actor.network(obs).split([2, 2, 1], 1)
        alpha, beta = 4 * (alpha.tanh() - 1), 0.99 * beta.tanh()
        across = beta * (alpha.sum(1, keepdim=True) / 2).exp()
        covariance = torch.cat([alpha[:, :1].exp(), across, across, alpha[:, 1:].exp()], 1).view(-1, 2, 2)
        action = (mu + (torch.linalg.cholesky(covariance) @ noise[..., None])[..., 0]).tanh()
        entropy = distributions.MultivariateNormal(mu, covariance).entropy() + (1 - action**2).log().sum(1)
        choice = [mu.tanh(), alpha, beta] if args.critic_input == "distribution" else [action]
        return networks.critic(torch.cat([obs, *choice], 1)), entropy

    y = 1.7 * batch.rewards + 0.8 * (batch.terminated == 0) * value_and_entropy(slow, batch.next_obs, noise)[0]
    stored = [batch.mu.tanh(), batch.alpha, batch.beta] if args.critic_input == "distribution" else [unit]
    sgd(nn.functional.mse_loss(live.critic(torch.cat([batch.obs, *stored], 1)), y), live.critic, 0.02)
    values, entropy = value_and_entropy(live, batch.obs, noise)
    sgd(past_the_knee(live.actor.network(batch.obs)[:, :2]) - values.mean() - 0.3 * entropy.mean(), live.actor, 0.05)
    assert_same_weights(agent, live, start)
    torch.testing.assert_close(flat(target), 0.85 * flat(slow) + 0.15 * flat(live))

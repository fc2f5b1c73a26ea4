import copy
import math

import pytest
import torch
from helpers import final_return, saved, scalars, spy, train
from torch.distributions import Normal
from torch.nn.utils import parameters_to_vector

import ppo_kwng as k
from common.features import RandomFeatures
from common.harness.envs.spaces import Sizes

DOUBLE = dict(dtype=torch.float64)


AUTHORS = dict(kwng_state=False, kwng_every="minibatch", separate_critic=False, kwng_basis=5, kwng_bandwidth="mean")
AUTHORS |= dict(kwng_damping=1e-5, kwng_damping_shape="columns", kwng_adapt_every=5)


def problem(**flags):
    """An agent with the authors' estimator, and a batch of 16 from a slightly different policy."""
    args = k.Args(hidden_size=6, num_minibatches=1, update_epochs=1, **AUTHORS | flags)
    agent, obs = k.Agent(Sizes((3,), 2), args).requires_grad_(False), torch.randn(16, 3)
    mean, std, values = agent(obs)
    mean, std, values = mean + 0.2 * torch.randn(16, 2), std * 1.1, values + 0.3 * torch.randn(16)
    noise, beta = torch.randn(16, args.num_action_samples, 2), torch.zeros(16, 2, args.num_features)
    features = agent.features(k.reparameterize(mean, std, noise))
    batch = k.Batch(obs, mean + std * torch.randn(16, 2), mean, std, values, *torch.randn(2, 16), noise, features, beta)
    return args, agent, parameters_to_vector(agent.parameters()), batch


def solve(whitened, gradient, damping, shape):
    delta = whitened.norm(dim=0) + 1e-8 if shape == "columns" else torch.ones_like(gradient)
    return k.damped_solve(k.Metric(whitened, delta, (whitened / delta) @ whitened.T, True), gradient, damping)


def natural_direction(gradient, jacobian, derivatives, damping, args):
    return k.precondition(gradient, k.make_metric(jacobian, derivatives, args), damping)


def dual_terms(x, y, features):
    return (features(x), features(y)), (x - y).square().sum(-1)


@pytest.mark.parametrize("shape", ["columns", "identity"])
def test_woodbury_is_the_dense_solve(shape):
    b, g = torch.randn(5, 40, **DOUBLE), torch.randn(40, **DOUBLE)
    delta = torch.diag(b.norm(dim=0) + 1e-8) if shape == "columns" else torch.eye(40, **DOUBLE)
    direction, solved = solve(b, g, torch.tensor(0.01, **DOUBLE), shape)
    assert solved
    torch.testing.assert_close(direction, torch.linalg.solve(b.T @ b + 0.01 * delta, g), atol=1e-8, rtol=0)


def test_woodbury_says_when_its_system_is_singular():
    assert not solve(torch.zeros(2, 3), torch.ones(3), torch.tensor(0.0), "identity")[1]


@pytest.mark.parametrize("rule", ["half", "mean", "sqrt"])
def test_c_is_autograds_mixed_second_derivative(rule):
    z, coordinates = torch.randn(6, 4, **DOUBLE), torch.tensor([2, 0, 3])
    spread = torch.cdist(z[:3], z).square().mean()
    h = spread**0.5 if rule == "sqrt" else spread * (0.5 if rule == "half" else 1)
    mixed = torch.func.jacrev(torch.func.grad(lambda u, x: torch.exp(-(u - x).square().sum() / (2 * h))), argnums=1)
    expected = torch.stack([torch.stack([mixed(z[a], x)[i] for x in z]) for a, i in enumerate(coordinates)])
    torch.testing.assert_close(k.kernel_derivatives(z, coordinates, rule), expected)


def test_a_gaussians_natural_gradient_is_known():
    """For z = μ + σ·ξ and θ = (μ, log σ) the Wasserstein information matrix is diag(1, σ²)."""
    std, noise, g = torch.tensor([0.5, 2.0]), torch.randn(5000, 2), torch.tensor([1.0, -2.0, 0.5, 3.0])
    c = k.kernel_derivatives(std * noise, torch.randint(2, (100,)), "mean")
    jacobian = torch.cat([c.mean(1), (c * std * noise).mean(1)], dim=1)
    args = k.Args(kwng_damping_shape="identity", kwng_float64=True)
    direction, trusted = natural_direction(g, jacobian, c, torch.tensor(1e-5), args)
    exact = g / torch.cat([torch.ones(2), std**2])
    assert trusted and (direction - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("float64", [False, True])
def test_the_authors_direction_against_dense_matrices(float64, monkeypatch):
    chosen = spy(monkeypatch, k, "movable_coordinates")
    args, agent, theta, batch = problem(kwng_float64=float64, wasserstein="exact", max_grad_norm=0.3)
    draws, clip = next(k.draw_minibatches(batch, args)), torch.tensor(0.2)
    (direction,), *_ = k.descent_directions(theta, agent, batch, draws, clip, torch.tensor(0.01), k.Metrics(), args)

    def outputs(weights):
        mean, std, values = agent.forward_with(weights, batch.obs[draws.rows])
        z = torch.cat([*(mean + std * noise for noise in draws.noise.unbind(1)), values[:, None]], dim=1)
        return k.objective(weights, agent, batch, draws, clip, args, 0)[0], z

    g, dz = (part.double() for part in torch.autograd.functional.jacobian(outputs, theta))
    c = k.kernel_derivatives(outputs(theta)[1].double(), chosen[0][1], "mean")
    gram, jacobian = torch.einsum("and,bnd->ab", c, c) / 16, torch.einsum("and,ndp->ap", c, dz) / 16
    information = jacobian.T @ torch.linalg.solve(gram + 1e-4 * gram.diag().mean() * torch.eye(5), jacobian)
    expected = torch.linalg.solve(information + 0.01 * torch.diag(information.diag().sqrt() + 1e-8), g)
    torch.testing.assert_close(direction, (0.3 * expected / expected.norm()).float(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("spoil", [0.0, math.nan])
def test_a_failed_factorisation_falls_back_to_the_gradient(spoil):
    g = torch.randn(7)
    direction, trusted = natural_direction(
        g, torch.randn(3, 7), torch.full((3, 4, 2), spoil), torch.tensor(0.1), k.Args()
    )
    assert not trusted and torch.equal(direction, g)


def test_an_uphill_direction_falls_back_to_the_gradient():
    """Rounding can leave BΔ⁻¹Bᵀ smaller than it should be. Here it is made so."""
    g = torch.ones(4)
    metric = k.Metric(whitened=torch.ones(1, 4), delta=torch.ones(4), gram=torch.ones(1, 1), sound=torch.tensor(True))
    direction, trusted = k.precondition(g, metric, torch.tensor(0.1))
    assert not trusted and torch.equal(direction, g)


def test_a_weight_outside_the_embedding_is_damped_like_the_average_one():
    whitened = torch.tensor([[3.0, 0, 1], [4, 0, 0]])
    metric = k.make_metric(whitened, torch.eye(2)[:, None], k.Args(kwng_damping_shape="columns"))
    assert metric.delta.tolist() == pytest.approx([5, 2, 1], rel=1e-3)


@pytest.mark.parametrize(
    ("start", "reduction", "predicted", "expected"),
    [
        (1, 0.24, 2, 1 / 0.85),
        (1, 0.26, 2, 1),
        (1, 0.74, 2, 1),
        (1, 0.76, 2, 0.85),
        (1, 1, -1, 1),
        (1, 1, 0, 1),
        (1e5, 0, 1, 1e5),
        (1e-10, 1, 1, 1e-10),
    ],
)
def test_damping_adapts(start, reduction, predicted, expected):
    damping, _ = k.adapt_damping(*torch.tensor([start, reduction, predicted], **DOUBLE))
    assert damping.item() == pytest.approx(expected, rel=1e-6, abs=0)


def test_a_small_step_has_rho_2():
    args, agent, theta, batch = problem(optimizer="sgd", learning_rate=1e-3)
    metrics = k.learn(
        agent, theta, k.make_optimizers(theta, agent, args), torch.tensor(1.0), batch, torch.tensor(9.0), 0, args
    )
    assert metrics["kwng/rho"] == pytest.approx(2, abs=0.05) and metrics["kwng/damping"] == pytest.approx(0.85)


def test_the_dual_finds_the_entropic_transport_cost():
    """One state with 4,000 pairs is one shared β. The closed form maximises over the coupling's correlation."""
    x, y = 0.5 + 0.6 * torch.randn(1, 4000, 1), 0.4 * torch.randn(1, 4000, 1)
    r = torch.linspace(0, 0.999, 1000)
    closed_form = (0.25 + 0.36 + 0.16 - 2 * r * 0.24 - 0.5 * torch.log(1 - r**2)).min().item()
    phi, cost = dual_terms(x, y, RandomFeatures(1, 100, 0.5))
    beta = k.dual_ascent(torch.zeros(1, 2, 100), phi, cost, 1.0, 0.5, 400)
    assert closed_form == pytest.approx(0.665, abs=1e-3)
    assert k.dual_wasserstein(beta, phi, cost, 1.0) + 1 == pytest.approx(closed_form, abs=0.06)
    assert k.exact_wasserstein(*torch.tensor([0.5, 0.6, 0.0, 0.4]).view(4, 1, 1)) == pytest.approx(0.29)


def test_an_ascent_step_is_autograds():
    phi, cost = dual_terms(torch.randn(3, 5, 2), torch.randn(3, 5, 2), RandomFeatures(2, 8, 1.0))
    beta = torch.randn(3, 2, 8)
    gradient = torch.func.grad(k.dual_wasserstein)(beta, phi, cost, 0.7)
    torch.testing.assert_close(k.dual_ascent(beta, phi, cost, 0.7, 0.1, 1), beta + 0.1 * 3 * gradient)


def test_only_independent_noise_pulls_sigma_down_at_the_old_policy():
    std, noise, features = torch.ones(500, 1, requires_grad=True), torch.randn(2, 500, 10, 1), RandomFeatures(1, 8, 1.0)
    pulls = []
    for new_noise in noise:
        phi, cost = dual_terms(k.reparameterize(torch.zeros(500, 1), std, new_noise), noise[0], features)
        pulls.append(torch.autograd.grad(k.dual_wasserstein(torch.zeros(500, 2, 8), phi, cost, 1.0), std)[0].sum())
    assert pulls[0] == 0 and pulls[1] > 0.1


def test_the_dual_is_minus_its_smoothing_at_the_collecting_policy(monkeypatch):
    """On a real rollout, where `collect` has stored φ(y): the first step has x = y."""
    calls = spy(monkeypatch, k, "descent_directions")
    train("ppo_kwng", "run", total_timesteps=16, dual_smoothing=0.7)
    (_, agent, batch, *_), (_, _, _, metrics) = calls[0]
    y = batch.old_mean[:, None] + batch.old_std[:, None] * batch.old_noise
    torch.testing.assert_close(batch.old_features, agent.features(y))
    assert metrics["wasserstein/dual"] == pytest.approx(-0.7)


def test_beta_belongs_to_the_sample():
    """With the policy still, two shuffled epochs of T steps are 2T steps on each sample's own β."""
    args, agent, theta, batch = problem(kwng=False)
    args.update_epochs, args.num_minibatches = 2, 4
    x = k.reparameterize(*agent(batch.obs)[:2], batch.old_noise)
    terms = dual_terms(x, k.reparameterize(batch.old_mean, batch.old_std, batch.old_noise), agent.features)
    expected = k.dual_ascent(batch.beta, *terms, args.dual_smoothing, args.dual_learning_rate, 2 * args.dual_steps)
    k.learn(
        agent, theta, {"optimizer": torch.optim.SGD([theta], 0.0)}, torch.tensor(1.0), batch, torch.tensor(0.2), 0, args
    )
    torch.testing.assert_close(batch.beta, expected)


@pytest.mark.parametrize("optimizer", ["adam", "momentum", "sgd"])
def test_with_both_ideas_off_it_is_plain_ppo(optimizer):
    args, agent, theta, batch = problem(
        kwng=False, wasserstein="off", optimizer=optimizer, clip_vloss=True, ent_coef=0.1
    )
    args.update_epochs, args.learning_rate, plain = 3, 0.01, copy.deepcopy(agent).requires_grad_()
    stepper = torch.optim.SGD(plain.parameters(), 0.01, momentum=0.9 * (optimizer == "momentum"))
    stepper = torch.optim.Adam(plain.parameters(), 0.01, eps=1e-5) if optimizer == "adam" else stepper
    a, returns = batch.norm_advantages, batch.advantages + batch.old_values
    for _ in range(3):
        mean, std, values = plain(batch.obs)
        new, old = Normal(mean, std), Normal(batch.old_mean, batch.old_std)
        ratio = (new.log_prob(batch.actions) - old.log_prob(batch.actions)).sum(1).exp()
        clipped = batch.old_values + (values - batch.old_values).clamp(-0.2, 0.2)
        loss = torch.max(-a * ratio, -a * ratio.clamp(0.8, 1.2)) - 0.1 * new.entropy().sum(1)
        loss = loss + args.vf_coef * 0.5 * torch.max((values - returns) ** 2, (clipped - returns) ** 2)
        stepper.zero_grad()
        loss.mean().backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), args.max_grad_norm)
        stepper.step()
    k.learn(agent, theta, k.make_optimizers(theta, agent, args), torch.tensor(1.0), batch, torch.tensor(0.2), 0, args)
    torch.testing.assert_close(parameters_to_vector(agent.parameters()), parameters_to_vector(plain.parameters()))


@pytest.mark.parametrize(("every", "steps"), [(1, [16, 32, 48, 64, 80, 96]), (5, [16, 48, 96])])
def test_the_damping_adapts_as_often_as_its_flag_says_across_rollouts(every, steps):
    """A rollout has two gradient steps."""
    assert [step for step, _ in scalars(train("ppo_kwng", "run", kwng_adapt_every=every))["kwng/damping"]] == steps


def test_schedules():
    base = dict(learning_rate=1.0, num_envs=1, num_steps=10, total_timesteps=100, clip_coef=0.2)
    assert k.schedule(30, k.Args(**base, anneal_clip=True)) == pytest.approx((0.7, 0.14))
    stepped = k.Args(**base, anneal_lr=False, lr_decay_every=2, lr_decay_factor=2)
    assert [k.schedule(step, stepped)[0] for step in range(0, 60, 10)] == [1, 1, 0.5, 0.5, 0.25, 0.25]


def test_a_linear_policys_metric_nears_the_exact_one_from_below():
    """For x = w·s + b + σ·ξ and θ = (w, b, log σ), the exact matrix is E[∂xᵀ∂x] with ∂x = (s, 1, σ·ξ)."""
    obs, noise = torch.randn(2, 600, 1, **DOUBLE)
    weights = {name: torch.tensor([value], **DOUBLE) for name, value in dict(w=0.8, b=0.3, log_std=-0.4).items()}

    def behaviour(weights):
        return torch.cat([obs, weights["w"] * obs + weights["b"] + weights["log_std"].exp() * noise], dim=1)

    slopes = torch.cat([obs, torch.ones_like(obs), math.exp(-0.4) * noise], dim=1)
    exact, shares = slopes.T @ slopes / 600, []
    for basis in (2, 8, 64):
        jacobian, derivatives = k.kernel_jacobian(behaviour, weights, torch.arange(basis), "half")
        whitened = k.make_metric(jacobian, derivatives, k.Args()).whitened
        assert torch.linalg.eigvalsh(exact - whitened.T @ whitened).min() > 0
        shares.append((whitened.square().sum() / exact.trace()).item())
    assert shares == sorted(shares) and shares[-1] > 0.6


def test_a_fixed_length_step_has_that_length_in_the_metric():
    whitened, g = torch.randn(5, 30, **DOUBLE), 100 * torch.randn(30, **DOUBLE)
    step = k.unit_length(solve(whitened, g, torch.tensor(0.05, **DOUBLE), "identity")[0], g)
    assert (whitened @ step).square().sum() + 0.05 * step.square().sum() == pytest.approx(1)
    assert not k.unit_length(torch.zeros(3), torch.zeros(3)).any()


@pytest.mark.parametrize(("every", "estimates"), [("rollout", 6), ("minibatch", 12)])
def test_how_often_the_metric_is_estimated(every, estimates, monkeypatch):
    calls = spy(monkeypatch, k, "estimate_metrics")
    logged = scalars(train("ppo_kwng", "run", kwng_every=every, kwng_basis=64))  # more than there are states
    assert len(calls) == estimates and {share for _, share in logged["kwng/fallback_share"]} == {0}


@pytest.mark.parametrize("shared", [True, False])
def test_the_dual_penalty_is_its_equation(shared):
    args, agent, _, batch = problem(shared_noise=shared, dual_smoothing=0.7, dual_learning_rate=0.3)
    (mean, std, _), noise = agent(batch.obs), torch.randn_like(batch.old_noise)
    x = mean[:, None] + std[:, None] * (batch.old_noise if shared else noise)
    y = batch.old_mean[:, None] + batch.old_std[:, None] * batch.old_noise

    def dual(beta):
        f = sum(torch.einsum("bjd,bd->bj", agent.features(side), beta[:, i]) for i, side in enumerate([x, y]))
        return (f - 0.7 * torch.exp((f - (x - y).norm(dim=2) ** 2) / 0.7)).mean()

    beta = batch.beta
    for _ in range(2):
        beta = beta + 0.3 * 16 * torch.func.grad(dual)(beta)
    torch.testing.assert_close(k.wasserstein_penalty(mean, std, agent, batch, noise, args, 2), (dual(beta), beta))


LEARN = dict(env_id="toy_envs:Aim-v0", total_timesteps=2048, num_envs=8, num_steps=16, hidden_size=32, update_epochs=3)
LEARN |= dict(learning_rate=6e-3, gamma=0.5, eval_every=0, checkpoint_every=0, kwng_basis=16)
EMBEDDINGS = {
    "actions": lambda mean, std, values, noise, obs: k.reparameterize(mean, std, noise).flatten(1),
    "values": lambda mean, std, values, noise, obs: values[:, None],
}


@pytest.mark.parametrize("embedding", [None, *EMBEDDINGS])
@pytest.mark.parametrize("flags", [{}, AUTHORS], ids=["default", "authors"])
def test_both_networks_learn_whatever_is_embedded(embedding, flags, monkeypatch):
    if embedding:
        monkeypatch.setattr(k, "embed", EMBEDDINGS[embedding])
    if flags and embedding == "values":  # with ε at its floor, V could not even change its mean
        flags = flags | dict(kwng_damping=1.0, kwng_adapt_every=0)
    flags = flags | dict(total_timesteps=3072) if flags else flags
    # The authors' estimator removes the directions that it finds, so it needs more kinds of state than basis points.
    folder = train("ppo_kwng", "run", {"distractors": 8, "clock": True}, **LEARN | flags)
    assert final_return(folder) > (2.25 if flags else 2.5)  # a blind policy gets 2, and an untrained one 2 ± 0.01
    explained = [share for _, share in scalars(folder)["losses/explained_variance"]]
    assert explained[0] < 0.1 and sorted(explained[8:])[-2] > 0.2  # twice in the second half


@pytest.mark.parametrize(
    ("used", "cosine", "other"), [("actor", "cosine", "critic_cosine"), ("critic", "critic_cosine", "cosine")]
)
def test_one_networks_metric_can_be_off_with_both_optimizers_as_they_are(used, cosine, other):
    folder = train("ppo_kwng", "run", kwng_networks=used, total_timesteps=16, kwng_damping=1e-3)
    points = scalars(folder)
    assert points[f"kwng/{other}"][0][1] == pytest.approx(1) and points[f"kwng/{cosine}"][0][1] < 0.99
    assert saved(folder)["state"]["critic_optimizer"]["param_groups"][0]["momentum"] == 0.8

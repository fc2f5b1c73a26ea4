"""Each term of the scripts' main equations, on numbers that are small enough to work out on paper.

`TERMS[algorithm]` has (function, term, what the copy makes of it, the right value). Where it can, a case leaves only
its own term standing, so that a wrong term fails its own cases and no others.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import nn, tensor

from common.harness import Sizes

SIZES = Sizes((1,), 2, low=(-1, -1), high=(1, 1))
MEAN, STD, VALUE = tensor([0.5, -1.0]), tensor([1.0, 2.0]), 1.0
ACTIONS = tensor([[1.5, -1.0], [0.5, 3.0]])


def linear(weights, biases):
    layer = nn.Linear(len(weights[0]), len(weights))
    layer.load_state_dict({"weight": tensor(weights).float(), "bias": tensor(biases).float()})
    return layer


# ---- PPO. The policy is N((0.5, −1), (1, 2)²), and V is 1.


def gaussian_agent(script):
    agent = script.Agent(SIZES, script.Args())
    agent.actor[4], agent.critic[4] = linear([[0] * 64] * 2, MEAN.tolist()), linear([[0] * 64], [VALUE])
    (log_std,) = [weight for name, weight in agent.named_parameters() if name.endswith("log_std")]
    log_std.data = STD.log()
    return agent


def ppo(script, ratios=(1, 1), advantages=(0, 0), returns=(1, 1), vf_coef=0, ent_coef=0, beta=0, old_shift=0):
    """The loss on two samples, whose probabilities have changed by `ratios`. The clip range is 0.2."""
    args, agent = script.Args(vf_coef=vf_coef, ent_coef=ent_coef, clip_coef=0.2), gaussian_agent(script)
    obs, ratios, advantages, returns = torch.zeros(2, 1), *(tensor(x).float() for x in (ratios, advantages, returns))
    if script.ALGORITHM == "plain_ppo":
        old = torch.distributions.Normal(MEAN, STD).log_prob(ACTIONS).sum(1) - ratios.log()
        return script.ppo_loss(agent, script.Batch(obs, ACTIONS, old, advantages, returns), args)[0]
    actions = MEAN.expand(2, 2)  # where a Gaussian's density is inversely proportional to its σ
    old_mean, old_std = actions + old_shift, STD * torch.stack([ratios, torch.ones(2)], dim=1)
    rest = torch.zeros(2), returns, advantages
    if script.ALGORITHM == "ppo_kl":
        batch = script.Batch(obs, torch.zeros(2, 0), actions, torch.cat([old_mean, old_std.log()], 1), *rest)
        return script.ppo_loss(agent, batch, torch.arange(2), tensor(beta), args)[0]
    batch = script.Batch(obs, actions, old_mean, old_std, *rest, None, None, None)
    return script.ppo_loss(*agent(obs), batch, tensor(0.2), args)[0]


PPO = [
    ("the surrogate, where the ratio is within the clip range", dict(ratios=(1.1, 0.9), advantages=(2, -1)), -0.65),
    (
        "the clipping of a ratio that has gone far the way that A favours",
        dict(ratios=(1.5, 0.5), advantages=(2, -1)),
        -0.8,
    ),
    ("the minimum, where the ratio has gone the wrong way for A", dict(ratios=(0.5, 1.5), advantages=(2, -1)), 0.25),
    ("the value loss", dict(returns=(3, 0), vf_coef=0.4), 0.5),
    ("the entropy bonus", dict(ent_coef=0.1), -0.353102),
]
PPO = [("ppo_loss", term, partial(ppo, **case), right) for term, case, right in PPO]


def log_prob(script, action, std=STD):
    agent = gaussian_agent(script)
    agent.log_std.data = std.log()
    return agent.log_prob(torch.zeros(3, 1), action.expand(3, 2))


def change_of_log_prob(script, action, std):
    return log_prob(script, action, std) - log_prob(script, MEAN, torch.ones(2))


LOG_PROB = [
    ("the constant, at the mean of a policy with σ = 1", lambda s: log_prob(s, MEAN, torch.ones(2)), [-1.837877] * 3),
    (
        "the squared distance from the mean",
        lambda s: change_of_log_prob(s, MEAN + tensor([1, 2]), torch.ones(2)),
        [-2.5] * 3,
    ),
    ("the term in log σ", lambda s: change_of_log_prob(s, MEAN, STD), [-0.693147] * 3),
    ("the division of the distance by σ", lambda s: log_prob(s, MEAN + tensor([0, 4])) - log_prob(s, MEAN), [-2] * 3),
]


# ---- TD3 and DDPG. The actor gives tanh(s) in both dimensions, and a critic is `bias` + `slope`·a₀ + `level`·s.


def off_policy_agent(script, biases=(0, 0), slope=0, level=0):
    agent = script.Agent(
        SIZES, script.Args(exploration="gaussian") if script.ALGORITHM == "ddpg_replay" else script.Args()
    )
    critics = [nn.Sequential(linear([[level, slope, 0]], [bias])) for bias in biases]
    if script.ALGORITHM == "ddpg_replay":
        agent.actor.network, agent.critic = linear([[1], [1]], [0, 0]), critics[0]
    else:
        agent.actor, agent.critics = nn.Sequential(linear([[1], [1]], [0, 0]), nn.Tanh()), nn.ModuleList(critics)
    return agent


def transitions(script, rows, reward=0.0, terminated=0.0, next_obs=0.0):
    values = dict(obs=-7.0, rewards=reward, next_obs=next_obs, terminated=terminated)
    columns = {name: torch.full((rows, 1), float(value)) for name, value in values.items()}
    return script.Batch(**dict.fromkeys(script.Batch._fields) | columns | {"actions": torch.full((rows, 2), 0.25)})


def targets(script, rows=2, gamma=1.0, noise=(0.0, 0.5), critics=None, **transition):
    """y for each of `rows` equal transitions."""
    agent, batch = off_policy_agent(script, **critics or {}), transitions(script, rows, **transition)
    if script.ALGORITHM == "ddpg_replay":
        return script.td_target(agent, batch, torch.randn(rows, 2), script.Args(gamma=gamma))
    args = script.Args(gamma=gamma, policy_noise=noise[0], noise_clip=noise[1])
    if script.ALGORITHM == "plain_td3":
        return script.td_target(agent, batch, args)
    return script.td_target(agent, batch, batch.rewards, torch.randn(rows, 2), args)


def spread_of_targets(script, noise, measure, next_obs=0.0):
    return measure(targets(script, 400_000, noise=noise, next_obs=next_obs, critics=dict(slope=1))).round(decimals=2)


TARGET = [
    ("the reward", dict(reward=3), 3),
    ("the discount of the next value", dict(gamma=0.5, critics=dict(biases=(4, 4))), 2),
    ("the next value after a termination", dict(terminated=1, critics=dict(biases=(4, 4))), 0),
    ("the state that the critic values", dict(next_obs=2, critics=dict(level=1)), 2),
    ("the target actor's next action", dict(next_obs=math.atanh(0.6), critics=dict(slope=1)), 0.6),
]
TWINS = [
    ("the choice between the two critics, where the first is lower", dict(critics=dict(biases=(2, 5))), 2),
    ("the choice between the two critics, where the second is lower", dict(critics=dict(biases=(5, 2))), 2),
]
TARGET, TWINS = (
    [("td_target", term, partial(targets, **case), [[y]] * 2) for term, case, y in cases] for cases in (TARGET, TWINS)
)
SMOOTHING = [
    (
        "td_target",
        "the standard deviation of the smoothing noise",
        lambda s: spread_of_targets(s, (0.1, 0.9), torch.std),
        0.1,
    ),
    ("td_target", "the clip of the smoothing noise", lambda s: spread_of_targets(s, (0.5, 0.3), torch.max), 0.3),
    ("td_target", "the bound on the next action", lambda s: spread_of_targets(s, (0.5, 0.3), torch.max, 9.0), 1),
]
SATURATION = [("saturation", "the penalty", lambda s: s.saturation(tensor([[2.0, -4.5]])), 2)]


def plain_critic_loss(script, biases):
    agent = off_policy_agent(script, biases, slope=4)
    return script.critic_loss(agent, transitions(script, 2), torch.ones(2, 1))


def twin_actor_loss(script, obs, **critics):
    return script.actor_loss(off_policy_agent(script, **critics), torch.full((2, 1), obs))


TWIN_ACTOR = [
    (
        "actor_loss",
        "the first critic's value",
        lambda s: twin_actor_loss(s, math.atanh(0.5), biases=(3, 1), slope=2),
        -4,
    ),
    ("actor_loss", "the weight of the saturation penalty", lambda s: twin_actor_loss(s, 4.5), 0.4),
]


# ---- Linear algebra


def conjugate_gradient(script, iterations, part=0, target=(1.0, 2.0)):
    matrix = tensor([[4.0, 1.0], [1.0, 3.0]])
    return script.conjugate_gradient(lambda v: matrix @ v, tensor(target), iterations)[part]


def damped_solve(script, whitened, delta=(1, 1), damping=1.0, part=0):
    whitened, delta = tensor([whitened]).float(), tensor(delta).float()
    metric = script.Metric(whitened, delta, (whitened / delta) @ whitened.T, tensor(True))
    return script.damped_solve(metric, tensor([3.0, 6.0]), damping)[part]


def noise_of(script, samples, weights):
    return script.posterior_noise(tensor(samples).float().view(-1, 1, 1), tensor(weights).float().view(-1, 1, 1))


def survivors(script, parents, children, champion=0):
    return script.select(np.array(parents, float), np.array(children, float), champion)


TERMS = {
    "plain_ppo": [("log_prob", *term) for term in LOG_PROB] + PPO,
    "ppo_kl": [
        *PPO,
        ("ppo_loss", "the KL penalty", lambda s: ppo(s, ratios=(2, 2), beta=0.5, old_shift=1), 0.715926),
        ("adapt_beta", "β after too large a KL", lambda s: s.adapt_beta(tensor(2.0), tensor(0.021), 0.01), 3),
        ("adapt_beta", "β after too small a KL", lambda s: s.adapt_beta(tensor(2.0), tensor(0.004), 0.01), 1),
        ("adapt_beta", "β after a KL near the target", lambda s: s.adapt_beta(tensor(2.0), tensor(0.019), 0.01), 2),
    ],
    "trpo": [
        ("conjugate_gradient", "the length of the first move", lambda s: conjugate_gradient(s, 1), [0.25, 0.5]),
        ("conjugate_gradient", "the residual's norm after one move", lambda s: conjugate_gradient(s, 1, 1), 0.559017),
        (
            "conjugate_gradient",
            "the direction of the second move",
            lambda s: conjugate_gradient(s, 2),
            [1 / 11, 7 / 11],
        ),
        (
            "conjugate_gradient",
            "standing still at a residual of 0",
            lambda s: conjugate_gradient(s, 2, 0, (0.0, 0.0)),
            [0, 0],
        ),
        (
            "critic_loss",
            "the squared error",
            lambda s: s.critic_loss(linear([[2]], [1]), torch.ones(2, 1), tensor([1, 3]), 0),
            1,
        ),
        (
            "critic_loss",
            "the L2 penalty",
            lambda s: s.critic_loss(linear([[2]], [1]), torch.ones(2, 1), tensor([3, 3]), 0.1),
            0.5,
        ),
    ],
    "ppo_kwng": [
        *PPO,
        ("exact_wasserstein", "the means' part", lambda s: s.exact_wasserstein(ACTIONS, STD, ACTIONS + 2, STD), 8),
        ("exact_wasserstein", "the part of σ", lambda s: s.exact_wasserstein(ACTIONS, STD, ACTIONS, 3 * STD), 20),
        ("damped_solve", "the factor 1/ε, where B is 0", lambda s: damped_solve(s, (0, 0), damping=2.0), [1.5, 3]),
        ("damped_solve", "the factor Δ⁻¹, where B is 0", lambda s: damped_solve(s, (0, 0), (3, 2)), [1, 3]),
        ("damped_solve", "the part that the metric removes", lambda s: damped_solve(s, (1, 1)), [0, 3]),
        (
            "damped_solve",
            "the ε inside the small system, by the ratio of two entries",
            lambda s: torch.div(*damped_solve(s, (1, 1), damping=4.0)),  # a ratio, in which the factor 1/ε cancels
            1 / 3,
        ),
        ("damped_solve", "the Δ⁻¹ in BΔ⁻¹g", lambda s: damped_solve(s, (1, 1), (1, 2)), [0.6, 1.8]),
        (
            "damped_solve",
            "the second result, which is False (0) for a singular system",
            lambda s: damped_solve(s, (0, 0), damping=0.0, part=1),
            False,
        ),
    ],
    "plain_td3": [
        *TARGET + TWINS + SMOOTHING + SATURATION + TWIN_ACTOR,
        ("critic_loss", "the first critic's error", lambda s: plain_critic_loss(s, (2, 0)), 4),
        ("critic_loss", "the second critic's error", lambda s: plain_critic_loss(s, (0, 3)), 9),
    ],
    "td3_uncertainty": [
        *TARGET + TWINS + SMOOTHING + SATURATION + TWIN_ACTOR,
        ("posterior_noise", "the centring of the samples", lambda s: noise_of(s, (5, 5), (1, 2)), [[0]]),
        ("posterior_noise", "the weighted sum of two samples", lambda s: noise_of(s, (1, -1), (3, 1)), [[2]]),
        (
            "posterior_noise",
            "the division by √(K − 1)",
            lambda s: noise_of(s, (1, -1, 0, 0, 0), (3, 1, 0, 0, 0)),
            [[1]],
        ),
    ],
    "ddpg_replay": [
        *TARGET + SATURATION,
        (
            "correlation_factor",
            "C of two dimensions",
            lambda s: s.correlation_factor(tensor([[0.6]]), 2),
            [[[1, 0], [0.6, 0.8]]],
        ),
        (
            "correlation_factor",
            "C's third row",
            lambda s: s.correlation_factor(tensor([[0, 0.6, 0.8]]), 3)[0, 2],
            [0.6, 0.64, 0.48],
        ),
        ("log_det", "the variances' part", lambda s: s.log_det(tensor([[-1.0, -2]]), tensor([[0.0]])), [-3]),
        ("log_det", "the correlations' part", lambda s: s.log_det(torch.zeros(1, 2), tensor([[0.6]])), [-0.446287]),
    ],
    "ga_eps": [
        ("select", "the order of the survivors, fittest first", lambda s: survivors(s, (9, 1, 5), (0, -1)), [0, 2, 1]),
        ("select", "the children's numbers, after the parents'", lambda s: survivors(s, (9, 1, 2), (3, 4)), [0, 4, 3]),
        (
            "select",
            "the place of a champion that is not the fittest",
            lambda s: survivors(s, (9, 1, 5), (0,), 1),
            [1, 0, 2],
        ),
        ("select", "a tie between a parent and a child", lambda s: survivors(s, (9, 5), (5, 0)), [0, 2]),
        ("cross", "the child", lambda s: s.cross(tensor(2.0), tensor(6.0), tensor(0.5)), 3),
        ("spread_factor", "β on both sides of u = ½", lambda s: s.spread_factor(np.array([0.125, 0.875]), 1), [0.5, 2]),
    ],
}

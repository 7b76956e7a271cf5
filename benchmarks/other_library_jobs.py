"""More steps with other people's libraries and with host calls, in the format of library_jobs.py."""

import io
import logging
import random
import time
from collections import deque

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.jobs import mlp, tensors_of
from benchmarks.library_jobs import baselines_agent, descend, graph_job, ode_job, reporting, training


def sb3_dqn_train():
    agent = baselines_agent("DQN", "CartPole-v1", learning_starts=999)
    return agent.train, (1, 32), tensors_of(agent.policy)


def sb3_td3_train():
    agent = baselines_agent("TD3", "Pendulum-v1", learning_starts=999, policy_kwargs={"net_arch": [64, 64]})
    return agent.train, (2, 64), tensors_of(agent.policy)


def sb3_predict():
    agent = baselines_agent("A2C", "CartPole-v1")
    return agent.predict, (np.zeros(4, dtype=np.float32),), list


def pyg_sage():
    return graph_job("SAGEConv", range(20, 44, 2))


def ode_rk4():
    return ode_job("odeint", method="rk4")


def replay_sample():
    """A batch is drawn from a deque with `random`."""
    model = mlp(4, 64, 2)
    memory = deque((torch.randn(4), torch.randn(2)) for _ in range(256))

    def loss_of():
        x, y = map(torch.stack, zip(*random.sample(memory, 8), strict=True))
        return F.smooth_l1_loss(model(x), y)

    return training(model, loss_of, ())


def numpy_between():
    """A controller that clips its action with NumPy, between two networks."""
    policy, plant = mlp(4, 32, 2).requires_grad_(False), mlp(6, 32, 4).requires_grad_(False)

    def step(state):
        action = np.clip(policy(state).numpy(), -0.1, 0.1)
        return state + 0.1 * plant(torch.cat([state, torch.from_numpy(action)]))

    return step, (torch.randn(4),), list


def logged_with_a_clock():
    logger = logging.Logger("steps")
    logger.addHandler(logging.StreamHandler(io.StringIO()))
    return reporting(lambda count, loss: logger.info("%d: %.3f at %f", count, loss, time.perf_counter()))


def printed_before_backward():
    """The host call stands between the forward and the backward pass."""
    model, sink = mlp(16, 64, 4), io.StringIO()
    optimizer = torch.optim.Adam(model.parameters())

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        print(f"{loss:.3f}", file=sink)
        return descend(optimizer, loss)

    return step, (torch.randn(32, 16), torch.randint(4, (32,))), tensors_of(model, optimizer)


def masked_loss():
    """The number of rows in the loss depends on the data."""
    model = mlp(16, 64, 1)
    args = torch.randn(32, 16), torch.randn(32, 1)
    return training(model, lambda x, y: F.mse_loss(model(x)[y > 0], y[y > 0]), args)


def ode_adjoint():
    """The backward pass is a solver of its own, inside an autograd Function."""
    return ode_job("odeint_adjoint", method="rk4")


def torchmetrics_update():
    import torchmetrics

    model = mlp(16, 64, 4).requires_grad_(False)
    metrics = [torchmetrics.Accuracy("multiclass", num_classes=4), torchmetrics.MeanMetric()]

    def step(x, y):
        logits = model(x)
        metrics[0].update(logits, y)
        metrics[1].update(F.cross_entropy(logits, y))

    return step, (torch.randn(32, 16), torch.randint(4, (32,))), lambda: [each.compute() for each in metrics]


def matched_loss():
    """SciPy pairs the predictions with the targets, between the forward and the backward pass."""
    from scipy.optimize import linear_sum_assignment

    model = mlp(16, 64, 2)

    def loss_of(x, targets):
        costs = (model(x)[:, None] - targets).square().sum(-1)
        return costs[linear_sum_assignment(costs.detach().numpy())].mean()

    return training(model, loss_of, (torch.randn(8, 16), torch.randn(8, 2)))


JOBS = [
    sb3_dqn_train, sb3_td3_train, sb3_predict, pyg_sage, ode_rk4, replay_sample, numpy_between, logged_with_a_clock,
    printed_before_backward, masked_loss, ode_adjoint, torchmetrics_update, matched_loss,
]  # fmt: skip

"""The loops of loops.py as a JAX user rewrites them, with `lax.scan` and `lax.while_loop`: the peer to beat.

Each function takes the torch job's ``calls`` and returns a function that makes all of them and waits. The weights and
the random streams are JAX's own, so these are for timing only. A new length costs JAX a compilation, in the warm-up.
"""

import jax
import jax.numpy as jnp
import optax
from jax import lax, random

from benchmarks.jax_jobs import descend, f32, mlp, run


def calling(step, state, calls):
    """`step(state, *args)` returns the next state and a result. The state's buffers are donated."""
    step, state = jax.jit(step, donate_argnums=0), jax.tree.map(jnp.copy, state)
    calls = [[jnp.asarray(each.numpy()) for each in args if hasattr(each, "numpy")] for args in calls]

    def call():
        nonlocal state
        for args in calls:
            state, result = step(state, *args)
            jax.block_until_ready(result)

    return call


def ppo_iteration(calls):
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4, eps=1e-5))
    weights = mlp(4, 64, 64, 2), mlp(4, 64, 64, 1)

    def move(state, actions, key):
        _, speed, angle, spin = state.T
        push = (20 * f32(actions) - 10 + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
        turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (0.5 * (4 / 3 - 0.1 * jnp.cos(angle) ** 2 / 1.1))
        moved = state + 0.02 * jnp.stack([speed, push - 0.05 * turn * jnp.cos(angle) / 1.1, spin, turn], 1)
        done = (abs(moved[:, 0]) > 2.4) | (abs(moved[:, 2]) > 0.21)
        return jnp.where(done[:, None], random.uniform(key, (4, 4), f32, -0.05, 0.05), moved), f32(done)

    def chosen(logits, actions):
        return jnp.take_along_axis(logits, actions[:, None], 1)[:, 0]

    def step(state):
        weights, slots, poles, key = state
        key, rolling, shuffling = random.split(key, 3)

        def act(poles, keys):
            logits = jax.nn.log_softmax(run(weights[0], poles))
            actions = random.categorical(keys[0], logits)
            following, done = move(poles, actions, keys[1])
            return following, (poles, actions, chosen(logits, actions), run(weights[1], poles)[:, 0], done)

        def back(carried, row):
            (running, following), (value, done) = carried, row
            running = 1 + 0.99 * following * (1 - done) - value + 0.99 * 0.95 * (1 - done) * running
            return (running, value), running

        poles, (seen, actions, log_probs, values, dones) = lax.scan(act, poles, random.split(rolling, (128, 2)))
        last = jnp.zeros(4, f32), run(weights[1], poles)[:, 0]
        advantages = lax.scan(back, last, (values, dones), reverse=True)[1]
        batch = [
            each.reshape(512, *each.shape[2:]) for each in (seen, actions, log_probs, advantages, advantages + values)
        ]

        def update(carried, picked):
            x, action, old, advantage, returns = (each[picked] for each in batch)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

            def loss(weights):
                logits = jax.nn.log_softmax(run(weights[0], x))
                ratio = jnp.exp(chosen(logits, action) - old)
                surrogate = jnp.minimum(advantage * ratio, advantage * ratio.clip(0.8, 1.2)).mean()
                entropy = -(jnp.exp(logits) * logits).sum(1).mean()
                return 0.5 * ((run(weights[1], x)[:, 0] - returns) ** 2).mean() - surrogate - 0.01 * entropy

            return descend(optimizer, loss, *carried)[:2], None

        order = jax.vmap(lambda key: random.permutation(key, 512))(random.split(shuffling, 4)).reshape(16, 128)
        return (*lax.scan(update, (weights, slots), order)[0], poles, key), dones.sum()

    return calling(step, (weights, optimizer.init(weights), jnp.zeros((4, 4), f32), random.PRNGKey(0)), calls)


def epoch(calls):
    optimizer, weights = optax.adam(1e-3), mlp(20, 64, 64, 5)

    def step(state, x, y):
        weights, slots, key = state
        key, now = random.split(key)

        def update(carried, picked):
            def loss(weights):
                logits = run(weights, x[picked], jax.nn.relu)
                return optax.softmax_cross_entropy_with_integer_labels(logits, y[picked]).mean(), logits

            (value, logits), gradients = jax.value_and_grad(loss, has_aux=True)(carried[0])
            updates, slots = optimizer.update(gradients, carried[1], carried[0])
            return (optax.apply_updates(carried[0], updates), slots), (value, (logits.argmax(1) == y[picked]).sum())

        order = random.permutation(now, len(x))[: len(x) // 32 * 32].reshape(-1, 32)  # the short batch is dropped
        carried, (losses, right) = lax.scan(update, (weights, slots), order)
        return (*carried, key), (losses.mean(), right.sum())

    return calling(step, (weights, optimizer.init(weights), random.PRNGKey(0)), calls)


def recurrent_training(calls):
    optimizer, weights = optax.adam(1e-3), (mlp(40, 32), mlp(40, 32), mlp(32, 1))

    def step(state, inputs, goals):
        def loss(weights):
            def cell(hidden, x):
                both = jnp.concatenate([x, hidden], 1)
                gate = jax.nn.sigmoid(run(weights[0], both))
                hidden = gate * hidden + (1 - gate) * jnp.tanh(run(weights[1], both))
                return hidden, run(weights[2], hidden)

            return ((lax.scan(cell, jnp.zeros((8, 32), f32), inputs)[1] - goals) ** 2).mean()

        *state, value = descend(optimizer, loss, *state)
        return tuple(state), value

    return calling(step, (weights, optimizer.init(weights)), calls)


def simulation(calls):
    def slope(t, y):
        return jnp.stack([y[:, 1], -jnp.sin(y[:, 0]) - 0.3 * y[:, 1] + 0.2 * jnp.cos(t)], 1)

    def advance(y, t, h=0.01):
        a = slope(t, y)
        b = slope(t + h / 2, y + h / 2 * a)
        c = slope(t + h / 2, y + h / 2 * b)
        y = y + h / 6 * (a + 2 * b + 2 * c + slope(t + h, y + h * c))
        return y, y

    return calling(lambda state, y: (state, lax.scan(advance, y, 0.01 * jnp.arange(calls[0][1]))[1][::10]), (), calls)


def metropolis(calls):
    x, y = random.normal(random.PRNGKey(0), (100, 5)), random.bernoulli(random.PRNGKey(1), shape=(100,)) * 1.0

    def log_density(w):
        return -optax.sigmoid_binary_cross_entropy(x @ w, y).sum() - 0.5 * (w**2).sum()

    def step(key, w):
        key, first, second = random.split(key, 3)

        def propose(carried, drawn):
            proposal = carried[0] + 0.2 * drawn[0]
            density = log_density(proposal)
            accepted = jnp.log(drawn[1]) < density - carried[1]
            carried = jnp.where(accepted, proposal, carried[0]), jnp.where(accepted, density, carried[1])
            return carried, (carried[0], accepted)

        drawn = random.normal(first, (1000, 5)), random.uniform(second, (1000,))
        chain, accepted = lax.scan(propose, (w, log_density(w)), drawn)[1]
        return key, (chain, accepted.sum())

    return calling(step, random.PRNGKey(2), calls)


def sinkhorn(calls):
    def step(state, cost):
        kernel, share = jnp.exp(-cost / 0.03), 1 / len(cost)

        def scale(carried):
            v = share / (kernel.T @ carried[0])
            u = share / (kernel @ v)
            return u, v, abs(u / carried[0] - 1).max()

        ones = jnp.ones(len(cost))
        u, v, _ = lax.while_loop(lambda carried: carried[2] >= 1e-9, scale, (ones, ones, jnp.float64(1)))
        return state, (u[:, None] * kernel * v * cost).sum()

    return calling(step, (), calls)

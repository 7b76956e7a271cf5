"""The suite again, in JAX. Each function takes the state dict of the torch module first."""

import jax
import jax.numpy as jnp


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def layer_norm(weights, name, x):
    return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def add_one(weights, x):
    return x + 1


def pendulum(weights, angle, speed):
    for _ in range(10):
        speed -= 0.01 * (9.8 * jnp.sin(angle) + 0.1 * speed)
        angle += 0.01 * speed
    return angle, speed


def rms_norm(weights, x):
    return weights["weight"] * x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def mlp(weights, x):
    for layer in range(0, 16, 2):
        x = jax.nn.gelu(linear(weights, layer, x), approximate=False)
    return x


def lstm_step(weights, x, h, c):
    i, f, g, o = jnp.split(linear(weights, "from_input", x) + linear(weights, "from_state", h), 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def gpt_blocks(weights, x):
    for block in range(4):
        qkv = linear(weights, f"{block}.qkv", layer_norm(weights, f"{block}.norm1", x))
        q, k, v = (each.reshape(*x.shape[:2], 4, -1) for each in jnp.split(qkv, 3, -1))
        x += linear(weights, f"{block}.out", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        hidden = linear(weights, f"{block}.up", layer_norm(weights, f"{block}.norm2", x))
        x += linear(weights, f"{block}.down", jax.nn.gelu(hidden, approximate=False))
    return x

"""Random Python functions with branches, loops, host calls, errors, writes and gradients, as stories."""

import math
import random
import textwrap
from types import SimpleNamespace

import numpy as np
import torch

from tests.step_harness import raised

CALLS = 10
_SIMPLE = (
    "{a} = {b} * 0.5 + {c}.tanh()",
    "{a} = ({b} * weight).sin()",
    "{a} = {b} + torch.rand(3, dtype=torch.float64)",
    "{a} = {b} * (count % 3)",
    "{a} = {b} + random.random()",
    "{a} = {b} + torch.from_numpy(np.random.rand(3))",
    "{a} = {b} - table[index]",
    "{a} = helper({b}, {c})",
    "table.add_({a}.detach(), alpha=0.1)",
    "table[index] = {a}.detach().mean()",
    "count += 1",
    "state.calls += 1",
    "state.last = {a}.detach()",
    "{a} = {b} + state.last",
    "log.append({a}.sum().item())",
    "log.append(f'{{{a}[0]:.3f}} {{count}}')",
    "look()",
    "state.gradient = torch.autograd.grad(({a}.detach() * weight).cos().sum(), weight)",
    "({a}.detach() * weight).square().sum().backward()",
    "weight.grad = None",
    "if {a}.sum() > 2: return {b}, count",
    "if {a}[0] < -1: raise ValueError(count)",
)
_BLOCKS = (
    "if {a}.sum() > {b}.sum():\n{first}\nelse:\n{second}",
    "if count % 2:\n{first}",
    "for _ in range(2):\n{first}",
    "for _ in range(12):\n{first}\n    if {a}[1] > 1.5: break",
    "try:\n{first}\nfinally:\n    state.cleanups += 1\n    table.mul_(0.5)",
    "try:\n{first}\nexcept (IndexError, ValueError):\n{second}",
    "with torch.no_grad():\n{first}",
)


#: What the bodies of long loops are made of. A Repeat can take all of it, but for a rare host call or error.
_IN_LOOPS = (
    *(each for each in _SIMPLE if not any(word in each for word in ("random.", "look", "f'", "helper", "backward"))),
    "{a} = ({b} * weight + {c}).tanh()",
    "{a}, {b} = {b}, {a}",
    "{a} = {b}.sin() + rows[i]",
    "{a} = rows[i]",
    "{a} = {b}.detach()",
    "{a} = {b}.flip(0) * (rows[0] * table).cos()",
    "{a} = {b} * math.cos(time) + i / 40",
    "time += 0.25",
    "time = {a}.mean().item()",
    "rows[i] = {a}.detach().sin()",
    "kept.append({a})",
    "{a} = ({b} + kept[-1]).sin()",
    "state.count = state.calls * 2 - i",
    "if i % 9 == 8: continue",
    "if i == 17: look()",
    "if i > 20 and {a}[0] > 0.8: break",
)
_LOOP_HEADS = (
    "for i in range(24):",
    "for i in reversed(range(24)):",
    "for i, z in enumerate(rows):",
    "i = -1\n    while (i := i + 1) < 23 and x.sum() < 5:",
)
_BLOCKS_IN_LOOPS = (*_BLOCKS[:3], *_BLOCKS[4:], "if i % 3 == 1:\n{first}\nelse:\n{second}")


def _statements(rng, count, depth, simple=_SIMPLE, compound=_BLOCKS):
    lines = []
    for _ in range(count):
        names = {each: rng.choice("xyz") for each in "abc"}
        if depth and rng.random() < 0.35:
            blocks = {
                each: _statements(rng, rng.randint(1, 3), depth - 1, simple, compound) for each in ("first", "second")
            }
            lines.append(rng.choice(compound).format(**names, **blocks))
        else:
            lines.append(rng.choice(simple).format(**names))
    return textwrap.indent("\n".join(lines), "    ")


def source_for(seed):
    rng = random.Random(seed)
    return (
        f"def helper(x, y):\n    z = x.cos() * y.sin() + x.tanh()\n    {rng.choice(['pass', 'look()'])}\n    return z\n"
        f"def step(x, y, index, count):\n    z = x - y\n{_statements(rng, 6, 2)}\n    return x + y + z, count\n"
    )


def loop_source_for(seed):
    """A function that is mostly one long loop."""
    rng = random.Random(seed)
    body = textwrap.indent(_statements(rng, rng.randint(3, 6), 1, _IN_LOOPS, _BLOCKS_IN_LOOPS), "    ")
    return (
        "def step(x, y, index, count):\n    z, time, kept = x - y, 0.0, [x]\n"
        f"    {rng.choice(_LOOP_HEADS)}\n        x = (x + y * 0.5).sin()\n{body}\n"
        "    return x + y + z + torch.stack(kept).sum(0), count, time, i\n"
    )


def story_for(seed, source_for=source_for, calls=CALLS):
    def story(jit):
        weight, table = torch.randn(3, dtype=torch.float64, requires_grad=True), torch.zeros(3, dtype=torch.float64)
        state, log = SimpleNamespace(calls=0, cleanups=0, last=table.clone()), []

        def look():
            """Cannot be traced, and notes all the state that it finds."""
            log.append((random.random(), state.calls, len(log), weight.grad is None, torch.is_grad_enabled()))
            log.append(table.clone())

        scope = {"torch": torch, "np": np, "random": random, "look": look, "math": math}
        scope["rows"] = rows = torch.randn(24, 3, dtype=torch.float64)
        scope |= {"weight": weight, "table": table, "state": state, "log": log}
        exec(compile(source_for(seed), f"generated_{seed}.py", "exec"), scope)
        step = jit(scope["step"])
        for call in range(calls):
            x, y = (torch.randn(3, dtype=torch.float64) for _ in range(2))
            result = raised(step, x, y, torch.tensor([7 if call % 4 == 3 else call % 3]), call)
            if isinstance(result[0], torch.Tensor) and result[0].requires_grad:
                # The parts of a gradient may be added in another order.
                yield torch.autograd.grad(result[0].sum(), weight)[0].round(decimals=8)
            yield result, rows, table, table._version, weight.grad, state, log

    return story

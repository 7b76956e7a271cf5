"""The sweep behind `fastexec.codegen.inductor.is_better_at`: chains as programs, against torch.compile.

python -m benchmarks.compile_rule
"""

import functools
from unittest import mock

import torch
from tabulate import tabulate

import fastexec
from benchmarks.workloads import chain_of_500k
from examples.timing import best_seconds
from fastexec.codegen import inductor

CHAINS = {
    "2 cheap operations": lambda x, y: x * y + 1,
    "6 cheap operations": lambda x, y: ((x * y + 1) * x - y).relu() * 0.5,
    "11 with functions": chain_of_500k()[0],
    "RMS norm": lambda x, y: y[0] * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    "softmax by hand": lambda x, y: (e := (x - x.amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True),
}
SIDES = (256, 512, 724, 1024, 2048)


def speed_of_program(chain, side):
    calls, args = {}, torch.randn(2, side, side)
    for to_inductor in (False, True):
        with mock.patch.object(inductor, "is_better_at", return_value=to_inductor):
            calls[to_inductor] = functools.partial(fastexec.jit(chain, compile=True), *args)
            torch.testing.assert_close(calls[to_inductor](), chain(*args), rtol=1e-4, atol=1e-4)
    seconds = best_seconds(calls)
    return seconds[True] / seconds[False]


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = [(name, *(speed_of_program(chain, side) for side in SIDES)) for name, chain in CHAINS.items()]
    print(tabulate(rows, ("program's speed, on", *(f"{side}x{side}" for side in SIDES)), "github", floatfmt=".2f"))

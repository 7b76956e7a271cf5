"""`executor` gives eager's bits for every operator on lists of tensors, and for the plain ones that they call."""

import itertools
import math

import pytest
import torch

import fastexec
from fastexec.compat.torch_ops import schema_of
from fastexec.graph.calls import leaves, map_leaves
from fastexec.passes.table import RULES
from tests.kernels.trials import twin
from tests.native import run_natively

HALVES = (torch.bfloat16, torch.float16)


def overloads():
    """The table has some names that torch does not, such as in-place forms."""
    for name in RULES:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        kinds = {str(each.type) for each in schema_of(op).arguments if not each.has_default_value()} if op else {None}
        if (packet.startswith("_foreach") or "Scalar" in overload) and kinds <= set(operands(torch.float32, (), 1)):
            yield op


def operands(dtype, shape, number):
    """One for each type in a schema."""

    def tensor(shape):
        values = torch.randn(shape) * 3
        if values.numel() > 4:
            values[:4] = torch.tensor([math.nan, math.inf, 0.0, -0.0])
        return values.to(dtype)

    return {
        "List[Tensor]": [tensor(shape), tensor(()), tensor((1,))],
        "Tensor": tensor(shape),
        "number": number,
        "List[number]": [number, number * 7, number / 3],
    }


def call_of(op, dtype, number):
    args, kwargs, is_foreach = [], {}, "foreach" in op.name()
    for argument in schema_of(op).arguments:
        kind = str(argument.type)
        given = operands(dtype, () if is_foreach and kind == "Tensor" else (70,), number)
        if kind in given and argument.kwarg_only:
            kwargs[argument.name] = given[kind]
        elif kind in given:
            args.append(given[kind])
    return lambda *args: op(*args, **kwargs), args


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
def test_every_rule_rounds_its_numbers_as_eager_does(dtype):
    natively = 0
    for op, number in itertools.product(overloads(), (0.9, 257)):  # bfloat16 holds neither
        function, args = call_of(op, dtype, number)
        mine, theirs = map_leaves(twin, args), map_leaves(twin, args)
        try:
            expected = function(*theirs)
        except RuntimeError:  # such as a bitwise operator
            continue
        results, program = run_natively(function, *mine, exact=True)
        pair = list(leaves((results, mine))), list(leaves((expected, theirs)))
        torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True, msg=lambda text, op=op: f"{op}: {text}")
        natively += not program.dispatched
    assert natively > 120


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("native", [True, False])
def test_a_factor_that_changes_is_rounded_as_in_eager(dtype, native):
    def decay(tensors, factor):
        torch._foreach_mul_(tensors, factor)
        torch._foreach_mul_(tensors, [factor, 1.1])
        torch.ops.aten.mul_.Scalar(tensors[0], 0.7)
        tensors[0].mul_(factor)

    jitted = fastexec.jit(decay, strict=True, fastexec_native=native)
    for step in range(8):
        mine = [torch.randn(70).to(dtype), torch.randn(()).to(dtype)]
        theirs = map_leaves(twin, mine)
        jitted(mine, 0.9 + step / 77)
        decay(theirs, 0.9 + step / 77)
        torch.testing.assert_close(mine, theirs, rtol=0, atol=0)
    assert f"calls: {8 if native else 0} natively" in fastexec.explain(jitted)

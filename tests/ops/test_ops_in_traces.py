"""Dispatcher ops work in a trace with no further registration."""

import itertools

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import fastexec

import thunder

DEFINERS = pytest.mark.parametrize("define", [fastexec.custom_op, torch.library.custom_op], ids=["ours", "torchs"])
names = (f"op{number}" for number in itertools.count())


@DEFINERS
@pytest.mark.parametrize("spelling", ["object", "packet", "overload"])
def test_registered_backward(jit, define, spelling):
    name = next(names)

    @define(f"in_traces::{name}", mutates_args=())
    def scale(x: Tensor, factor: float = 3.0) -> Tensor:
        return torch.from_numpy(x.detach().numpy() * factor)

    scale.register_fake(lambda x, factor=3.0: torch.empty_like(x))
    scale.register_autograd(lambda ctx, grad: (grad * 7, None))
    packet = getattr(torch.ops.in_traces, name)
    op = {"object": scale, "packet": packet, "overload": packet.default}[spelling]
    x = torch.ones(2, requires_grad=True)
    result = jit(lambda x: op(x * 2, factor=2).sum())(x)
    assert (result.item(), torch.autograd.grad(result, x)[0].tolist()) == (8, [14, 14])


@DEFINERS
def test_redefining_runs_the_new_body_in_cached_traces(jit, define):
    name = next(names)

    def make(amount):
        @define(f"in_traces::{name}", mutates_args=("x",))
        def add(x: Tensor) -> None:
            x.add_(amount)

        return add

    def fn(x):
        getattr(torch.ops.in_traces, name)(x)
        return x * 2

    jitted, kept = jit(fn), []
    for amount in (1, 10, 100):
        kept.append(make(amount))
        assert jitted(torch.zeros(1)).item() == 2 * amount


@DEFINERS
def test_equal_mutating_calls_are_not_merged_or_dropped(jit, define):
    @define(f"in_traces::{next(names)}", mutates_args="unknown")
    def bump(x: Tensor) -> None:
        x.numpy()[...] += 1

    def fn(x):
        bump(x)
        before = x * 1
        bump(x)
        bump(x[:1])
        return before

    x, eager = torch.zeros(2), torch.zeros(2)
    assert_close((jit(fn)(x), x, x._version), (fn(eager), eager, eager._version))


@DEFINERS
def test_a_missing_fake_kernel_names_the_op_and_the_fix(define):
    name = next(names)

    @define(f"in_traces::{name}", mutates_args=())
    def double(x: Tensor) -> Tensor:
        return x * 2

    with pytest.raises(fastexec.FallbackError, match=rf"(?s){name}.*no fake kernel.*register_fake"):
        fastexec.jit(lambda x: double(x), strict=True)(torch.ones(1))
    jitted = fastexec.jit(lambda x: double(x))
    assert jitted(torch.ones(1)).item() == 2 and "no fake kernel" in fastexec.explain(jitted)


def test_library_ops_with_several_overloads(jit):
    library = torch.library.Library("in_traces", "FRAGMENT")
    library.define("fill.one(Tensor(a!) x) -> Tensor(a!)")
    library.define("fill.value(Tensor(a!) x, float value) -> Tensor(a!)")
    for key in ("CPU", "Meta"):
        library.impl("fill.one", lambda x: x.fill_(1), key)
        library.impl("fill.value", lambda x, value: x.fill_(value), key)

    def fn(x):
        return torch.ops.in_traces.fill(x) * 2 + torch.ops.in_traces.fill(x, 5.0)

    assert jit(fn)(torch.zeros(1)).item() == 7
    library._destroy()


def test_aten_ops_with_out_arguments(jit):
    def fn(x, out):
        torch.ops.aten.add.out(x, x, out=out)
        return torch.ops.aten.mm(out, x)

    x, out = torch.randn(2, 2), torch.empty(2, 2)
    jitted = jit(fn)
    assert_close((jitted(x, out), out), (2 * x @ x, 2 * x))
    assert thunder.cache_misses(jitted) == 1

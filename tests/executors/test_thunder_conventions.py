import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastexec

import thunder
import thunder.examine
import thunder.torch as ltorch
from thunder.core.proxies import TensorProxy
from thunder.core.trace import from_trace
from thunder.core.transform_common import Transform
from thunder.core.transforms import add_transform, get_grad, grad, put_grad
from thunder.extend import OperatorExecutor


def symbols(trace):
    return [bsym.sym.name for bsym in trace.bound_symbols]


def has_region(jitted):
    return any(name.startswith("fastexec") for name in symbols(thunder.last_traces(jitted)[-1]))


@pytest.mark.parametrize(
    "route",
    [
        lambda model: thunder.jit(model, executors=["fastexec"]),
        lambda model: thunder.jit(model, executors=["fastexec_compile"]),
        lambda model: thunder.jit(model, executors=[*thunder.get_default_executors(), fastexec.executor]),
        lambda model: thunder.compile(model, recipe="fastexec"),
        lambda model: thunder.compile(model, plugins="fastexec"),
        lambda model: thunder.compile(model, recipe="fastexec", plugins="fastexec"),
    ],
)
@torch.no_grad()
def test_ways_in_keep_every_guard(route):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU()), torch.randn(4, 3)
    jitted = route(model)
    for slope in (0.1, 0.5):
        model[1].negative_slope = slope
        assert_close(jitted(x), model(x))
    assert has_region(jitted)


@pytest.fixture
def marked_gelu():
    """An executor whose gelu and its gradient are off by a known amount."""
    executor = OperatorExecutor("marked")
    op = executor.register_operator("marked_gelu", meta=lambda a: TensorProxy(like=a), fn=lambda a: F.gelu(a) + 100)

    def with_gradient(a, **options):
        result = op(a)
        put_grad(a, get_grad(result) * 7)
        return result

    executor.register_implementation(
        ltorch.gelu,
        checker=lambda a, **options: a.ndim == 1,
        execution_transform=lambda a, **options: op(a),
        grad_transform=with_gradient,
    )
    return executor


@pytest.mark.parametrize("comes_first", [True, False])
@pytest.mark.parametrize("ours", [fastexec.executor, fastexec.compile_executor], ids=["lean", "compiled"])
def test_a_users_executor_takes_what_it_accepts(marked_gelu, ours, comes_first):
    jitted = thunder.jit(lambda x: F.gelu(x * 2) + 1, executors=[marked_gelu, ours][:: 1 if comes_first else -1])
    x = torch.ones(3)
    assert_close(jitted(x), F.gelu(x * 2) + 101)
    assert "marked_gelu" in symbols(thunder.last_traces(jitted)[-1]) and has_region(jitted)
    assert_close(jitted(x[None]), F.gelu(x[None] * 2) + 1)
    jitted(x.requires_grad_()).sum().backward()
    assert x.grad.tolist() == [14, 14, 14]


def test_an_executor_that_replaces_a_function(jit):
    def slow(a, b):
        raise AssertionError

    executor = OperatorExecutor("replacing")
    op = executor.register_operator("quick", meta=lambda a, b: TensorProxy(like=a), fn=torch.add, replaces=slow)
    jitted = jit(lambda x: slow(x.mul_(2), x) * op(x, x), executors=[executor])
    assert jitted(torch.ones(2)).tolist() == [16, 16]
    assert symbols(thunder.last_traces(jitted)[-1]).count("quick") == 2


class SinToCos(Transform):
    def __init__(self):
        self.optimised = []

    def transform_traces_pre_prologue(self, prologue, computation, epilogue, **options):
        new = from_trace(computation)
        new.bound_symbols = [
            bsym.from_bsym(sym=ltorch.cos, subsymbols=()) if bsym.sym is ltorch.sin else bsym
            for bsym in computation.bound_symbols
        ]
        return prologue, new, epilogue

    def transform_trace_post_optimization(self, trace, **options):
        self.optimised.append(trace)
        return trace


def test_a_users_transform(jit):
    def fn(x):
        return torch.sin(x * 2) + 1 if x.dtype == torch.float32 else x

    transform, x = SinToCos(), torch.ones(3)
    for jitted in (jit(fn, transforms=[transform]), add_transform(jit(fn), transform=transform)):
        assert_close(jitted(x), (x * 2).cos() + 1)
        assert has_region(jitted) and transform.optimised[-1] is thunder.last_traces(jitted)[-1]


def test_a_transform_that_changes_nothing_leaves_eagers_gradients():
    x = torch.tensor([1.0, 1.0, 0.0], requires_grad=True)
    output = fastexec.jit(lambda x: x.max() + x.abs().sum(), transforms=[Transform()])(x)
    assert "Fastexec" in output.grad_fn.name()
    assert torch.autograd.grad(output, x)[0].tolist() == [1.5, 1.5, 0]


def test_thunders_grad_transform():
    x = torch.ones(3, requires_grad=True)
    assert_close(grad(fastexec.jit(lambda x: x.sin() * 2))(x)[0], 2 * x.detach().cos())


@torch.no_grad()
def test_overrides_apply_while_other_members_stay_live(jit):
    class Identity(Transform):
        def transform_module(self, module):
            module._overrides_parameters["weight"] = nn.Parameter(torch.eye(3))

    model, x = nn.Linear(3, 3), torch.randn(4, 3)
    jitted = jit(model, transforms=[Identity()])
    assert_close(jitted(x), x + model.bias)
    model.bias = nn.Parameter(torch.ones(3))
    assert_close(jitted(x), x + 1)
    assert_close(dict(jitted.state_dict()), {"weight": torch.eye(3), "bias": torch.ones(3)})
    assert_close(jitted.double()(x.double()), x.double() + 1)


def test_functions_in_thunders_language(jit):
    jitted = jit(lambda x: ltorch.sin(thunder.clang.add(x, 1)))
    for _ in range(2):
        assert_close(jitted(torch.zeros(3)), torch.ones(3).sin())
    assert (thunder.cache_hits(jitted), thunder.cache_misses(jitted), has_region(jitted)) == (1, 1, True)


def test_no_caching():
    jitted = fastexec.jit(lambda x: x + 1, cache="no caching")
    assert [jitted(torch.ones(1)).item() for _ in range(3)] == [2, 2, 2]
    assert (thunder.cache_hits(jitted), thunder.cache_misses(jitted)) == (0, 3)


def test_symbolic_values(jit):
    jitted = jit(lambda x, number: x.sin() * number, cache="symbolic values")
    for size, number in ((2, 2), (2, 3), (5, 4)):
        assert_close(jitted(torch.ones(size), number), torch.ones(size).sin() * number)
    assert thunder.cache_misses(jitted) == 1
    by_size = jit(lambda x: x * x.shape[0], cache="symbolic values")
    assert [by_size(torch.ones(size))[0].item() for size in (2, 3)] == [2, 3]


def test_disable_torch_autograd():
    assert not fastexec.jit(nn.Linear(2, 2), disable_torch_autograd=True)(torch.ones(2)).requires_grad


def test_examine(capsys):
    jitted = fastexec.jit(lambda x: x.sin() + 1)
    jitted(torch.ones(2))
    assert [bsym.sym.name for bsym in thunder.examine.get_fusion_symbols(thunder.last_traces(jitted)[-1], False)] == [
        "fastexec0"
    ]
    thunder.examine.examine(jitted, torch.ones(2))
    assert "appears to be working as expected" in capsys.readouterr().out


def test_inside_a_function_on_thunders_own_path(jit):
    inner = jit(lambda x: x.sin())
    inner(torch.zeros(1))
    assert_close(thunder.jit(lambda x: inner(x) + 1)(torch.zeros(1)), torch.ones(1))

"""Calls of the kinds that compilers get wrong: on every route, and on tensors large enough for torch.compile."""

import pytest
import torch
import torch.nn.functional as F

import fastexec
from fastexec.codegen import inductor
from fastexec.thunder.partition import Engine
from tests.native import graph_of
from tests.scenarios.edges import EDGES, ERRORS, INF, NAN, cycle, wave
from tests.sweeps.observations import Case, autocast
from tests.sweeps.routes import BACKENDS, EXECUTORS, judge, regions_made


def assert_served(case, routes):
    fails = case.name.removesuffix(" in inference") in ERRORS
    for route, verdict, reason in judge(case, routes):
        allowed = ("raises" if fails else "native", "dynamo")
        assert verdict in allowed, f"{route}: {reason}"


@pytest.mark.parametrize("name", EDGES)
def test_small(name):
    assert_served(EDGES[name](37), EXECUTORS if name.endswith(" in inference") else EXECUTORS + BACKENDS)


@pytest.mark.parametrize("name", [name for name in EDGES if not name.endswith(" in inference")])
def test_on_two_threads(name):
    torch.set_num_threads(2)
    assert_served(EDGES[name](20_003), ["compile_executor"])


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a.T @ b,
        lambda a, b: (a * b + 1).sum(),
        lambda a, b: ((a * b + 1) * 2).sum(0),
        lambda a, b: ((a - b).square() * 2 + 1).mean(),
        lambda a, b: a.view(-1).dot(b.view(-1)),
        lambda a, b: torch.stack([a.var(), a.norm(), F.mse_loss(a, b), a.view(-1).logsumexp(0), a[:, 0].cumsum(0)[-1]]),
    ],
)
def test_long_sums_are_about_as_exact_as_eagers(function, compile):
    a, b = torch.rand(2**20, 4), torch.rand(2**20, 4)
    exact = function(a.double(), b.double())
    ours, eagers = (
        ((each(a, b) - exact) / exact).abs() for each in (fastexec.jit(function, compile=compile), function)
    )
    assert (ours <= 10 * eagers + 1e-6).all()


def everything_allowed(a, b):
    """Each operator of the allow-list. Ratios and logarithms show relative errors."""
    pointwise = a + b, a - a, 1 - a, a * 0, a / a, a.abs(), a.relu(), a.clone(), a**2, a**3, torch.where(a < b, a, b)
    functions = torch.tanh, torch.sin, F.silu, lambda x: F.gelu(x, approximate="tanh")
    logarithms = [each.log() for each in (a.exp(), a.sigmoid(), a.sqrt(), a.rsqrt(), a.reciprocal(), a.cos().abs())]
    reductions = b.sum(1), b.mean(0), a.amax(1), a.amin(0), a.softmax(1), b.log_softmax(1), F.layer_norm(b + 99, [37])
    signs = [1 / each for each in (-a, a * 0, a + 0, 0 - a, a.relu(), a.abs())]
    return *pointwise, *[each(a) / a for each in functions], *logarithms, *reductions, *signs, a == a, a != b, a >= 0.1


def test_what_inductor_is_allowed_is_right_on_special_values():
    special = [0.0, -0.0, 1e-10, -3e-30, 0.1, 1.0, -2.5, 20.0, -60.0, 88.0, 3e19, INF, -INF, NAN]
    a, b = cycle(special, 37 * 5).view(5, 37).clone(), wave(5, 37)
    a[0] = b[0]
    with regions_made() as regions:
        results = fastexec.jit(everything_allowed, compile=True, fastexec_native=False)(a, b)
    assert [(each.engine, each.compiled_calls) for each in regions] == [(Engine.INDUCTOR, 1)]
    pairs = enumerate(zip(results, everything_allowed(a, b), strict=True))
    assert not [at for at, pair in pairs if not torch.allclose(*pair, rtol=1e-4, atol=1e-4, equal_nan=True)]


@pytest.mark.parametrize(
    "function",
    [
        *(torch.expm1, torch.erf, torch.sinh, torch.acosh, torch.argmax, torch.floor),
        *(lambda a: a // 0.1, lambda a: a % 0.1, lambda a: a.minimum(a * 0), lambda a: 2**a, lambda a: a.long() * 7),
        *(lambda a: a.add_(1), lambda a: a[a[0].long()], lambda a: (a > 0).amax(1), lambda a: a * 1e39),
        *(lambda a: torch.addmm(a, a, a, beta=0), lambda a: a.sum(), lambda a: F.avg_pool1d(a, 3, ceil_mode=True)),
        *(lambda a: (a + a.t()).sum(1), lambda a: (a[:, ::2] * 2).sum(1), lambda a: a[:, None] @ a.t()[..., None]),
    ],
)
def test_what_inductor_gets_wrong_is_kept_from_it(function):
    assert not inductor.allows(graph_of(function, torch.ones(300, 300))[0].nodes)


def chain(a, b):
    return ((a * b + 1).tanh() * b).sigmoid().sum(-1)


def chain_and_swap(a, b):
    kept = a.clone()
    a.copy_((b * 2 + 1).tanh().expm1())
    b.copy_(kept)


@pytest.mark.parametrize(
    ("function", "transposes", "engine"),
    [(chain, False, Engine.INDUCTOR), (chain, True, Engine.NATIVE), (chain_and_swap, False, Engine.NATIVE)],
)
def test_large_chains(function, transposes, engine):
    a, b = torch.randn(2, 66, 66, 258)
    case = Case("chain", function, (a.clone(), b.mT.contiguous().mT if transposes else b.clone()))
    with regions_made() as regions:
        assert_served(case, ["compile_executor"])
    assert [each.engine for each in regions] == [engine]


@pytest.mark.parametrize("name", ["swap", "0-dim torch.float64 in place", "beta=0 with NaN", "overlapping add"])
def test_without_the_native_library(name):
    ((_, verdict, reason),) = judge(EDGES[name](37), ["torch.compile"])
    assert verdict in ("lean", "raises"), reason


@pytest.mark.parametrize(
    "case",
    [
        Case("bilinear", lambda a, w: F.bilinear(a, a, w) * 2, (wave(3, 8), wave(8, 8, 8)), mode=autocast),
        Case("pinv", lambda a: torch.linalg.pinv(a) * 2, (wave(3, 2),), mode=autocast),
        Case("cov", lambda a: a.cov() * 2, (wave(3, 4),), mode=autocast),
        Case(
            "eig",
            lambda a: torch.linalg.eig(a),
            (torch.tensor([[0.0, 2], [-1, 1]], requires_grad=True),),
            differentiates=True,
        ),
    ],
    ids=lambda case: case.name,
)
def test_what_fakes_do_not_show_runs_as_it_is(case):
    assert [verdict for _, verdict, _ in judge(case, EXECUTORS)] == ["lean", "lean"]

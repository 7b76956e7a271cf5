"""What the two executors make of a trace."""

import gc
import linecache
import shutil
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fastexec
from benchmarks.workloads import OTHERS, SUITE
from fastexec.source import source_of
from fastexec.thunder.fusion import regions_in
from tests.processes import ROOT, run_code

import thunder


def source(jitted):
    return source_of(thunder.compile_stats(jitted).last_computation)


def regions(jitted):
    return regions_in(thunder.last_traces(jitted)[-1:])


@pytest.mark.parametrize("workload", SUITE + OTHERS, ids=lambda workload: workload.__name__)
@torch.no_grad()
def test_workloads_are_one_region(jit, workload):
    function, args = workload()
    jitted = jit(function)
    assert_close(jitted(*args), function(*args), rtol=1e-4, atol=1e-5)
    (region,) = regions(jitted)
    assert (region.program.calls, region.declined.reasons) == (1, {})
    if jit.keywords["compile"]:
        assert region.program.dispatched == []
    else:
        assert_close(jitted(*args), function(*args), rtol=0, atol=0)


def test_lean_source_has_no_no_ops_and_no_needless_switches():
    def fn(x):
        with torch.no_grad():
            unused = x.cos()  # noqa: F841
            y = F.dropout(x.contiguous().float(), training=False).to(x.device)
            return torch.add(y, 1, alpha=1).sin()

    jitted = fastexec.jit(fn, fastexec_native=False)
    assert_close(jitted(torch.ones(2)), fn(torch.ones(2)))
    assert source(jitted).splitlines()[1:] == ["    t1 = add(x, constant)", "    t2 = sin(t1)", "    return (t2,)"]


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.bool]
)
@pytest.mark.parametrize("shape", [(), (37,)])
@pytest.mark.parametrize("native", [False, True])
def test_scalars_give_eagers_bits(dtype, shape, native):
    def fn(x):
        return [(x + n, n + x, x * n, n * x, x / n, n / x) for n in (0.1, 3, -0.0, 1e39, 2**40 + 1, True, float("nan"))]

    x = (100 * torch.rand(shape)).to(dtype)
    assert_close(fastexec.jit(fn, fastexec_native=native)(x), fn(x), rtol=0, atol=0, equal_nan=True)


def test_intermediates_are_freed_early(jit):
    made = []

    @fastexec.custom_op("frees::make", mutates_args=())
    def make(x: torch.Tensor) -> torch.Tensor:
        result = x + sum(each() is not None for each in made)
        made.append(weakref.ref(result))
        return result

    make.register_fake(torch.empty_like)
    # Each call sees only its own argument alive.
    assert jit(lambda x: make(make(make(make(x)))))(torch.zeros(1)).item() == 3


def test_generated_source_goes_with_its_function():
    jitted = fastexec.jit(lambda unshared: unshared + 1)
    jitted(torch.ones(1))
    filename = thunder.compile_stats(jitted).last_computation.__code__.co_filename
    assert filename in linecache.cache
    del jitted
    gc.collect()
    assert filename not in linecache.cache


def test_modes_are_restored_when_a_switched_block_raises(jit):
    def fn(x, index):
        with torch.no_grad(), torch.autocast("cpu"):
            return (x @ x)[index]

    jitted, x = jit(fn), torch.ones(2, 2, requires_grad=True)
    assert_close(jitted(x, torch.tensor([1])), fn(x, torch.tensor([1])))
    with pytest.raises(IndexError):
        jitted(x, torch.tensor([5]))
    assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (True, False)


def test_inference_mode_inside_the_function(jit):
    def fn(x):
        with torch.inference_mode():
            inside = x * 2
        return inside, x + 1

    results = jit(fn)(torch.ones(2, requires_grad=True))
    assert [(each.is_inference(), each.requires_grad) for each in results] == [(True, False), (False, True)]


def test_autocast_is_compiled_with_explicit_casts():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), torch.randn(2, 4)
    jitted = fastexec.jit(model, compile=True)
    with torch.no_grad(), torch.autocast("cpu"):
        assert_close(jitted(x), model(x))
    assert [region.is_compiled for region in regions(jitted)] == [True]


def test_random_ops_keep_eagers_stream_and_do_not_split_regions():
    def fn(x):
        for _ in range(3):
            x = x.tanh() + torch.randn(4)
        return x

    jitted, results = fastexec.jit(fn, compile=True), []
    for route in (fn, jitted):
        torch.manual_seed(3)
        results.append((route(torch.ones(4)), route(torch.ones(4)), torch.rand(1)))
    assert_close(*results)
    assert [region.is_compiled for region in regions(jitted)] == [True]


def test_sizes_that_depend_on_data(jit):
    def fn(x):
        return x[x > 0].exp().sum() + x.nonzero().sum()

    jitted = jit(fn)
    for x in (torch.tensor([1.0, -1, 2]), torch.tensor([0.0, -1, -2])):
        assert_close(jitted(x), fn(x))
    assert thunder.cache_misses(jitted) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda table, index: F.one_hot(index, 3) * table,
        lambda table, index: F.embedding(index, table) + 1,
        lambda table, index: F.cross_entropy(table[:1], index),
        lambda table, index: table.gather(0, index[None]) + 1,
    ],
)
def test_an_index_out_of_range_raises_as_in_eager(jit, fn):
    jitted, table = jit(fn), torch.randn(3, 3)
    assert_close(jitted(table, torch.tensor([1])), fn(table, torch.tensor([1])))
    for index in (torch.tensor([-1]), torch.tensor([3])):
        with pytest.raises((IndexError, RuntimeError)) as expected:
            fn(table, index)
        with pytest.raises(expected.type):
            jitted(table, index)


def test_a_float64_scalar_stays_an_input():
    jitted = fastexec.jit(lambda x, scale: x * scale, compile=True)
    for scale in (2.0, 3.0):
        assert jitted(torch.ones(2), torch.tensor(scale, dtype=torch.float64)).tolist() == [scale, scale]


def test_equal_regions_compile_once():
    first, second = (fastexec.jit(fn, compile=True) for fn in (lambda a: a.erf() - 7, lambda other: other.erf() - 7))
    assert_close(first(torch.ones(5)), second(torch.ones(5)))
    assert regions(second)[0].status == "compiled to a native program, from the memory cache"


def chain(x, y):
    return (x * y + 1).sin() * x - (y * 3).tanh()


@pytest.mark.parametrize(("size", "status"), [(2048, "compiled by torch.compile"), (64, "compiled to a native")])
def test_only_a_long_chain_on_large_tensors_goes_to_torch_compile(size, status):
    jitted, (x, y) = fastexec.jit(chain, compile=True), torch.randn(2, size, size)
    with torch.autocast("cpu"):
        assert_close(fastexec.no_autocast(jitted)(x, y), chain(x, y))
    (region,) = regions(jitted)
    assert region.status.startswith(status)
    assert f"{int(size == 64)} natively, {int(size > 64)} by torch.compile" in fastexec.explain(jitted)


def test_without_native_code_torch_compile_gets_what_is_allowed(monkeypatch):
    def fn(x, index):
        return (x.cos() + 11)[index].add_(1)

    seen, compile = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda fn, **options: seen.append((fn, options)) or compile(fn, **options))
    jitted, args = fastexec.jit(fn, compile=True, fastexec_native=False), (torch.ones(2), torch.tensor([1]))
    assert_close(jitted(*args), fn(*args))
    assert [each.status for each in regions(jitted)] == ["compiled by torch.compile", "lean"]
    ((given, options),) = seen
    assert options["fullgraph"] and not hasattr(given, "__wrapped__")
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def test_without_a_compiler_and_a_library_it_warns_once_and_runs_lean(tmp_path):
    code = """
        import warnings, torch, fastexec
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert fastexec.jit(lambda x: x + 1)(torch.ones(1)).item() == 2 and not caught
            for factor in (2, 3):
                assert fastexec.jit(lambda x: x * factor, compile=True)(torch.ones(1)).item() == factor
        print(*[each.message for each in caught if "fastexec" in str(each.message)], sep="\\n")
    """
    shutil.copytree(ROOT / "fastexec", tmp_path / "fastexec", ignore=shutil.ignore_patterns("built"))
    environment = {"CXX": "no-such-compiler", "FASTEXEC_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": ""}
    (line,) = run_code(code, cwd=tmp_path, **environment).stdout.splitlines()
    assert "runs it uncompiled" in line and "Install g++" in line

"""Compiled regions give eager's results, and compiling one leaves no trace."""

import gc
import math
import sys
import weakref

import pytest
import torch

from fastexec.compat import inductor
from fastexec.compiler import CompileError, afresh, compile_region
from fastexec.compiler.compiled import clear_memory_cache
from fastexec.compiler.extension import load_extension
from fastexec.compiler.steps import Unlinkable
from fastexec.compiler.torch_compile import capture
from tests.compiler_harness import (
    DECLINED,
    assert_equals_eager,
    decline,
    is_linked,
    is_one_native_call,
    output_of,
    region_of,
    start_python,
    threads,
)

both_ways = pytest.mark.parametrize("native", [True, False], ids=["native", "wrapper"])


@both_ways
def test_inputs_and_outputs_keep_their_order(native):
    region = region_of("unused, a, b", "early = b * 2", "return a - b, early, a.sum()")
    assert_equals_eager(region, [torch.ones(2), torch.randn(5), torch.randn(5)], native=native)


@both_ways
def test_constants_and_no_inputs(native):
    lines = ["table = torch.tensor([1.0, 2.0, 5.0] * 5)", "return table * half, torch.arange(3), table.sort()[0]"]
    assert_equals_eager(region_of("", *lines, half=torch.tensor(0.5)), [], native=native)


@both_ways
def test_equal_outputs_stay_distinct(native):
    region = region_of("x", "y = x + 1", "return y, y.clone(), x + 1, x.clone(), x * 1, x.t().contiguous().t()")
    assert_equals_eager(region, [torch.randn(3, 4)], native=native)


@both_ways
def test_outputs_have_eager_strides(native):
    lines = ["return x.t() + 1, (x * 2)[1:, ::2], (x * 3).sum(0).expand(2, 4), x.mean(1, keepdim=True)"]
    assert_equals_eager(region_of("x", *lines), [torch.randn(3, 4)], native=native)


def test_empty_tensors_and_regions():
    region = region_of("x, w", "return x + 1, x.sum(0), x @ w, torch.empty(0, 2)")
    assert_equals_eager(region, [torch.randn(0, 3), torch.randn(3, 2)])
    assert compile_region(region_of("x", "return ()"), [torch.ones(1)]).bind(decline)(torch.ones(1)) == ()


def test_example_inputs_may_alias_and_require_grad():
    x = torch.randn(4, requires_grad=True)
    run = compile_region(region_of("a, b", "return (a - 2 * b,)"), [x, x], disk_cache=False).bind(decline, single=True)
    other = torch.randn(4)
    torch.testing.assert_close(run(x, other), x.detach() - 2 * other)
    assert not run(x, x).requires_grad


@both_ways
def test_mutation(native):
    lines = ["before = x * 2", "x.add_(y)", "cache.index_copy_(0, at, x[None])", "return before, x.clone()"]
    region = region_of("x, y, cache, at", *lines, bumps=((0, 1), (2, 1)))
    assert_equals_eager(region, [torch.randn(4), torch.randn(4), torch.zeros(3, 4), torch.tensor([1])], native=native)


def test_backward_ops():
    lines = [
        "_, mean, rstd = aten.native_layer_norm(x, [8], w, w, 1e-5)",
        "dx, dw, db = aten.native_layer_norm_backward(g, x, [8], mean, rstd, w, w, [True, True, True])",
        "return aten.gelu_backward(dx, x), dw, db, aten.mm(g.t(), x), aten.sum(g, [0])",
    ]
    compiled = assert_equals_eager(region_of("g, x, w", *lines), [torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)])
    assert is_one_native_call(compiled)


def test_special_values_survive():
    x = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 0.0, -1.0] * 4)
    region = region_of("x", "return x * 0, x + 0.0, x - x, x.atan().sin(), x.sqrt(), x[5].rsqrt()")
    compiled = assert_equals_eager(region, [x])
    assert not compiled.bind(decline)(x)[1][3].signbit()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_round_after_each_op(dtype):
    region = region_of("x, y", "return ((x + y) * y - x * y,)")
    assert_equals_eager(region, [100 * torch.randn(40, dtype=dtype), torch.randn(40, dtype=dtype)], atol=0, rtol=0)


def test_complex_numbers_and_bit_casts():
    region = region_of("z, x", "return z * z + 1, z.abs() + x, (x + 1).view(torch.int32) + 1")
    assert_equals_eager(region, [torch.randn(4, dtype=torch.complex64), torch.randn(4)])


@pytest.mark.parametrize(
    "expression",
    [
        "F.embedding(i, x)",
        "x.index_select(0, i)",
        "x[:1].index_select(0, i)",
        "x.gather(0, i[None].expand(2, 2))",
        "x.scatter(0, i[None].expand(1, 2), 1.0)",
        "x.scatter_add(0, i[:, None], x)",
        "x.index_add(0, i, x[:2])",
        "x.index_copy(0, i[1:], x[:1])",
    ],
)
def test_bad_indices_raise_as_in_eager(expression):
    x, region = torch.randn(3, 2), region_of("x, i", f"return ({expression} + 1,)")
    compiled = assert_equals_eager(region, [x, torch.tensor([0, 0])])
    for bad in (torch.tensor([0, -1]), torch.tensor([0, 3])):
        assert compiled.bind(decline)(x, bad) is DECLINED
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            compiled.bind(region.function)(x, bad)


def test_subscripts_still_count_from_the_end():
    assert_equals_eager(region_of("x, i", "return (x[i] + 1,)"), [torch.randn(3, 2), torch.tensor([-1, 0])])


@both_ways
def test_a_bad_index_on_a_worker_thread_raises(native):
    region = region_of("table, i", "rows = F.embedding(i, table)", "return rows.softmax(-1), table[i].sum()")
    table, good = torch.randn(10, 64), torch.randint(10, (2048,))
    with threads(2):
        compiled = assert_equals_eager(region, [table, good], native=native, atol=1e-2, rtol=1e-4)
        assert "#pragma omp parallel" in compiled.source
        for position in (0, -1):
            bad = good.clone()
            bad[position] = 1 << 40
            assert compiled.bind(decline)(table, bad) is DECLINED
        assert compiled.bind(decline)(table, good) is not DECLINED


@pytest.mark.parametrize("expression", ["a // b", "a % b", "a.fmod(b)", "a.div(b, rounding_mode='trunc')"])
def test_integer_division_by_zero_raises(expression):
    region, a = region_of("a, b", f"return (({expression}) + 1,)"), torch.arange(-20, 20)
    compiled = assert_equals_eager(region, [a, torch.full((40,), -3)])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled.bind(region.function)(a, a)


def test_a_library_calls_own_check_raises():
    region = region_of("x", "return (torch.linalg.inv(x * 2) + 1,)")
    try:
        compiled = assert_equals_eager(region, [torch.eye(3) + 0.1])
    except CompileError as refusal:  # torch 2.9 drops the check as dead code
        assert "singular" in str(refusal) and torch.__version__ < "2.13"
        return
    with pytest.raises(torch.linalg.LinAlgError):
        compiled.bind(region.function)(torch.zeros(3, 3))


def test_integer_division_by_a_constant():
    a = torch.arange(-20, 20)
    assert is_one_native_call(assert_equals_eager(region_of("a", "return a // 3, a % 7"), [a]))
    assert compile_region(region_of("a", "return (a % 0,)"), [a], disk_cache=False).bind(decline)(a) is DECLINED


def test_compiling_leaves_no_trace():
    def state():
        config = torch._inductor.config
        return (
            torch.get_rng_state().tolist(),
            torch.is_grad_enabled(),
            sys.getrecursionlimit(),
            (config.pattern_matcher, config.emulate_precision_casts, config.cpp.threads, config.cpp.vec_isa_ok),
            len(torch._dynamo.eval_frame.cached_backends),
        )

    x = torch.ones(3)
    region = region_of("x", "x.mul_(41)", "return ()", bumps=((0, 1),))
    before, names = state(), set(region.function.__globals__)
    assert compile_region(region, [x], disk_cache=False).origin == "compiled"
    assert state() == before
    assert set(region.function.__globals__) == names
    assert (x.tolist(), x._version) == ([1, 1, 1], 0)

    references = [weakref.ref(x), weakref.ref(region.function)]
    del x, region
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_regions_share_no_recompile_limit_and_no_graph_stays():
    graphs = []
    region = region_of("x", "return (x + 1,)")
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=2):
        for size in range(2, 14):
            captured = capture(region, [torch.ones(size)], lambda graph, _: graphs.append(weakref.ref(graph)))
            assert captured.outputs[0].sizes == (size,)
    for _ in range(3):
        gc.collect()
    assert sum(graph() is not None for graph in graphs) <= 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("return (x + torch.ones(5),)", "Dynamo failed"),
        ("return (x.as_strided((2,), (1,), 1) + 1,)", "storage offset"),
        ("return x + 1, x", "does not compute"),
    ],
)
def test_what_cannot_be_compiled_names_its_cause(line, cause):
    with pytest.raises(CompileError, match=cause):
        compile_region(region_of("x", line), [torch.ones(3)], disk_cache=False)


def test_unsuitable_inputs_are_refused():
    with pytest.raises(CompileError, match="not a dense tensor"):
        compile_region(region_of("x", "return (x * 2,)"), [torch.ones(3).to_sparse()])
    with pytest.raises(CompileError, match="share memory"):
        compile_region(region_of("x", "x.add_(1)", "return ()", bumps=((0, 1),)), [torch.ones(1).expand(3)])


def test_no_compiler():
    script = """
        from fastexec.compiler import CompileError
        assert "torch._inductor.codecache" not in sys.modules
        try:
            compile_region(region_of("x", "return (x + 1,)"), [torch.ones(1)], disk_cache=False)
        except CompileError as error:
            print(error)
    """
    assert output_of(start_python(script, CXX="no-such-compiler")).startswith("no C++ compiler")


def test_a_wrapper_that_cannot_be_linked_is_called_directly(monkeypatch):
    def refuse(*args):
        raise Unlinkable("refused")

    monkeypatch.setattr(afresh, "read_wrapper", refuse)
    region, inputs = region_of("x, w", "return (F.silu(F.linear(x, w)),)"), [torch.randn(2, 19), torch.randn(23, 19)]
    compiled = compile_region(region, inputs, disk_cache=False)
    clear_memory_cache()
    assert not is_linked(compiled)
    assert "fastexec_fused" in compiled.source
    torch.testing.assert_close(compiled.bind(decline)(*inputs), region.function(*inputs))


def test_plain_torch_compile_serves_when_a_hook_is_missing(monkeypatch):
    monkeypatch.setattr(inductor.LOWERING, "met", False)
    region, x = region_of("x, y", "y.add_(x)", "return (x.sin() * 43,)", bumps=((1, 2),)), torch.randn(3)
    y = torch.zeros(3)
    run = compile_region(region, [x, y]).bind(decline, single=True)
    clear_memory_cache()
    assert not y.any()
    torch.testing.assert_close(run(x, y), x.sin() * 43)
    assert (y.tolist(), y._version) == (x.tolist(), 2)
    assert run(x.double(), y) is DECLINED
    with pytest.raises(CompileError, match="int64"):
        compile_region(region_of("x, i", "return (x[i] * 43,)"), [x, torch.tensor([0])])


def test_load_extension():
    text = """
        static PyObject* numel(PyObject*, PyObject* x) { return PyLong_FromLong(fastexec::impl_of(x)->numel()); }
        static PyMethodDef methods[] = {{"numel", numel, METH_O, nullptr}, {nullptr}};
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "counter", nullptr, -1, methods};
        PyMODINIT_FUNC PyInit_counter() { return PyModule_Create(&definition); }
    """
    module = load_extension("counter", text)
    assert module.numel(torch.ones(2, 3)) == 6
    assert load_extension("counter", text) is module
    with pytest.raises(CompileError, match="no_such_header"):
        load_extension("broken", "#include <no_such_header.h>")

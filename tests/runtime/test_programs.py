"""The runtime: what a program accepts, what it leaves behind, and what it does when something fails."""

import copy
import gc
import math
import operator
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fastexec
from fastexec.codegen.encoding import Encoder
from fastexec.codegen.program import optimised, program_of
from fastexec.errors import Mismatch
from fastexec.graph.nodes import Arithmetic, Check, Graph, Undo
from fastexec.graph.values import NUMBER_DTYPES, Number
from fastexec.runtime import library
from fastexec.thunder.fusion import regions_in
from tests.native import graph_of, run_natively

import thunder


def bound(graph, exact=False):
    """Its callable, which returns the reason where it refuses."""
    return program_of(graph, exact=exact, disk_cache=False).bind(lambda reason, inputs: reason, single=False)[0]


def sole_region(jitted):
    (region,) = regions_in(thunder.last_traces(jitted)[-1:])
    return region


def product(x, weight):
    return F.linear(x, weight).tanh()


@pytest.mark.parametrize(
    "other",
    [
        torch.ones(3, 3),
        torch.ones(3, 2).t(),
        torch.ones(2, 3, dtype=torch.float64),
        torch.ones(2, 3, device="meta"),
        torch.ones(2, 3).to_sparse(),
        torch.ones(2, 3)._neg_view(),
        torch.ones(2, 3).as_subclass(type("Subclass", (torch.Tensor,), {})),
        1.0,
    ],
    ids=["sizes", "strides", "dtype", "device", "sparse", "negated", "subclass", "number"],
)
def test_other_inputs_are_refused(other):
    call = bound(graph_of(product, torch.ones(2, 3), torch.ones(4, 3))[0])
    assert "another type, device or layout" in call(other, torch.ones(4, 3))


def test_a_tensor_whose_storage_has_shrunk_is_refused():
    call, x = bound(graph_of(torch.neg, torch.ones(8))[0]), torch.ones(8)
    x.untyped_storage().resize_(4)
    assert call(x) == "a tensor reaches beyond its memory"


def test_a_call_under_a_mode_is_refused():
    call = bound(graph_of(torch.neg, torch.ones(2))[0])
    with FlopCounterMode(display=False):
        assert call(torch.ones(2)) == ""


def test_weights_stay_live_and_may_lie_at_any_address(jit):
    memory = torch.zeros(1 + 4 * 12, dtype=torch.uint8)
    weight, x = torch.frombuffer(memory.numpy(), dtype=torch.float32, offset=1).view(4, 3), torch.randn(2, 3)
    jitted = jit(product)
    for _ in range(2):
        weight.numpy()[:] = torch.randn(4, 3).numpy()
        assert_close(jitted(x, weight), product(x, weight.clone()))
    assert sole_region(jitted).program.calls == 2


def test_outputs_are_fresh_and_ordinary(jit):
    jitted = jit(lambda x: (x + 1, x + 1, torch.tensor([1.0, 2.0])))
    first, second = jitted(torch.ones(2)), jitted(torch.ones(2))
    assert len({each.data_ptr() for each in (*first, *second)}) == 6
    assert [each.data_ptr() % 64 for each in first] == [0] * 3
    assert torch._lazy_clone(first[0]).add_(1).tolist() == [3, 3]
    assert first[2].add_(5).resize_(1000)[:2].tolist() == [6, 7]
    assert copy.deepcopy(first[1].share_memory_()).tolist() == [2, 2]
    assert jitted(torch.ones(2))[2].tolist() == [1, 2]
    assert sole_region(jitted).program.calls == 3


def test_an_error_leaves_eagers_state(jit):
    def fn(count, table, index, last):
        count.add_(1)
        noise = torch.rand(2)
        count.mul_(2)
        picked = table[index]
        last.copy_(noise)
        return picked

    outcomes = []
    for route in (fn, jitted := jit(fn)):
        torch.manual_seed(0)
        count, last = torch.zeros(2), torch.zeros(2)
        route(count, torch.ones(3), torch.tensor([1]), last)
        with pytest.raises(IndexError) as caught:
            route(count, torch.ones(3), torch.tensor([7]), last)
        outcomes.append(
            (str(caught.value), count.tolist(), count._version, last.tolist(), last._version, torch.rand(1))
        )
    assert outcomes[0] == outcomes[1]
    assert (sole_region(jitted).program.calls, sole_region(jitted).declined.reasons) == (1, {})


def test_a_librarys_own_error_keeps_its_class(jit):
    jitted = jit(lambda a: torch.linalg.cholesky(a * 2))
    assert_close(jitted(torch.eye(40)), torch.eye(40) * 2**0.5)
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        jitted(-torch.eye(40))
    assert sole_region(jitted).program.calls == 1


def test_a_generator_of_the_users_is_drawn_from(jit):
    def fn(x, generator):
        return x + torch.randn(3, generator=generator)

    generator, jitted = torch.Generator(), jit(fn)
    results = []
    for route in (fn, jitted):
        generator.manual_seed(5)
        results.append([route(torch.ones(3), generator) for _ in range(2)])
    assert_close(*results, rtol=0, atol=0)
    assert sole_region(jitted).program.calls == 2


def test_overlapping_inputs_of_a_write_run_lean():
    jitted, memory = fastexec.jit(lambda x, y: x.add_(y * 2), compile=True), torch.ones(6)
    assert jitted(memory[:3], memory[3:]).tolist() == [3, 3, 3]
    with pytest.warns(RuntimeWarning, match="overlaps another"):
        assert jitted(memory[:3], memory[1:4]).tolist() == [9, 9, 5]
    assert (sole_region(jitted).program.calls, sole_region(jitted).declined.reasons.total()) == (1, 1)


def test_a_write_spares_the_source_of_a_lazy_clone(jit):
    source, jitted = torch.ones(4), jit(lambda x: x.add_(1))
    assert (jitted(torch._lazy_clone(source)).tolist(), source.tolist()) == ([2] * 4, [1] * 4)
    assert sole_region(jitted).program.calls == 1


def test_a_failed_check_undoes_writes_and_draws():
    def fn(state, limit):
        state[1:].add_(torch.rand(3))
        return state.sum() < limit

    graph, _, passes = graph_of(fn, torch.zeros(4), torch.tensor(9.0))
    call = bound(Graph(graph.inputs, [*graph.nodes, Check(passes, True, label=7)], []))
    state, stream = torch.zeros(4), torch.get_rng_state()
    with pytest.raises(Mismatch) as caught:
        call(state, torch.tensor(-1.0))
    assert (caught.value.args, state.tolist()) == ((7, False), [0] * 4)
    assert torch.equal(torch.get_rng_state(), stream)
    assert call(state, torch.tensor(9.0)) == () and state[1:].all()


def test_a_failed_check_undoes_indexed_writes_by_their_rows():
    def fn(table, index, rows, limit):
        table[index] = rows
        index.add_(1)
        table.index_put_((index,), rows, accumulate=True)
        return table[:5].sum() < limit

    table, index, rows = torch.rand(100_000, 4), torch.tensor([0, 1, -1]), torch.ones(3, 4)
    graph, _, passes = graph_of(fn, table, index, rows, torch.tensor(0.0))
    graph = Graph(graph.inputs, [*graph.nodes, Check(passes, True, label=0)], [])
    assert sum(type(node) is Undo for node in optimised(graph, exact=True).nodes) == 2
    call, expected = bound(graph), table.clone()
    with pytest.raises(Mismatch):
        call(table, index, rows, torch.tensor(0.0))
    assert torch.equal(table, expected) and index.tolist() == [0, 1, -1]
    fn(expected, index.clone(), rows, 99)
    assert call(table, index, rows, torch.tensor(99.0)) == () and torch.equal(table, expected)


NUMBERS = (0, 1, -7, 3, 2**40, 0.0, -0.0, 0.5, -2.5, 1e308, math.inf, math.nan)


@pytest.mark.parametrize(
    "function",
    [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "eq", "ge")]
    + [math.sqrt, math.exp, math.log, math.sin, operator.pow],
    ids=lambda function: function.__name__,
)
def test_arithmetic_is_pythons(function):
    def outcome(compute, operands):
        try:
            return repr(compute(*operands))
        except (ArithmeticError, ValueError) as error:
            return repr(error)

    is_binary = function.__module__ == "_operator"
    seconds = (2, 0.5, -1.5) if function is operator.pow else NUMBERS
    for operands in [(a, b) for a in NUMBERS for b in seconds] if is_binary else [(a,) for a in NUMBERS]:
        inputs = [Number.fresh((), NUMBER_DTYPES[type(each)]) for each in operands]
        out = Number.fresh((), NUMBER_DTYPES[type(function(*(type(each)(1) for each in operands)))])
        call = bound(Graph(inputs, [Arithmetic(function.__name__, out, tuple(inputs))], [out]))
        expected = outcome(function, operands)
        if "j" in expected:
            with pytest.raises(RuntimeError, match="Compute it outside"):
                call(*operands)
        else:
            assert outcome(lambda *given, call=call: call(*given)[0], operands) == expected, operands


@pytest.mark.parametrize("rows", [4, 400])
def test_threads_share_a_program(rows):
    """The larger one runs without the GIL."""
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.Softmax(-1)).requires_grad_(False)
    jitted, inputs = fastexec.jit(model, compile=True), torch.randn(4, rows, 64)
    expected, results = [jitted(x) for x in inputs], {}

    def work(at):
        torch.set_num_threads(1)
        results[at] = all(torch.equal(jitted(inputs[at]), expected[at]) for _ in range(100))

    threads = [threading.Thread(target=work, args=(at,)) for at in range(4)]
    [each.start() for each in threads]
    [each.join() for each in threads]
    assert (results, sole_region(jitted).program.calls) == (dict.fromkeys(range(4), True), 404)


def test_one_program_serves_any_thread_count():
    x, weight = torch.randn(300, 200), torch.randn(200, 200)
    call = bound(graph_of(product, x, weight)[0])
    for threads in (1, 2, 3, 1):
        torch.set_num_threads(threads)
        assert_close(call(x, weight)[0], product(x, weight), rtol=1e-4, atol=1e-4)


def test_intermediates_too_large_for_the_workspace():
    def fn(x):
        return (x * 2).cumsum(0).flip(0)[::1000] + 1

    x = torch.ones(5_000_000, dtype=torch.int64)
    assert torch.equal(run_natively(fn, x)[0], fn(x))


def test_a_consuming_call_empties_its_list():
    graph, _, _ = graph_of(lambda x: x.sum(), torch.ones(100_000))
    consume, inputs = program_of(graph, exact=False).bind(print, single=True)[2], [torch.ones(100_000)]
    reference = weakref.ref(inputs[0])
    assert (consume(inputs).item(), inputs, reference()) == (100_000, [], None)


def test_a_program_goes_with_its_function():
    jitted = fastexec.jit(lambda x: x * 3, compile=True)
    jitted(torch.ones(1))
    reference = weakref.ref(sole_region(jitted).declined)
    del jitted
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data["windows"][-1].__setitem__(0, 99),
        lambda data: data["windows"][-1].__setitem__(1, "float64"),
        lambda data: data["windows"][-1].__setitem__(1, "load"),
        lambda data: data["windows"][-1][4].pop(),
        lambda data: data["sizes"].__setitem__(-1, ["+", 999, 0]),
        lambda data: data["sizes"].__setitem__(data["windows"][-1][4][0], ["constant", -2]),
        lambda data: data["instructions"][0].__setitem__(1, "no_such_kernel"),
        lambda data: data["instructions"][-1][3].clear(),
        lambda data: data["instructions"].append(["jump", 0]),
        lambda data: data["instructions"].append(["aten", "no_such_op", "", [], [], [], False]),
        lambda data: data["outputs"].append(data["inputs"][0]),
    ],
)
def test_a_malformed_program_is_refused(damage):
    runtime, kernels = library.runtime()
    data = Encoder(optimised(graph_of(product, torch.ones(2, 3), torch.ones(4, 3))[0], exact=False)).data
    runtime.Program(data, kernels, [])
    damage(data)
    with pytest.raises(RuntimeError):
        runtime.Program(data, kernels, [])


def test_a_listing_has_one_instruction_a_line():
    def fn(x):
        return torch.special.i0(x.sin() + 1)[1:]

    jitted = fastexec.jit(lambda x: fn(x) * 2, compile=True)
    assert_close(jitted(torch.ones(4)), fn(torch.ones(4)) * 2)
    assert sole_region(jitted).source.splitlines() == [
        "program fastexec_compile0(x: float32[4]):",
        "    t0: float32[4] = chain(x)  # sin, add",
        "    t1: float32[4] = aten.i0(t0)",
        "    t2: float32[3] = chain(t1[3 by 1 from 1])  # mul",
        "    return t2",
    ]

"""The look-up, the statistics, fallbacks and bad input."""

import collections
import itertools
import pickle
import random
import threading
import traceback
import warnings

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastexec
from fastexec.compat.thunder_core import stock_jit
from fastexec.entry import takeover

import thunder


def counts(jitted):
    return thunder.cache_hits(jitted), thunder.cache_misses(jitted)


def test_statistics_follow_the_last_call():
    jitted = thunder.jit(lambda x: x.sin() if x.dim() == 1 else x.cos(), executors=[fastexec.executor])
    for x, name in [(torch.ones(2), "sin"), (torch.ones(2, 2), "cos")] * 2:
        jitted(x)
        assert [sub.sym.name for bsym in thunder.last_traces(jitted)[-1].bound_symbols for sub in bsym.subsymbols] == [
            f"torch_{name}"
        ]
    assert counts(jitted) == (2, 2)
    assert_close(thunder.last_traces(jitted)[-1].python_callable()(x), (x.cos(),))
    assert thunder.last_prologue_traces(jitted)


def test_a_call_checks_the_guards_of_one_entry_however_many_there_are(monkeypatch):
    monkeypatch.setattr("fastexec.entry.sizes.SIZES_BEFORE_VARYING", 100)
    jitted = fastexec.jit(lambda x, flip: -x if flip else x + 1, fastexec_recompile_limit=200)
    shapes, kinds = itertools.product(range(1, 6), range(1, 6)), (torch.float32, torch.int64)
    calls = [(torch.ones(shape, dtype=kind), flip) for shape in shapes for kind in kinds for flip in (True, None)]
    for call in calls:
        jitted(*call)
    guards = [entry.native_guards for entry in thunder.compile_stats(jitted).jitted().table.entries]
    before = sum(each.checks for each in guards)
    for x, flip in calls:
        assert_close(jitted(x, flip), -x if flip else x + 1)
    assert counts(jitted) == (100, 100)
    assert sum(each.checks for each in guards) - before == 100


def test_the_look_up_does_not_touch_an_argument_of_another_type():
    jitted = fastexec.jit(lambda table: table.get("x", 0) + 1)
    for size in (1, 2):
        jitted({"x": torch.ones(size)})
    table = collections.defaultdict(list)
    assert (jitted(table), table) == (1, {})


def test_a_jitted_function_or_module_inside_another_can_be_swapped():
    outer = fastexec.jit(lambda inner, x: inner(x) + 1)
    for inner in (nn.Tanh(), nn.Sigmoid(), lambda x: x.cos(), lambda x: x - 4):
        assert_close(outer(fastexec.jit(inner), torch.zeros(1)), inner(torch.zeros(1)) + 1)


def test_decorator_forms():
    @fastexec.jit
    def plain(x):
        """Doubles."""
        return x * 2

    class Holder:
        factor = 3

        @fastexec.jit(strict=True)
        def scale(self, x):
            return x * self.factor

    assert (plain(torch.ones(1)).item(), plain.__name__, plain.__doc__) == (2, "plain", "Doubles.")
    assert Holder().scale(torch.ones(1)).item() == 3


@pytest.mark.parametrize(
    "call",
    [
        lambda f: f(),
        lambda f: f(torch.ones(2), torch.ones(2), 3),
        lambda f: f(torch.ones(2), z=1),
        lambda f: f(torch.ones(2), torch.ones(3)),
        lambda f: f(torch.ones(2), "text"),
        lambda f: f(torch.ones(2), torch.ones(2, dtype=torch.int64)),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_a_wrong_call_raises_what_eager_raises(call, strict):
    def dot(x, y):
        return x @ y

    jitted = fastexec.jit(dot, strict=strict)
    with pytest.raises((TypeError, RuntimeError)) as expected:
        call(dot)
    with pytest.raises(expected.type) as got:
        call(jitted)
    assert str(got.value) == str(expected.value)
    assert jitted(torch.ones(2), torch.ones(2)).item() == 2


def test_bad_options():
    with pytest.raises(TypeError, match=r"Did you mean fastexec_strict\?.*fastexec_recompile_limit"):
        thunder.jit(abs, executors=["fastexec"], fastexec_stict=True)
    with pytest.raises(TypeError, match="must be of type int"):
        fastexec.jit(abs, fastexec_recompile_limit="many")
    with pytest.raises(ValueError, match="at least 1"):
        fastexec.jit(abs, fastexec_recompile_limit=0)
    with pytest.raises(TypeError, match="function or a module"):
        fastexec.jit(3)


def branch_on_data(x, log):
    log.append(x * 2)
    if range(len(x[x > 0])):
        return x + 1
    return x - 1


def test_python_takes_a_branch_on_a_size_that_depends_on_data():
    jitted, log = fastexec.jit(branch_on_data), []
    results = [jitted(torch.full((size,), value), log)[0].item() for size, value in ((1, 1.0), (1, -1.0), (2, 3.0))]
    assert (results, [each[0].item() for each in log]) == ([2, -2, 4], [2, -2, 6])
    for part in ("depends on data", f"{__file__}:", "if range(len(x[x > 0])):"):
        assert part in fastexec.explain(jitted)


def test_fallback_warns_once_with_the_cause_the_line_and_the_way_out():
    class Tagged(torch.Tensor):
        pass

    jitted = fastexec.jit(lambda x: x * 2)
    with pytest.warns(fastexec.FallbackWarning) as caught:
        results = [jitted(torch.full((size,), 1.0).as_subclass(Tagged)) for size in (1, 1, 2)]
    assert [(type(each), each.sum().item()) for each in results] == [(Tagged, 2), (Tagged, 2), (Tagged, 4)]
    (message,) = [str(each.message) for each in caught]
    for part in ("Tagged", f"{__file__}:", "lambda x: x * 2", "To avoid this"):
        assert part in message
    assert "backend" not in message and counts(jitted) == (0, 1)


def test_strict_raises_and_changes_nothing():
    jitted, log = fastexec.jit(branch_on_data, strict=True), []
    for _ in range(2):
        with pytest.raises(fastexec.FallbackError, match="depends on data"):
            jitted(torch.ones(1), log)
    assert log == []


def test_recompile_limit():
    jitted = fastexec.jit(lambda x: x + 1, fastexec_recompile_limit=2)
    with pytest.warns(fastexec.FallbackWarning, match="limit of 2.*shape was") as caught:
        for rank in (1, 2, 3, 4, 1):
            assert_close(jitted(torch.ones((2,) * rank)), torch.full((2,) * rank, 2.0))
    assert (len(caught), counts(jitted)) == (1, (1, 2))


def test_a_number_that_keeps_changing_stops_recompiling(jit):
    def step(x, dt, row):
        return (x + x.sin() * dt)[row] if dt > 0 else x

    jitted, x = jit(step), torch.randn(40, 2)
    for row in range(40):
        assert_close(jitted(x, 0.01 * (row + 1), row), step(x, 0.01 * (row + 1), row))
    assert thunder.cache_misses(jitted) == 2
    assert jitted(x, -1.0, 0) is x


def test_changing_numpy_numbers_stay_inside_one_compiled_region_and_one_link():
    def step(x, dt):
        return (x.sin() * dt + x) / dt - dt

    jitted, x = fastexec.jit(step, compile=True), torch.randn(5, requires_grad=True)
    for dt in numpy.linspace(0.5, 2, 8):
        output, expected = jitted(x, dt), step(x, dt)
        assert_close((output, torch.autograd.grad(output.sum(), x)), (expected, torch.autograd.grad(expected.sum(), x)))
    assert (thunder.cache_misses(jitted), output.grad_fn.name()) == (2, "FastexecBackward")
    assert [bsym.sym.name for bsym in thunder.last_traces(jitted)[-1].bound_symbols if bsym.sym.is_fusion] == [
        "fastexec_compile0"
    ]


def test_a_jitted_function_pickles():
    twin = pickle.loads(pickle.dumps(fastexec.jit(branch_on_data, strict=True)))
    with pytest.raises(fastexec.FallbackError):
        twin(torch.ones(1), [])


def test_generated_source_shows_in_tracebacks():
    jitted = fastexec.jit(lambda table, index: table.index_select(0, index), fastexec_native=False)
    with pytest.raises(IndexError) as caught:
        jitted(torch.ones(2), torch.tensor([5]))
    assert "= index_select(table, 0, index)" in "".join(traceback.format_exception(caught.value))


def test_the_profiler_sees_named_regions(jit):
    jitted, x = jit(lambda x: x.sin() + 1), torch.ones(3)
    jitted(x)
    with torch.profiler.profile() as profile:
        assert_close(jitted(x), x.sin() + 1)
    (region,) = [bsym.sym.name for bsym in thunder.last_traces(jitted)[-1].bound_symbols if bsym.sym.is_fusion]
    assert [event.name for event in profile.events()].count(region) == 1
    assert counts(jitted) == (1, 1)


def test_users_text_is_never_code():
    evil = "x'); raise SystemExit('\n# \""
    module = nn.Module()
    module.register_buffer(evil, torch.ones(1))

    def fn(table, **extra):
        return {evil: table[evil] + extra[evil] + getattr(module, evil), "class": evil}

    fn.__name__ = fn.__qualname__ = evil
    assert fastexec.jit(fn)({evil: torch.ones(1)}, **{evil: 2}) == {evil: torch.tensor([4.0]), "class": evil}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_in_place_of_a_dense_one(jit):
    jitted, nested = jit(lambda x: x + 1), torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    for size in (2, 3):
        jitted(torch.ones(size))
        with warnings.catch_warnings(action="ignore"):
            assert_close(jitted(nested).unbind(), (nested + 1).unbind())


def test_eight_threads_from_a_cold_start(jit):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    jitted, start, failures = jit(model), threading.Barrier(8), []

    def work(seed):
        choose = random.Random(seed).choice
        start.wait()
        try:
            for _ in range(60):
                x, grad, casts = torch.randn(choose((1, 2)), 3), choose((True, False)), choose((False, False, True))
                with torch.set_grad_enabled(grad), torch.autocast("cpu", enabled=casts):
                    got, expected = jitted(x), model(x)
                    assert_close(got, expected)
                    assert (got.requires_grad, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (
                        grad,
                        grad,
                        casts,
                    )
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []
    assert counts(jitted) == (8 * 60 - 8, 8)


def test_a_warm_entry_gives_way_to_transforms(jit):
    jitted, x = jit(lambda x: x.sin()), torch.zeros(1)
    jitted(x)
    with pytest.warns(fastexec.FallbackWarning, match="forward-mode AD"), torch.autograd.forward_ad.dual_level():
        dual = jitted(torch.autograd.forward_ad.make_dual(x, x + 3))
        assert torch.autograd.forward_ad.unpack_dual(dual).tangent.item() == 3
    with pytest.warns(fastexec.FallbackWarning, match="torch.func"):
        assert torch.vmap(lambda row: row + jitted(x))(torch.ones(2)).tolist() == [[1], [1]]
    with torch.device("meta"):
        assert jitted(x).item() == 0
    assert counts(jitted) == (0, 2)


def test_a_default_device_takes_the_fast_path():
    jitted = fastexec.jit(lambda: torch.ones(2) + 1)
    for device in ("meta", "cpu", "meta"):
        with torch.device(device):
            assert jitted().device.type == device
    assert counts(jitted) == (1, 2)


@pytest.mark.parametrize("executor", [fastexec.executor, fastexec.compile_executor], ids=["lean", "compiled"])
def test_a_jit_bound_before_the_import_gets_regions(executor):
    takeover._warn_of_thunders_entry.cache_clear()
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)
    jitted = stock_jit(model, executors=[executor])
    with pytest.warns(UserWarning, match="Import fastexec first") as caught:
        for rows in (x, x[:1]):
            assert_close(*(torch.autograd.grad(each(rows).sum(), model[0].weight) for each in (jitted, model)))
    assert sum("Import fastexec first" in str(each.message) for each in caught) == 1
    for traces in (thunder.last_traces(jitted), thunder.last_backward_traces(jitted)):
        assert any(bsym.sym.executor is executor for bsym in traces[-1].bound_symbols)


def test_entries_that_differ_in_one_shape_serve_only_their_own_calls(jit):
    def function(first, second=2.0):
        return first + second

    jitted, one = jit(function, strict=True), torch.ones(1)
    shaped = [(one, torch.ones(size)) for size in (2, 3)]
    for args in (*shaped, *shaped, (one,), (one, 3.0), (one, torch.ones(2).long())):
        assert_close(jitted(*args), function(*args))
    assert (thunder.cache_hits(jitted), thunder.cache_misses(jitted)) == (2, 5)

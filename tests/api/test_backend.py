"""The torch.compile backends, and thunderfx."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fastexec
from fastexec.api import backend as backends
from fastexec.api import graphs
from fastexec.compat import interpreter
from fastexec.entry import shapes

import thunder
from thunder.dynamo import thunderfx


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture(params=["fastexec", "fastexec_compile"])
def backend(request):
    return request.param


def last_graph():
    return list(graphs.GRAPHS.values())[-1]


@pytest.mark.one_version
def test_dynamo_times_the_guards_of_other_backends_only(monkeypatch):
    timed, x = [], torch.ones(2)
    monkeypatch.setattr(torch._dynamo.guards, "profile_guard_manager", lambda *args: timed.append(args) or 1.0)
    compiled = torch.compile(lambda x, n: x * n, backend="fastexec", dynamic=False)
    assert [compiled(x, n).tolist() for n in (2, 3)] == [[2, 2], [3, 3]]
    assert not timed
    torch.compile(lambda x: x + 1, backend="eager")(x)
    assert len(timed) == 1


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


@fastexec.custom_op("backend::count", mutates_args=("counter",))
def count(counter: torch.Tensor) -> None:
    counter.add_(1)


def everything(x, counter):
    """A custom op, a custom Function, ops that Thunder lacks, and a graph break."""
    count(counter)
    y = Reverse.apply(x.sin()) * counter + torch.logcumsumexp(x, 0)
    if y.sum() > 0:
        y = torch.special.i0(y / 8)
    return y.sum()


@pytest.mark.parametrize("route", ["torch.compile", "thunderfx"])
def test_training_through_everything(backend, route, monkeypatch):
    monkeypatch.setattr(interpreter, "interpreting", None)  # the bytecode interpreter is not needed
    compiled = (
        thunderfx(everything, executors=[backend])
        if route == "thunderfx"
        else torch.compile(everything, backend=backend)
    )
    results = []
    for function in (everything, compiled):
        x, counter = torch.ones(3, requires_grad=True), torch.zeros(1)
        outputs = [(output := function(x, counter), *torch.autograd.grad(output, x)) for _ in range(2)]
        results.append((outputs, counter))
    assert_close(*results)
    assert "graphs from Dynamo: 2" in fastexec.explain(compiled)
    if route == "thunderfx":
        assert all("fastexec" in str(trace) for trace in compiled.last_traces)


def test_training_takes_the_link(backend):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)
    output = torch.compile(model, backend=backend)(x)
    assert "Fastexec" in output.grad_fn.name()
    assert_close(*(torch.autograd.grad(each.sum(), model[0].weight) for each in (output, model(x))))


def pooled(x):
    return F.softmax(x.view(torch.Size([x.size(0), 2, 2])) / x.size(0), 0)[: x.size(0) // 2].sum(-1) + torch.arange(2)


def served(compiled):
    """How many calls ran natively, and how many lean."""
    return tuple(map(int, re.search(r"calls: (\d+) natively, .* (\d+) lean", fastexec.explain(compiled)).groups()))


@pytest.mark.parametrize("dynamic", [None, True])
def test_one_program_serves_a_hundred_lengths(backend, dynamic):
    compiled = torch.compile(pooled, backend=backend, dynamic=dynamic)
    for length in range(5, 105):
        x = torch.randn(length, 4)
        assert_close(compiled(x), pooled(x))
    assert (last_graph().builds, served(compiled)) == (1, (100, 0))


def test_sizes_are_read_from_the_tensors_and_not_passed():
    compiled = torch.compile(pooled, backend="fastexec", dynamic=True)
    assert_close(compiled(x := torch.randn(6, 4)), pooled(x))
    assert len(last_graph().last_traces[0].args) == 1


def test_a_backend_that_calls_ours_keeps_its_inputs():
    def checked(graph, example_inputs):
        count, compiled = len(example_inputs), backends.lean_backend(graph, example_inputs)
        assert len(graph.graph.find_nodes(op="placeholder")) == count > 1
        return compiled

    assert_close(torch.compile(pooled, backend=checked, dynamic=True)(x := torch.randn(6, 4)), pooled(x))


def test_sizes_that_were_equal_by_chance_may_part(backend):
    def fn(*parts):
        return torch.cat([each * len(each) for each in parts])

    compiled = torch.compile(fn, backend=backend)
    for lengths in ((2, 3, 4), (5, 5, 5), (6, 6, 6), (7, 7, 3), (4, 9, 2), (3, 3, 3)):
        parts = list(map(torch.randn, lengths))
        assert_close(compiled(*parts), fn(*parts))
    assert (last_graph().builds, last_graph().unrecorded.calls) == (3, 0)


def test_specialisations_are_bounded(monkeypatch):
    monkeypatch.setattr(shapes, "MOST_ENTRIES", 2)
    monkeypatch.setattr(shapes, "MOST_COUNTERS", 3)
    compiled = torch.compile(pooled, backend="fastexec", dynamic=True, options={"native": False})
    for length in [*range(4, 12), *sorted([4, 5, 6, 7] * shapes.CALLS_BEFORE_SPECIALISING)]:
        assert_close(compiled(x := torch.randn(length, 4)), pooled(x))
    assert len(last_graph().specialised) == 2 < last_graph().builds
    assert len(last_graph()._counters) <= 3


def test_more_shapes_than_are_kept_are_not_traced_for_ever(monkeypatch):
    monkeypatch.setattr(shapes, "MOST_ENTRIES", 2)
    monkeypatch.setattr(shapes, "CALLS_BEFORE_SPECIALISING", 2)
    compiled = torch.compile(pooled, backend="fastexec", dynamic=True, options={"native": False})
    for length in [4, 5, 6, 7] * 64:
        assert_close(compiled(x := torch.randn(length, 4)), pooled(x))
    assert last_graph().builds <= 10


def test_writes_to_rows_with_changing_sizes(backend):
    def fn(x, v, i):
        x[i] = v
        x[-1, 1:] = 7
        return x[: i + 1] * 2

    compiled = torch.compile(fn, backend=backend)
    for rows in range(4, 10):
        x, v = torch.randn(rows, rows + 1), torch.randn(rows + 1)
        expected = fn(twin := x.clone(), v, rows - 2), twin, twin._version
        assert_close((compiled(x, v, rows - 2), x, x._version), expected)
    assert served(compiled) == (6, 0)


def test_floats_that_dynamo_passes_as_tensors(backend):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(0.1), nn.LeakyReLU(0.2)).eval()
    compiled = torch.compile(model, backend=backend, dynamic=True)
    with torch.no_grad():
        for rows, model[1].eps in ((3, 1e-5), (5, 1e-5), (6, 0.5), (7, 0.5)):
            assert_close(compiled(x := torch.randn(rows, 4)), model(x))
    assert served(compiled) == (4, 0)


def test_the_choice_of_attention_is_guarded():
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x)

    compiled = torch.compile(fn, backend="fastexec", dynamic=True)
    for choice in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH) * 2:
        with sdpa_kernel(choice):
            assert torch.equal(compiled(x := torch.randn(1, 2, 9, 8)), fn(x))
    assert [each.calls for each in last_graph().symbolic] == [2, 2]


class Wrapped(torch.Tensor):
    pass


def test_a_tensor_subclass_is_reported():
    x = torch.ones(2).as_subclass(Wrapped)
    compiled = torch.compile(lambda x: x.sin(), backend="fastexec_compile")
    with pytest.warns(fastexec.SlowPathWarning, match="Wrapped is a tensor subclass"):
        assert_close(compiled(x), x.sin())
    assert "Wrapped is a tensor subclass" in fastexec.explain(compiled)
    with pytest.raises(fastexec.FallbackError, match="subclass"):
        torch.compile(lambda x: x.cos(), backend="fastexec_compile", options={"strict": True})(x)


class Scaled(torch.Tensor):
    """A quantized weight, made as torchao makes them."""

    def __new__(cls, data, scale):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, data.shape, dtype=scale.dtype)
        wrapper.whole, wrapper.scale = data, scale
        return wrapper

    def __tensor_flatten__(self):
        return ["whole", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride):
        return Scaled(parts["whole"], parts["scale"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op in (torch.ops.aten.t.default, torch.ops.aten.detach.default):
            return Scaled(op(args[0].whole), args[0].scale)
        return op(*(each.whole * each.scale if type(each) is Scaled else each for each in args), **kwargs or {})


def test_a_wrapper_of_tensors_is_recorded_through_its_parts(backend):
    def fn(x, weight):
        return F.linear(x, weight).relu()

    compiled = torch.compile(fn, backend=backend)
    for rows in (2, 3, 4):
        x, weight = torch.randn(rows, 4), Scaled(torch.randint(-9, 9, (5, 4), dtype=torch.int8), torch.rand(()))
        assert_close(compiled(x, weight), fn(x, weight))
    assert served(compiled) == (3, 0)
    transposed = torch.compile(lambda weight: weight.t(), backend="fastexec")
    assert_close(transposed(weight).whole, weight.whole.t())
    assert "returns a tensor subclass" in fastexec.explain(transposed)


def bent(x):
    return torch.tanh(x * x.sum()).cumsum(0)


@pytest.mark.parametrize(
    "transformed",
    [torch.vmap(torch.func.jacrev(bent)), torch.func.jacfwd(bent), torch.func.grad(lambda x: bent(x).square().sum())],
)
def test_transforms_are_programs(backend, transformed):
    compiled = torch.compile(lambda x: transformed(x + 1) * 2, backend=backend, fullgraph=True)
    for rows in (3, 3, 4, 5):
        assert_close(compiled(x := torch.randn(rows, 3)), transformed(x + 1) * 2, rtol=1e-4, atol=1e-4)
    assert served(compiled) == (4, 0)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="Dynamo itself fails on it")
def test_a_transform_that_fails_on_fakes_leaves_no_level_open():
    def fn(x):
        return torch.func.grad(lambda x: x[x > 0].sum())(x)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(torch.compile(fn, backend="fastexec")(x := torch.randn(5)), fn(x))
    assert not torch._C._are_functorch_transforms_active()


def test_modes_switched_inside_the_graph(backend):
    def fn(x):
        with torch.no_grad():
            frozen = x * 2
        with torch.autocast("cpu"):
            return frozen, x @ x

    x = torch.randn(2, 2, requires_grad=True)
    results = torch.compile(fn, backend=backend, fullgraph=True)(x)
    assert_close(results, fn(x))
    assert [each.requires_grad for each in results] == [False, True]


def test_control_flow_and_transforms_inside_the_graph(backend):
    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + torch.vmap(torch.dot)(x, x)

    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    for x in (torch.ones(2, 2), -torch.ones(2, 2)):
        assert_close(compiled(x), (x.sin() if x.sum() > 0 else x.cos()) + 2)


def test_explain_says_that_dynamo_has_reached_its_limit():
    compiled, x = torch.compile(lambda x, name: getattr(x, name)(), backend="fastexec"), torch.randn(3)
    with torch._dynamo.config.patch(recompile_limit=2):
        compiled(x, "sin")
        assert "limit" not in fastexec.explain(compiled)
        compiled(x, "cos")
        assert_close(compiled(x, "exp"), x.exp())
        assert "has reached Dynamo's limit of 2 graphs" in fastexec.explain(compiled)
    assert served(compiled) == (2, 0)


def test_a_call_that_fails_on_dynamos_fakes_runs_eagerly(backend):
    def fn(x, y):
        return x.add_(1) @ y

    compiled, x = torch.compile(fn, backend=backend), torch.zeros(2)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"^inconsistent tensor size") as raised:
            compiled(x, torch.ones(3))
        assert raised.type is RuntimeError
        assert compiled(x, torch.ones(2)) == x.sum()
    assert x.tolist() == [4, 4]
    assert served(compiled) == (2, 0)
    for others in ({"backend": "eager"}, {"options": {"strict": True}}, {"fullgraph": True}):
        with pytest.raises(torch._dynamo.exc.TorchRuntimeError):
            torch.compile(fn, **{"backend": backend} | others)(x, torch.ones(3))


def test_a_right_call_that_fails_on_dynamos_fakes_is_reported_once(caplog):
    @torch.library.custom_op("fastexec_tests::wrong_fake", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    doubled.register_fake(lambda x: x.new_empty(5))
    compiled = torch.compile(lambda x: doubled(x) + x, backend="fastexec")
    assert [compiled(torch.ones(2)).tolist() for _ in range(2)] == [[3, 3]] * 2
    assert caplog.text.count("such calls run eagerly") == 1


def test_options():
    compiled = torch.compile(lambda x: x.sin(), backend="fastexec", options={"fastexec_trace_backward": False})
    assert compiled(torch.ones(1, requires_grad=True)).grad_fn.name() == "SinBackward0"
    with pytest.raises(Exception, match="Did you mean fastexec_native"):
        torch.compile(lambda x: x.cos(), backend="fastexec", options={"fastexec_natve": False})(torch.ones(1))


def test_thunderfx_with_another_executor():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.GELU()), torch.randn(2, 3)
    compiled = thunderfx(model, executors=[thunder.sdpa_executor, fastexec.executor])
    assert_close(compiled(x), model(x))
    assert "fastexec0" in str(compiled.last_traces[0])
    assert "misses: 1" in fastexec.explain(compiled)


def test_a_jitted_function_inside_torch_compile(jit):
    inner = jit(lambda x: x.sin())
    inner(torch.zeros(1))
    assert_close(torch.compile(lambda x: inner(x) + 1, backend="eager", fullgraph=True)(torch.zeros(1)), torch.ones(1))

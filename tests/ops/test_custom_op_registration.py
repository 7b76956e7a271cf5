"""The op as torch sees it: registrations, compilers, redefinition, bad definitions and missing private names."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from fastexec.compat import dispatcher
from fastexec.ops import CustomOp, custom_op, definition_of, direct_call
from tests.ops.test_custom_op import called_directly, outcome, twins

X = torch.arange(3.0)


def double(x: Tensor) -> Tensor:
    return x * 2


def triple(x: Tensor) -> Tensor:
    return x * 3


def write_row(cache: Tensor, row: Tensor, position: int = 0) -> None:
    cache[position] = row


def differentiable():
    op = twins(double)[0]
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, grad: grad * 2)
    return op


def test_same_interface_as_torch():
    ours, theirs = twins(double)
    assert isinstance(ours, CustomOp) and isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs).replace("them", "ours")
    described = [
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (custom_op, torch.library.custom_op)
    ]
    assert described[0] == described[1]


def test_opcheck():
    functional = torch.library.opcheck(differentiable(), (X.clone().requires_grad_(),))
    mutable = torch.library.opcheck(twins(write_row, mutates_args=["cache"])[0], (torch.zeros(2, 3), X, 1))
    assert {*functional.values(), *mutable.values()} == {"SUCCESS"}


def test_autograd_after_a_direct_call():
    op = differentiable()
    x = X.clone().requires_grad_()
    with torch.no_grad():
        assert not op(x).requires_grad
    op(x).sum().backward()
    assert_close(x.grad, torch.full((3,), 2.0))


def test_vmap_rule():
    op = twins(double)[0]
    op(X)
    op.register_vmap(lambda info, dims, x: (x * 5, dims[0]))
    assert_close(torch.vmap(op)(X), X * 5)
    assert_close(op(X), X * 2)


def test_autocast_rule_added_after_a_direct_call():
    op = twins(double)[0]
    with torch.autocast("cpu"):
        assert op(X).dtype == torch.float32
        op.register_autocast("cpu", torch.float16)
        assert op(X).dtype == torch.float16
    assert op(X).dtype == torch.float32


@pytest.mark.parametrize("register", [CustomOp.register_kernel, torch.library.register_kernel])
def test_later_kernel(register):
    op = twins(double)[0]
    call = direct_call(op.overload)
    assert_close(call(X), X * 2)
    register(op, "cpu")(triple)
    for spelling in (op, op.overload, call):
        assert_close(spelling(X), X * 3)
    with op.set_kernel_enabled("cpu", False):
        assert_close(op(X), X * 2)
    assert_close(op(X), X * 3)


def test_kernel_for_one_of_several_devices():
    op = twins(double, device_types=["cpu", "cuda"])[0]
    op.register_kernel("cuda", triple)
    assert_close([op(X), op.overload(X)], [X * 2, X * 2])


@pytest.mark.parametrize("key", ["CPU", "AutogradCPU"])
def test_kernel_from_another_library(key):
    op = twins(double)[0]
    op(X)
    with torch.library._scoped_library("ours", "FRAGMENT") as library:
        library.impl(op.overload, triple, key)
        assert_close([op(X), op(X.double())], [X * 3, X.double() * 3])
    assert_close(op(X), X * 2)


@pytest.mark.parametrize("device_types", [None, "cpu", ["cuda", "cpu"]])
def test_op_without_tensors(device_types):
    def ones(size: int, device: torch.device) -> Tensor:
        return torch.ones(size, device=device)

    assert_close(twins(ones, device_types=device_types)[0](2, torch.device("cpu")), torch.ones(2))


def test_fake_and_meta_tensors_never_reach_the_kernel():
    op = twins(double)[0]
    op(X)
    op.register_fake(lambda x: x.new_empty(7))
    assert op(X.to("meta")).shape == (7,)
    assert op(FakeTensorMode().from_tensor(X)).shape == (7,)


def test_profiler_records_the_same_events():
    events = []
    for op in twins(double):
        op(X)
        with torch.autograd.profiler.profile() as profile:
            op(X)
        events.append([event.name.replace("them::", "ours::") for event in profile.function_events])
    assert events[0] == events[1] != []


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.write, self.double = twins(write_row, mutates_args=["cache"])[0], differentiable()

    def forward(self, cache, row):
        self.write(cache, self.double(row), position=1)
        return cache.sum(0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("capture", ["compile", "export", "strict export", "fx", "jit.trace"])
def test_captured_as_an_op(capture):
    step, example = Step(), (torch.zeros(2, 3), X)
    step(*example)
    graphs = []
    if capture == "compile":
        aot_eager = torch._dynamo.lookup_backend("aot_eager")
        run = torch.compile(step, fullgraph=True, backend=lambda g, x: graphs.append(g.graph) or aot_eager(g, x))
    elif capture == "jit.trace":
        if not hasattr(torch.jit, "trace"):
            pytest.skip("this torch has no jit.trace")
        run = torch.jit.trace(lambda x: step.double(x), (X,))
        assert step.double.qualname in str(run.graph)
        return
    else:
        strict = capture == "strict export"
        run = torch.fx.symbolic_trace(step) if capture == "fx" else torch.export.export(step, example, strict=strict)
        graphs.append(run.graph)
        run = run if capture == "fx" else run.module()
    cache = torch.zeros(2, 3)
    assert_close(run(cache, X + 1), (X + 1) * 2)
    assert cache._version > 0
    assert {step.write.overload, step.double.overload} <= {node.target for node in graphs[0].nodes}


@pytest.mark.parametrize("schema", ["(Tensor x) -> Tensor", "(Tensor x, Layout? unread=None) -> Tensor"])
def test_dynamo_starts_no_graph_at_the_op_or_its_kernel(schema):
    def body(x):
        return x + torch.compiler.is_dynamo_compiling()

    op = twins(body, schema=schema)[0]
    uncompiled_frame = torch.compiler.disable(lambda x: op(x), recursive=False)
    assert_close(torch.compile(lambda x: uncompiled_frame(x), backend="eager")(X), X)


@pytest.mark.parametrize("define", [custom_op, torch.library.custom_op])
def test_redefinition_runs_the_new_body(define):
    def shifted(x: Tensor, by: int = 10) -> Tensor:
        return x + by

    first = custom_op("ours::redefined", double, mutates_args=())
    first.register_fake(torch.empty_like)
    held = first.overload
    call, token = direct_call(held), definition_of(held)
    compiled = torch.compile(lambda x: first(x), backend="eager", fullgraph=True)
    assert_close([call(X), compiled(X)], [X * 2] * 2)

    define("ours::redefined", shifted, mutates_args=()).register_fake(lambda x, by=10: torch.empty_like(x))
    for spelling in (first, call, compiled, torch.ops.ours.redefined):
        assert_close(spelling(X), X + 10)
    assert definition_of(held) is not token
    assert (direct_call(held) is None) == (define is not custom_op)


def test_definition_token():
    ours, theirs = twins(double)
    token = definition_of(ours.overload)
    ours(X)
    assert definition_of(ours.overload) is token is not None
    torch.library.register_fake(ours.qualname, torch.empty_like)
    assert definition_of(ours.overload) is not token
    for other in (theirs._opoverload, torch.ops.aten.add.Tensor):
        assert definition_of(other) is None and direct_call(other) is None


def unannotated(x, y: Tensor) -> Tensor:
    return x + y


def no_return_annotation(x: Tensor):
    return x + 1


@pytest.mark.parametrize(
    ("body", "options", "fix"),
    [
        (write_row, {"mutates_args": ["cash"]}, "choose mutates_args from the tensors among cache, row, position"),
        (write_row, {"mutates_args": "cache"}, r'write mutates_args=\("cache",\)'),
        (write_row, {"mutates_args": ["position"]}, "only Tensors or collections of Tensors can be mutated"),
        (double, {"mutates_args": ["x"], "schema": "(Tensor x) -> Tensor"}, "make these consistent"),
        (unannotated, {"mutates_args": ()}, "annotate x, as in `x: torch.Tensor`"),
        (no_return_annotation, {"mutates_args": ()}, "No return type annotation was provided. Please add one"),
    ],
)
def test_bad_definition(body, options, fix):
    with pytest.raises(ValueError, match=f"^ours::bad: .*{fix}"):
        custom_op("ours::bad", body, **options)


def test_name_without_a_namespace():
    with pytest.raises(ValueError, match='such as "mylib::double"'):
        custom_op("double", double, mutates_args=())


def test_missing_fake_kernel():
    op = twins(double)[0]
    with FakeTensorMode(), pytest.raises(RuntimeError, match=f"{op.qualname}.*double.register_fake"):
        op(torch.ones(1))


def test_device_without_a_kernel():
    op = twins(double, device_types="cuda")[0]
    with pytest.raises(NotImplementedError, match=rf'{op.qualname} .* only for cuda.*register_kernel\("cpu"\)'):
        op(X)


def test_kernels_own_error_is_left_alone():
    def body(x: Tensor) -> Tensor:
        raise NotImplementedError("not yet")

    assert outcome(twins(body, device_types="cpu")[0], X.clone().requires_grad_()) == (NotImplementedError, "not yet")


@pytest.mark.parametrize("missing", ["a function", "an attribute"])
def test_dispatcher_serves_when_a_private_name_is_missing(monkeypatch, missing):
    def body(x: Tensor) -> None:
        x.numpy()[:] = called_directly()

    if missing == "a function":
        monkeypatch.setattr(dispatcher.DIRECT_CALLS, "met", False)
    else:
        monkeypatch.setattr(dispatcher, "library_of", lambda op: None)
    op, x = twins(body, mutates_args=["x"])[0], torch.ones(1)
    direct_call(op.overload)(x)
    assert (x.item(), x._version) == (0, 1)


WITHOUT_A_NAME = """
import torch
del torch._C._storage_address
from fastexec.ops import custom_op
op = custom_op("ours::add", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor")
print(op(torch.ones(1)).item())
"""


def test_import_without_a_private_name():
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", WITHOUT_A_NAME], capture_output=True, text=True, cwd=root)
    assert done.stdout.strip() == "2.0", done.stderr
    assert "_storage_address is missing" in done.stderr

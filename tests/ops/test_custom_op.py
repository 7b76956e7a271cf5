"""A call of fastexec.custom_op, by either path, does what a call of torch.library.custom_op does."""

import contextlib
import itertools
import re
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.types import Number
from torch.utils._python_dispatch import TorchDispatchMode

from fastexec.ops import custom_op

_serials = itertools.count()


def twins(body, **options):
    """Return `body` as our op and as torch's, under one name in two namespaces."""
    name = f"op{next(_serials)}"
    options.setdefault("mutates_args", ())
    return custom_op(f"ours::{name}", body, **options), torch.library.custom_op(f"them::{name}", body, **options)


def called_directly():
    """Tell a kernel whether the generated call is its caller."""
    return sys._getframe(2).f_code.co_filename.startswith("<fastexec")


def describe(value):
    if isinstance(value, Tensor):
        return type(value), value.dtype, value.requires_grad, value.to_dense().tolist()
    if isinstance(value, list | tuple):
        return type(value), [describe(item) for item in value]
    return type(value), repr(value)


def outcome(call, *args, **kwargs):
    try:
        return describe(call(*args, **kwargs))
    except Exception as error:
        return type(error), re.sub(r"ours|them|0x\w+|\(with implementation in .*?\):", "", str(error))


def thread_state():
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return repr(keys), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")


class Subclass(Tensor):
    pass


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Dispatches(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class InvisibleDispatches(Dispatches):
    @classmethod
    def ignore_compile_internals(cls):
        return True


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(2)


#: How to make a tensor, and whether it allows a direct call.
TENSORS = {
    "plain": (lambda: torch.ones(2), True),
    "view": (lambda: torch.ones(2, 3)[:, 1], True),
    "integer": (lambda: torch.ones(2, dtype=torch.int64), True),
    "frozen parameter": (lambda: torch.nn.Parameter(torch.ones(2), requires_grad=False), True),
    "inference": (inference_tensor, True),
    "needs grad": (lambda: torch.ones(2, requires_grad=True) * 1, None),
    "negative view": (lambda: torch.ones(2)._neg_view(), False),
    "conjugate view": (lambda: torch.tensor([1j, 2j]).conj(), False),
    "sparse": (lambda: torch.ones(2).to_sparse(), False),
    "subclass": (lambda: torch.ones(2).as_subclass(Subclass), False),
}
STATES = {
    "default": (contextlib.nullcontext, True),
    "no_grad": (torch.no_grad, True),
    "inference_mode": (torch.inference_mode, True),
    "autocast": (lambda: torch.autocast("cpu"), True),
    "function mode": (Functions, False),
    "default device": (lambda: torch.device("cpu"), False),
    "dispatch mode": (Dispatches, False),
    "invisible dispatch mode": (InvisibleDispatches, False),
    "profiler": (torch.autograd.profiler.profile, False),
}


@pytest.mark.parametrize("mutates", [False, True])
@pytest.mark.parametrize("state", STATES)
def test_every_tensor_in_every_state(state, mutates):
    seen, direct = [], []

    def body(x: Tensor) -> Tensor:
        direct.append(called_directly())
        seen.append((thread_state(), x.is_neg(), x.is_conj()))
        return (x.mul_(2) if mutates else x).clone()

    ops = twins(body, mutates_args=["x"] if mutates else [])
    enter, state_is_plain = STATES[state]
    for label, (make, is_plain) in TENSORS.items():
        if is_plain is None:
            is_plain = state in ("no_grad", "inference_mode")
        ops[0](torch.ones(2))  # a remembered route must not be taken for the wrong call
        reports = []
        for op in (ops[1], ops[0].overload, ops[0], ops[0]):
            x = make()
            seen.clear()
            direct.clear()
            with enter():
                before = thread_state()
                result = outcome(op, x)
                assert thread_state() == before
            reports.append((result, list(seen), describe(x), None if x.is_inference() else x._version))
        assert reports == reports[:1] * 4, label
        assert any(direct) == (state_is_plain and is_plain), label


ONE = torch.ones(1)
ANYTHING = [
    *(None, True, 0, 1, 2, -(2**62) - 1, 2**63, 0.0, -0.0, 1.0, 2.5, float("nan"), 1j, "a", "é", "cpu", "\ud800"),
    *(np.float32(2), np.float64(2), np.int64(2), torch.float16, torch.int8, torch.device("cpu"), torch.device("meta")),
    *([], [1, 2], (1, 2), torch.Size([1, 2]), [1.5, 2], [True], [None], range(2), ONE, [ONE], (ONE, None), [ONE, 1]),
]
RECEIVED = []


def scalars(
    x: Tensor,
    count: int,
    scale: float = 1,
    shift: float = 0.0,
    number: Number = 1,
    flag: bool = True,
    *,
    dtype: torch.dtype = torch.float16,
    name: str | None = "a",
    device: torch.device | None = None,
) -> Tensor:
    RECEIVED.append((describe([x, count, scale, shift, number, flag, dtype, name, device]), called_directly()))
    return x.clone()


def explicit(*args, **kwargs):
    RECEIVED.append((describe([args, sorted(kwargs.items())]), called_directly()))


CALLS = {
    "scalars": (
        twins(scalars),
        {"x": ONE, "count": 2, "scale": 2, "shift": -0.0, "number": 1.0, "flag": True},
        {"dtype": torch.float16, "name": None, "device": torch.device("cpu")},
    ),
    "sequences": (
        twins(
            explicit,
            schema="(Tensor[] tensors, SymInt[] sizes, Tensor? maybe=None, Tensor?[]? holes=None, "
            "float[]? weights=None, *, bool[] flags) -> ()",
        ),
        {"tensors": (ONE, ONE), "sizes": torch.Size([2]), "maybe": ONE, "holes": (None, ONE), "weights": (1, 2.0)},
        {"flags": (True,)},
    ),
    "names that the generated code uses": (
        twins(explicit, schema="(Tensor op, Tensor input, int route, float type, int args=1, *, int kwargs=2) -> ()"),
        {"op": ONE, "input": ONE, "route": 1, "type": 1, "args": 2},
        {"kwargs": 3},
    ),
    "explicit": (
        twins(explicit, schema="(Tensor x, int[] dims=[1, 2], Scalar s=2.5, *, str mode='a') -> ()"),
        {"x": ONE, "dims": (1, 2), "s": 2.5},
        {"mode": "b"},
    ),
}


def assert_same_call(ops, args, kwargs):
    reports = []
    for op in reversed(ops):
        RECEIVED.clear()
        reports.append((outcome(op, *args, **kwargs), [values for values, _ in RECEIVED]))
    assert reports[0] == reports[1], (args, kwargs)


@pytest.mark.parametrize("name", CALLS)
def test_each_argument_is_coerced_or_refused_alike(name):
    ops, positional, keywords = CALLS[name]
    assert_same_call(ops, positional.values(), keywords)
    assert [direct for _, direct in RECEIVED] == [True]
    for parameter, value in itertools.product([*positional, *keywords], ANYTHING):
        changed = {**positional, **keywords, parameter: value}
        assert_same_call(ops, [changed[key] for key in positional], {key: changed[key] for key in keywords})


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(sorted(CALLS)), st.data())
def test_any_spelling_of_a_call(name, data):
    ops, positional, keywords = CALLS[name]
    items = [*positional.items(), *keywords.items()]
    split = data.draw(st.integers(0, len(positional) + 1))
    left_out = data.draw(st.sets(st.sampled_from([key for key, _ in items]), max_size=3))
    kwargs = {key: value for key, value in items[split:] if key not in left_out}
    kwargs |= data.draw(st.sampled_from([{}, {}, {}, {"unknown": 1}, dict(items[:1])]))
    assert_same_call(ops, [value for _, value in items[:split]], kwargs)


RESULTS = {
    "fresh": lambda x: x.clone(),
    "the input": lambda x: x,
    "a view of the input": lambda x: x[:1],
    "a detached input": lambda x: x.detach(),
    "a view of a temporary": lambda x: x.clone()[:1],
    "sparse": lambda x: x.to_sparse(),
    "a subclass": lambda x: x.clone().as_subclass(Subclass),
    "none": lambda x: None,
    "an int": lambda x: 1,
    "a float": lambda x: 1.5,
    "a tuple": lambda x: (x.clone(), x.clone()),
    "a list": lambda x: [x.clone(), x.clone()],
    "one tensor twice": lambda x: (x.clone(),) * 2,
    "a list with the input": lambda x: [x.clone(), x],
    "a tensor and an int": lambda x: (x.clone(), 1),
    "an error": lambda x: 1 / 0,
}


@pytest.mark.parametrize("inputs", ["Tensor x", "Tensor[] x"])
@pytest.mark.parametrize(
    "returns", ["()", "Tensor", "Tensor?", "Tensor[]", "(Tensor, Tensor)", "(Tensor, float)", "SymInt", "float"]
)
def test_results_are_converted_or_refused_alike(inputs, returns):
    runs = []

    def body(x):
        runs.append(called_directly())
        return RESULTS[label](x[0] if isinstance(x, list) else x)

    ours, theirs = twins(body, schema=f"({inputs}) -> {returns}")
    x = [torch.ones(2)] if "[]" in inputs else torch.ones(2)
    before = thread_state()
    for label in RESULTS:
        runs.clear()
        assert outcome(ours, x) == outcome(theirs, x), label
        assert runs == [True, False], "each kernel runs once"
    assert thread_state() == before


def test_kernel_gets_its_own_list():
    def body(xs: list[Tensor]) -> Tensor:
        return xs.pop().clone()

    xs = [torch.ones(1)]
    twins(body)[0](xs)
    assert len(xs) == 1


def test_kernel_runs_without_autograd():
    weight = torch.ones(2, requires_grad=True)

    def body(x: Tensor) -> Tensor:
        return x * weight

    for op in twins(body):
        assert not any(op(torch.ones(2)).requires_grad for _ in range(3))
        with forward_ad.dual_level():
            assert forward_ad.unpack_dual(op(forward_ad.make_dual(torch.ones(2), torch.ones(2)))).tangent is None


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_after_a_plain_call():
    def body(x: Tensor) -> Tensor:
        return x.clone()

    nested = torch.nested.nested_tensor([torch.ones(2, 2), torch.ones(1, 2)])
    ours, theirs = twins(body)
    ours(torch.ones(2, 2))
    for transform in (lambda op: op, torch.vmap):
        assert outcome(transform(ours), nested)[0] == outcome(transform(theirs), nested)[0]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        Tensor.to_sparse_csr,
        Tensor.to_mkldnn,
        torch._to_functional_tensor,
        lambda x: torch._efficientzerotensor(x.shape),
        lambda x: x.to_sparse_bsc(1),
    ],
)
def test_tensors_without_plain_memory_take_the_dispatcher(convert):
    def body(x: Tensor) -> bool:
        return called_directly()

    ours, theirs = twins(body)
    x = torch.ones(2, 2)
    for _ in range(2):
        assert ours(x) and ours(x.sum())
        assert outcome(ours, convert(x)) == outcome(theirs, convert(x))


def test_more_kinds_of_tensors_than_are_remembered():
    def body(x: Tensor, y: Tensor) -> Tensor:
        assert called_directly()
        return x + y

    op = twins(body)[0]
    for rank, dtype in [*itertools.product(range(8), (torch.float32, torch.int32, torch.float64))] * 2:
        x = torch.ones([1] * rank, dtype=dtype)
        torch.testing.assert_close(op(x, x), x * 2)
        torch.testing.assert_close(op(x, x * 2), x * 3)


def test_recursion_and_threads_restore_the_state():
    def body(x: Tensor, depth: int) -> Tensor:
        if depth == 0:
            everyone_is_inside.wait(timeout=30)
        return op(x, depth - 1) + 1 if depth else x.clone()

    def work():
        before = thread_state()
        reports.append((op(torch.zeros(1), 3).item(), thread_state() == before))

    op, reports, everyone_is_inside = twins(body)[0], [], threading.Barrier(3)
    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert reports == [(3, True)] * 3


@pytest.mark.parametrize("schema", ["(Tensor x, int[2] size) -> ()", "(Tensor x, int lambda) -> ()"])
def test_schemas_left_to_the_dispatcher(schema):
    assert_same_call(twins(explicit, schema=schema), [ONE, 3], {})
    assert [direct for _, direct in RECEIVED] == [False]

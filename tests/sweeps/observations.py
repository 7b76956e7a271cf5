"""All that a caller can see of one call, and how two such observations differ."""

import contextlib
import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map

#: For `compile_executor`, as a share of the largest finite element.
TOLERANCES = {
    **{torch.float64: 1e-9, torch.complex128: 1e-9, torch.float32: 1e-4, torch.complex64: 1e-4},
    **{torch.float16: 5e-3, torch.complex32: 5e-3, torch.bfloat16: 4e-2},
}


@dataclass
class Case:
    name: str
    function: Callable
    args: tuple
    kwargs: dict = field(default_factory=dict)
    mode: Callable = contextlib.nullcontext
    has_inference_tensors: bool = False
    differentiates: bool = False
    one_by_one: bool = False  # a backward pass for each result
    later_args: tuple = ()  # for each further call; by default there is one, with `args` again
    is_repeatable: bool = True  # whether eager gives the same bits each time
    inner_dtypes: tuple = ()  # of values on the way, which may be coarser than the results
    has_values: bool = True  # `empty` and its like have only layouts


@contextlib.contextmanager
def autocast():
    with torch.autocast("cpu"):
        yield


@contextlib.contextmanager
def inference_and_autocast():
    with torch.inference_mode(), torch.autocast("cpu"):
        yield


def slack_for(case, exact):
    """The least share by which results may differ, or None if they must have the very bits."""
    if exact and case.is_repeatable:
        return None
    casts = [torch.bfloat16] * (case.mode in (autocast, inference_and_autocast))
    return max((TOLERANCES.get(each, 0) for each in (*case.inner_dtypes, *casts)), default=0)


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def copy_of(arguments, differentiates):
    """New leaves with the same values, strides and offsets, which share memory as the given ones do."""
    storages, tensors = {}, {}

    def copy_tensor(value):
        if not is_dense(value) or value.is_conj() or value.is_neg() or value.is_meta:
            return value.detach().clone()
        storage = value.untyped_storage()
        if storage._cdata not in storages:
            storages[storage._cdata] = value.new_empty(0).detach().set_(storage.clone())
        base = storages[storage._cdata].view(value.dtype)
        return base.as_strided(value.shape, value.stride(), value.storage_offset()).detach()

    def copy_leaf(value):
        if isinstance(value, torch.Tensor) and id(value) not in tensors:
            tensors[id(value)] = copy_tensor(value).requires_grad_(differentiates and value.requires_grad)
        return tensors.get(id(value), value)

    return tree_map(copy_leaf, arguments, is_leaf=lambda value: isinstance(value, torch.Size))


def _version(tensor):
    return None if tensor.is_inference() else tensor._version


def _strides(tensor):
    """Those that lead to another element."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def _sharing(tensors):
    """For each tensor, the first that has the same memory."""
    storages = [each.untyped_storage()._cdata if each.numel() else None for each in tensors]
    return [storages.index(each) for each in storages]


def _gradients(outputs, inputs, one_by_one):
    roots = [each for each in outputs if is_dense(each) and each.requires_grad]
    leaves = [each for each in inputs if each.requires_grad]
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(each.shape, dtype=each.dtype, generator=generator) for each in roots]
    passes = zip(roots, weights, strict=True) if one_by_one else [(roots, weights)]
    return [
        gradient
        for root, weight in (passes if roots and leaves else ())
        for gradient in torch.autograd.grad(root, leaves, weight, retain_graph=one_by_one, allow_unused=True)
    ]


def _attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs), []
    except Exception as error:
        return [], [error]


def fresh_function(case):
    return copy.deepcopy(case.function) if isinstance(case.function, torch.nn.Module) else case.function


def observe(case, call, function):
    """`call` is `function`, or what a route has made of it."""
    with torch.inference_mode(case.has_inference_tensors):
        args, kwargs = copy_of((case.args, case.kwargs), case.differentiates)
    inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if isinstance(function, torch.nn.Module):
        inputs += [*function.parameters(), *function.buffers()]
    shapes = [each.shape for each in inputs]
    torch.default_generator.manual_seed(0)
    with case.mode():
        result, error = _attempt(call, *args, **kwargs)
    outputs = tree_leaves(result)
    dense = [each for each in (*inputs, *outputs) if is_dense(each)]
    seen = {
        "error": error,
        "outputs": outputs if case.has_values else [(each.shape, each.dtype) for each in outputs],
        "inputs": [
            # An `out` that is resized before an error holds whatever its new memory did.
            each.detach().clone() if case.has_values and (each.shape == shape or not error) else each.shape
            for each, shape in zip(inputs, shapes, strict=True)
        ],
        "versions": list(map(_version, inputs)),
        "identities": [[each is given for given in inputs] for each in outputs],
        "sharing": _sharing(dense),
        "strides": list(map(_strides, dense)),
        "requires_grad": [each.requires_grad for each in dense],
        "random state": [torch.get_rng_state()],
    }
    if case.differentiates:
        seen["gradients"], seen["error of backward"] = _attempt(_gradients, outputs, inputs, case.one_by_one)
    return seen


def one_line(value):
    return " ".join(str(value).split())[:200]


def _tensor_difference(got, want, slack):
    got, want = got.detach(), want.detach()
    if is_dense(got) and is_dense(want) and not want.is_meta and (got.dtype, got.shape) == (want.dtype, want.shape):
        got, want = got.flatten(), want.flatten()  # some samples have more dimensions than a reduction takes
        if want.is_floating_point() and want.itemsize > 1 and slack is None:
            signs_agree = (got.signbit() == want.signbit()) | want.isnan() | (got != want)
            if not signs_agree.all():
                return "a zero has the other sign"
        if want.dtype is not torch.complex32 and torch.equal(got, want):
            return None
    share, scale = 0 if slack is None or want.dtype not in TOLERANCES else max(slack, TOLERANCES[want.dtype]), 1.0
    if share and is_dense(want) and want.numel():
        scale = max(1.0, float(want.to(torch.complex128).abs().nan_to_num(0, 0, 0).max()))
    try:
        torch.testing.assert_close(got, want, rtol=0, atol=share * scale, equal_nan=True)
    except AssertionError as error:
        return one_line(error)
    return None


def _message(error):
    """Autograd names the node that made a tensor, and ours stands for many."""
    text = re.sub(r", which is output \d+ of \w+,", "", str(error).partition("\n")[0])
    return re.sub(r"output \d+ of \w+", "an output", text)


def _difference(got, want, slack):
    if isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor):
        return _tensor_difference(got, want, slack)
    is_same = _message(got) == _message(want) if isinstance(want, Exception) else repr(got) == repr(want)
    return None if is_same and type(got) is type(want) else f"{one_line(repr(got))}, not {one_line(repr(want))}"


def difference(got, want, slack):
    """Describe the first one, if there is any."""
    for key, values in want.items():
        if len(got[key]) != len(values):
            return f"{key}: {one_line(got[key])}, not {one_line(values)}"
        for position, pair in enumerate(zip(got[key], values, strict=True)):
            if found := _difference(*pair, slack):
                return f"{key}[{position}]: {found}"
    return None

"""The private sides of autograd's Functions and nodes."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fastexec.compat.probe import TRACING, Needs, probe
from fastexec.compat.torch_tensors import FakeTensor

_EARLY_FREES = Needs("saved tensors are freed later")
_keeps_graph = _EARLY_FREES("torch._C._autograd:_get_current_graph_task_keep_graph")
_EARLY_FREES("torch._C:_FunctionBase.maybe_clear_saved_tensors")
_c_apply = probe("torch._C:_FunctionBase.apply", without="linking to autograd costs more")
_BelowAutograd = probe("torch._C:_AutoDispatchBelowADInplaceOrView", without="backward passes track their views")
probe("torch._C:_functions.MulBackward0._raw_saved_self", without="several outputs are not joined in one backward pass")
_defer_hooks = TRACING("torch._C._autograd:_saved_tensors_hooks_set_tracing")
_top_hooks = TRACING("torch._C._autograd:_top_saved_tensors_default_hooks")
_AccumulateGrad = TRACING.class_at("torch._C:_functions.AccumulateGrad")
running_node = TRACING("torch._C:_current_autograd_node")
running_pass = TRACING("torch._C:_current_graph_task_id")
_will_execute = probe("torch._C:_will_engine_execute_node", without="create_graph=True computes unwanted gradients")
_SINGLY = Needs("a backward pass checks the version of every saved tensor")
_SINGLY("torch._C:_FunctionBase._raw_saved_tensors")
TRACING("torch._C:_FunctionBase._sequence_nr")
_same_shape_view = TRACING("torch:ops.aten._unsafe_view.default._op")
TRACING("torch:Tensor._backward_hooks")
TRACING("torch:Tensor._post_accumulate_grad_hooks")

_INEXACT = frozenset(
    f"{name}Backward{number}"
    for number, names in enumerate(("Prod Cumprod LinalgDet Median Nanmedian Ormqr", "Prod MaskedFill"))
    for name in names.split()
)
#: The operations whose derivatives only move the elements of a gradient.
_MOVES = frozenset(
    f"{name}Backward"
    for name in (
        *("T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Alias", "Clone", "Squeeze", "Unsqueeze"),
        *("Select", "Slice", "Split", "SplitWithSizes", "Unbind", "Cat", "Stack"),
    )
)
#: The attributes of a tensor that hold its hooks, each None or a dict.
HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
#: Questions whose answer is true while something expects to see autograd at work, with its name.
WATCHERS: dict[Callable[[], Any], str] = {
    functools.partial(_top_hooks or bool, True): "hooks on saved tensors",
    torch.is_anomaly_enabled: "anomaly detection",
}
#: Set while `saved_by` reads a node, which must not make a checkpoint compute anything.
_is_peeking = contextvars.ContextVar("is_peeking", default=False)


class _Hooked(Exception):
    """Raised in place of calling a hook that would unpack a saved tensor."""


@contextlib.contextmanager
def private_saved_tensors() -> Iterator[None]:
    """Keep fakes from the user's saved-tensor hooks, such as those of activation checkpointing."""
    before = _defer_hooks(True)
    try:
        yield
    finally:
        _defer_hooks(before)


@contextlib.contextmanager
def own_saved_tensor_hooks(pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> Iterator[None]:
    """Hooks that apply even inside `private_saved_tensors`."""

    def unpack_unless_peeking(packed: Any) -> Any:
        if _is_peeking.get():
            raise _Hooked
        return unpack(packed)

    before = _defer_hooks(False)
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack_unless_peeking):
            yield
    finally:
        _defer_hooks(before)


@contextlib.contextmanager
def without_hooks(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Set aside the hooks that `register_hook` has put on these tensors, unless they are fakes."""
    tables = [each._backward_hooks for each in tensors if not isinstance(each, FakeTensor)]
    kept = [(table, table.copy()) for table in tables if table]
    try:
        for table, _ in kept:
            table.clear()
        yield
    finally:
        for table, hooks in kept:
            table.update(hooks)


def is_accumulator(node: Any) -> bool:
    return isinstance(node, _AccumulateGrad)


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def _is_function(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.FunctionCtx)


def saved_by(node: Any) -> list[Any]:
    """The tensors and the lists of them that `node` has saved. Raises if one was freed or overwritten.

    Those that a checkpoint would compute again are left out.
    """
    saved, token = [], _is_peeking.set(True)
    try:
        for name in ["saved_tensors"] if _is_function(node) else _saved_names(node.__class__):
            with contextlib.suppress(_Hooked):
                saved.append(getattr(node, name))
    finally:
        _is_peeking.reset(token)
    return saved


def attributes_of(node: Any) -> list[Any]:
    """What an autograd Function has put on its `ctx`."""
    return list(vars(node).values()) if _is_function(node) else []


def saved_tensor_reader(ctx: Any) -> Callable[[int], torch.Tensor]:
    """Gives one of `ctx.saved_tensors`, whatever has happened to the others. It must be no output of the Function.

    It unpacks each only once, as hooks on saved tensors expect.
    """
    if _SINGLY.met and all(hasattr(each, "unpack") for each in ctx._raw_saved_tensors[:1]):  # not in torch 2.9
        return functools.cache(lambda position: ctx._raw_saved_tensors[position].unpack())
    return tuple(ctx.saved_tensors).__getitem__


def says_overwritten(error: RuntimeError) -> bool:
    return "modified by an inplace operation" in str(error)


def age_of(node: Any) -> int:
    """A number that is greater for a node that was made later. The engine runs the latest that is ready."""
    return 0 if node is None else node._sequence_nr()


def will_run(node: Any) -> bool:
    """During a backward pass: whether the engine has a use for a gradient that is handed to `node`."""
    try:
        return node is not None and (_will_execute is None or _will_execute(node))
    except RuntimeError:  # it refuses the question for just those leaves that `torch.autograd.grad` was asked about
        return True


def edge_maker() -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that makes an *edge* to each of many tensors with one dtype and device.

    An edge hands its gradient on to that tensor, and keeps none of its memory alive.
    """
    latest = None

    def edge_to(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal latest
        shape, blank = tensor.shape, latest
        if blank is None or blank.shape != shape:
            blank = latest = tensor.new_empty_strided(shape, (0,) * len(shape))
        edge = _same_shape_view(tensor, shape)  # unlike other views, it has no `_base`
        edge.data = blank
        return edge

    return edge_to


def only_moves_elements(node: Any) -> bool:
    return node.name().rstrip("0123456789") in _MOVES


def complaint_of(node: Any) -> str | None:
    """What running `node` would raise, if what it saved was freed or overwritten."""
    try:
        saved_by(node)
    except RuntimeError as error:
        return str(error)
    return None


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without the Python layer that serves functorch, which the entry has already ruled out."""
    if _c_apply is None or not hasattr(function.apply, "__func__"):  # all of it is in C since torch 2.16
        return function.apply
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def release_saved_tensors(ctx: Any) -> None:
    """Let a backward pass free what was saved as it goes, unless the graph is retained."""
    if _EARLY_FREES.met and not _keeps_graph():
        ctx.maybe_clear_saved_tensors()


def saves_tensors(node: Any) -> bool:
    return bool(_saved_names(node.__class__))


def inexact_among(nodes: Iterable[Any]) -> str | None:
    """Name one of these nodes that has another formula for fake tensors, which rounds differently."""
    return next((node.name() for node in nodes if node.name() in _INEXACT), None)


def dirty_outputs(ctx: Any) -> tuple[Any, ...]:
    return getattr(ctx, "dirty_tensors", ())


def marked_outputs(ctx: Any) -> tuple[Any, ...]:
    return (*getattr(ctx, "non_differentiable", ()), *dirty_outputs(ctx))


def context_of(ctx: Any) -> dict[str, Any]:
    """The attributes that a forward has set on a FunctionCtx, directly or by its methods."""
    return {name: value for name, value in vars(ctx).items() if name not in ("needs_input_grad", "saved_tensors")}


def materializes_grads(ctx: Any) -> bool:
    """Whether backward gets zeros, and not None, for an output that has no gradient."""
    return getattr(ctx, "materialize_grads", True)


def is_once_differentiable(function: type[torch.autograd.Function]) -> bool:
    """Whether its backward always runs with grad mode off."""
    code = getattr(function.backward, "__code__", None)
    return code is torch.autograd.function.once_differentiable(abs).__code__


def has_separate_context_setup(function: type[torch.autograd.Function]) -> bool:
    return function.setup_context is not torch.autograd.Function.setup_context


def below_autograd(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Skip autograd's layers of each operation, for a function that changes no tensor of the user's."""
    if _BelowAutograd is None:
        return function

    def call(argument: Any) -> Any:
        with _BelowAutograd():
            return function(argument)

    return call

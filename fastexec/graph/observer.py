"""Notes the dispatcher operations that a call of torch reaches on fake tensors, as nodes of a graph."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fastexec.compat import custom_op_parts, symbols, torch_ops, torch_state
from fastexec.compat.missing_fakes import FAKE_KERNELS
from fastexec.compat.torch_tensors import FakeTensor, TorchDispatchMode
from fastexec.graph import known_zeros, measures
from fastexec.graph.calls import leaves, map_leaves, name_of
from fastexec.graph.composites import as_in_eager, is_kept_whole
from fastexec.graph.devices import is_accelerator, with_index
from fastexec.graph.fakes import Memory, has_known_sizes
from fastexec.graph.nodes import AtenCall, Measure, Node, values_in
from fastexec.graph.strides import with_eagers_strides
from fastexec.graph.values import Buffer, Value

aten = torch.ops.aten
_DEVICE = torch.ops.prim.device.default

_INDEXED = ("index", "gather", "scatter", "embedding", "take", "put", "nll_loss", "max_unpool", "multi")
_CHECKED = ("linalg_", "assert", "cholesky", "binary_cross_entropy", "bincount", "histc", "ctc", "one_hot")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod", "pow")
#: Their kernels multiply matrices through the dispatcher, where autocast is still on in eager.
_CAST_INSIDE = ("_trilinear", "_euclidean_dist", "linalg_matrix_exp", "linalg_pinv", "cov")
_LITERALS = (
    *(type(None), bool, int, float, complex, str, torch.Generator),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Observer(TorchDispatchMode):
    """Watches one call on fakes. The Recorder turns what it has seen into that call's Facts."""

    def __init__(self, memory: Memory, operands: Sequence[torch.Tensor], takes_custom_ops: bool = False) -> None:
        super().__init__()
        self.supports_higher_order_operators = True
        self.memory, self._operands = memory, operands
        self._is_casting = torch.is_autocast_enabled("cpu")
        self._takes_custom_ops = takes_custom_ops and not self._is_casting
        self.custom_op = ""  # the name of an operator that is not ATen's
        self.ops: list[Any] = []
        self.nodes: list[Node] = []
        self.written: set[Buffer] = set()
        self.numbers: set[Value] = set()  # the stand-ins that have arrived
        self.random = self.opaque = self.irregular = self.may_fail = False
        self.obstacle = ""  # why `nodes` are not all that the call does

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op is _DEVICE and type(args[0]) is FakeTensor:  # half of all that arrives
            return args[0].device
        kwargs = kwargs or {}
        if not isinstance(op, torch_ops.OpOverload):
            self.opaque = True
            return op(*args, **kwargs)
        if op.namespace == "prim":
            return op(*args, **kwargs)
        op, args = as_in_eager(op, args)
        if kwargs.get("device") is not None:  # torch's cache of fake results does not know of the current device
            kwargs = kwargs | {"device": with_index(kwargs["device"])}
        # Without autograd, as in inference mode, composites arrive whole.
        if (composite := torch_ops.composite_kernel(op)) and not is_kept_whole(op, args):
            with self:
                return composite(*args, **kwargs)
        if substitute := known_zeros.substitute(self.memory, op, args, kwargs):
            with self:
                return substitute()
        self.ops.append(op)
        given = torch_ops.all_arguments(op, args, kwargs)
        written = list(leaves(torch_ops.written_arguments(op, args, kwargs)))
        self.written.update(map(self.memory.buffer_of, written))
        operands, numbers = map_leaves(self._operand, given), self.numbers
        if numbers:
            args, kwargs = map_leaves(_example, (args, kwargs))
        result = torch_ops.quietly(FAKE_KERNELS.get(op.name()) or torch_ops.declared_view(op), args, kwargs)
        if op.namespace == "aten":
            if self.memory.measured is not None and not self.obstacle:
                self._measure(op, given, result)
            self._note(op, given, written)
            if not self.obstacle and torch_ops.makes_tensors(op) and all(map(self._has_layout, leaves(result))):
                result = with_eagers_strides(op, args, kwargs, result, is_random(op, given))
            self._add_node(op, operands, written, result)
        elif op.namespace != "prims" or not all(getattr(each, "is_meta", False) for each in leaves(result)):
            self._add_custom_op(op, given, operands, result)
        return result

    def _add_custom_op(self, op: Any, given: Any, operands: Any, result: Any) -> None:
        self.custom_op = self.custom_op or str(op)
        tensors = [each for each in leaves((given, result)) if isinstance(each, torch.Tensor)]
        is_plain = all(each.is_cpu and has_known_sizes(each) for each in tensors) and not self.numbers
        if self._takes_custom_ops and is_plain and op.namespace != "prims" and custom_op_parts.fits_a_program(op):
            self._add_node(op, operands, [], result)
        else:
            self.opaque = True

    def _measure(self, op: Any, given: tuple[Any, ...], result: Any) -> None:
        """If the operator makes a size that depends on data, compute that size before it."""
        if op is aten.select.int and _data_symbols_in(given):  # fakes do not ask whether the index is in range
            size, index = given[0].shape[given[1]], given[2]
            symbols.assume(index < size, -size <= index)
        counter = measures.counter_of(op, given, has_known_sizes)
        new = _data_symbols_in(result) - _data_symbols_in(given) if counter else set()
        if len(new) == 1 and self.memory.measured is not None:
            with self:
                count = self._operand(counter(*given))
            self.memory.measured |= new
            self.nodes.append(Measure(count, *new))

    def _has_layout(self, result: Any) -> bool:
        return result is None or self.memory.value_of(result) is not None

    def _operand(self, given: Any) -> Any:
        if isinstance(given, FakeTensor):
            value = self.memory.value_of(given)
            if value is None:
                self.refuse("has a tensor that is sparse, or whose size depends on data")
            return value
        if isinstance(given, torch.Tensor):  # what `torch.tensor` has made of Python's numbers
            if is_accelerator(given.device):  # as in eager, each call copies it from the host
                with torch_state.without_dispatch_modes():
                    given = given.cpu()
            constant = Buffer(given.untyped_storage().nbytes(), given.device, given)
            return Value(constant, given.dtype, tuple(given.shape), given.stride(), int(given.storage_offset()))
        if stand_in := symbols.stood_for(given):
            self.numbers.add(stand_in.meaning)
            return stand_in.meaning
        if isinstance(given, torch.SymInt) and (size := self.memory.size_of(given)) is not None:
            return size
        if not isinstance(given, _LITERALS):
            self.refuse(f"takes a {type(given).__name__}")
        return given

    def _note(self, op: Any, given: tuple[Any, ...], written: list[torch.Tensor]) -> None:
        name = name_of(op)
        self.may_fail |= _checks_data(name) or (
            name.startswith(_DIVISIONS)
            and not any(each.is_floating_point() for each in given if isinstance(each, torch.Tensor))
        )
        self.random |= is_random(op, given)
        if torch.Tag.inplace_view in op.tags and written:
            self.irregular |= name.startswith(("set_", "resize")) or any(written[0] is each for each in self._operands)
        elif name.startswith("as_strided"):  # it counts from the start of the storage, which a fake does not share
            self.irregular |= given[-1] is not None and self.memory.buffer_of(given[0]) in self.memory.inputs
            self.irregular |= not op.is_view
            self.irregular |= op.is_view and any(stride < 0 for stride in given[2])  # which only eager refuses
        elif name.startswith("_foreach_") and not torch_ops.counts_versions(op):
            # On a CPU these run one operator for each tensor, which counts.
            torch.autograd.graph.increment_version([each for each in written if not each.is_inference()])
        if name == "linalg_eig" or (name in ("_linalg_eigh", "_linalg_svd") and given[0].is_complex()):
            # On fakes, backward skips its check that the loss does not depend on the phases of complex vectors.
            self.irregular |= any(each.requires_grad for each in (given[0], *self._operands))
        self.irregular |= self._is_casting and name in _CAST_INSIDE
        self.irregular |= name == "mkldnn_rnn_layer"  # it keeps what backward needs only if grad mode is on

    def _add_node(self, op: Any, operands: tuple[Any, ...], written: list[torch.Tensor], result: Any) -> None:
        tensors = [] if result is None else list(leaves(result))
        if not all(isinstance(each, torch.Tensor | None) for each in tensors):
            is_about_sizes = name_of(op) in ("is_same_size", "_has_same_storage_numel")
            return None if is_about_sizes else self.refuse("reads a tensor's value")
        results, targets = tuple(map(self._operand, tensors)), tuple(map(self._operand, written))
        if op is aten.lift_fresh.default and is_accelerator(result.device):
            op = torch_ops.to_copy
            operands = torch_ops.all_arguments(op, operands, {"device": result.device})
        elif op is aten.lift_fresh.default:
            op = aten.clone.default
            operands = (*operands, None)
        elif name_of(op) == "_efficientzerotensor":  # forward-mode derivatives use these, and meta tensors for shapes
            op = aten.zeros.default
        elif tensors and all(each is not None and each.is_meta for each in tensors):
            return None
        elif torch_ops.declared_view(op).is_view or torch.Tag.inplace_view in op.tags:
            if any(isinstance(each, Value) for each in leaves(operands[1:])):
                self.refuse("takes a number that changes")
            return None
        # Fakes resize the target of some in-place operators, where eager raises.
        self.irregular |= not set(targets) <= {None, *values_in(operands)}
        made = [each.buffer for each in results if each is not None and each not in targets]
        if len(set(made)) < len(made) or not set(made).isdisjoint(each.buffer for each in values_in(operands)):
            self.refuse("has results that may share memory")
        return self.nodes.append(AtenCall(op, operands, results, targets))


def _data_symbols_in(values: Any) -> set[Any]:
    sizes = leaves([each.shape if isinstance(each, torch.Tensor) else each for each in leaves(values)])
    formulas = (
        symbols.formula_of(each) for each in sizes if type(each) is torch.SymInt and not symbols.stood_for(each)
    )
    return {symbol for each in formulas for symbol in symbols.data_symbols_of(each)}


def _example(given: Any) -> Any:
    stand_in = symbols.stood_for(given)
    return stand_in.example if stand_in else given


@functools.cache
def _checks_data(name: str) -> bool:
    return name.lstrip("_").removeprefix("unsafe_").startswith(_INDEXED + _CHECKED)


def is_random(op: Any, args: tuple[Any, ...]) -> bool:
    """Attention is tagged as random, even without dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    named = zip(torch_ops.schema_of(op).arguments, args, strict=True)
    return all(given for argument, given in named if argument.name == "dropout_p")

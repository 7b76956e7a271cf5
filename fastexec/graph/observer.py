"""Learns what a call of torch does from the dispatcher operations that it reaches."""

from typing import Any

import torch

from fastexec.compat.torch_ops import OpOverload, schema_of, written_arguments
from fastexec.compat.torch_tensors import TorchDispatchMode
from fastexec.graph.calls import leaves, name_of

_INDEXED = ("index", "gather", "scatter", "embedding", "take", "put", "nll_loss", "max_unpool", "multi")
_CHECKED = ("linalg_", "_linalg_", "_assert", "cholesky", "binary_cross_entropy", "bincount", "histc", "_ctc")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod", "pow")
# A compiled region would copy the whole buffer for an indexed write, and defines neither what empty
# tensors hold nor which of several equal values a sort puts first.
_EAGER_ONLY = ("empty", "new_empty", "topk", "sort", "_local_scalar_dense", *_CHECKED)
_ADDRESS_DEPENDENT = ("as_strided", "set_", "resize")
_DATA_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


class Observer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.supports_higher_order_operators = True
        self.ops: list[Any] = []
        self.written: list[torch.Tensor] = []
        self.random = self.opaque = self.irregular = self.may_fail = self.eager_only = False

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if not isinstance(op, OpOverload):
            self.opaque = True
        elif op.namespace != "prim":
            self._note(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))

    def _note(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.ops.append(op)
        name = name_of(op)
        written = [each for each in leaves(written_arguments(op, args, kwargs)) if isinstance(each, torch.Tensor)]
        self.written += written
        if op.namespace != "aten":
            self.opaque = True
            return
        operands = [each for each in leaves(args) if isinstance(each, torch.Tensor)]
        indexed = name.lstrip("_").removeprefix("unsafe_").startswith(_INDEXED)
        divides_integers = name.startswith(_DIVISIONS) and not any(each.is_floating_point() for each in operands)
        self.may_fail |= indexed or divides_integers or name.startswith(_CHECKED)
        self.random |= torch.Tag.nondeterministic_seeded in op.tags and not _is_switched_off(op, args, kwargs)
        self.irregular |= (torch.Tag.inplace_view in op.tags and bool(written)) or name.startswith(_ADDRESS_DEPENDENT)
        self.irregular |= name == "mkldnn_rnn_layer"  # it keeps what backward needs only if grad mode is on
        self.eager_only |= (
            name.startswith(_EAGER_ONLY)
            or (indexed and bool(written))
            or (name != "index" and any(tag in op.tags for tag in _DATA_DEPENDENT))
        )


def _is_switched_off(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Attention is tagged as random, even without dropout."""
    for position, argument in enumerate(schema_of(op).arguments):
        if argument.name == "dropout_p":
            return not (args[position] if position < len(args) else kwargs.get("dropout_p"))
    return False

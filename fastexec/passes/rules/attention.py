"""Scaled dot-product attention, as torch's CPU operators have it: by entry, head, position and feature."""

from collections.abc import Sequence
from typing import Any

import torch

from fastexec.graph.values import Value
from fastexec.passes.select import Emitter
from fastexec.passes.table import FLOATS, HALVES, require, rule


def _attend(
    emit: Emitter, name: str, reads: Sequence[Value], dropout: Any, is_causal: Any, mask: Value | None, scale: Any
) -> None:
    """The kernel checks the sizes, and leaves those that do not fit together to ATen."""
    query, key = reads[1:3] if name == "attention_backward" else reads[:2]
    require(query.ndim == key.ndim == 4 and dropout == 0 and type(is_causal) is bool)
    require(scale is None or type(scale) in (int, float))
    if mask is not None:
        sizes = (*query.sizes[:3], key.sizes[2])
        require(mask.dtype is query.dtype or (mask.dtype is torch.float32 and query.dtype in HALVES))
        require(mask.ndim in (2, 4))
        require(all(have in (1, want) for have, want in zip(mask.sizes, sizes[-mask.ndim :], strict=True)))
        reads = (*reads, mask.expanded(sizes))
    floats = () if scale is None else (float(scale),)
    emit.kernel(name, emit.call.writes, reads, (int(is_causal),), floats, may_decline=True)


@rule("_scaled_dot_product_flash_attention_for_cpu", dtypes=FLOATS | HALVES)
def attention(emit: Emitter, query: Value, key: Value, value: Value, *settings: Any) -> None:
    _attend(emit, "attention", (query, key, value), *settings)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward", dtypes=FLOATS)
def attention_backward(emit: Emitter, *args: Any) -> None:
    _attend(emit, "attention_backward", args[:6], *args[6:])

"""One C++ statement for each library call that a kernel can replace."""

import math
from dataclasses import replace

from fastexec.compiler.kernels import rule, views
from fastexec.compiler.kernels.operand import Operand

_QUERY_BLOCK = 32


def matmul(
    out: Operand,
    a: Operand,
    b: Operand,
    *,
    bias: Operand | None = None,
    alpha: float = 1,
    beta: float = 1,
    activation: str | None = None,
    threads: int,
    force: bool = False,
) -> str | None:
    """``out = activation(alpha * a @ b + beta * bias)``, or None to keep the library."""
    activation_type = views.activation_type(activation)
    # With an alpha of zero, whether a NaN in the product shows is up to the BLAS.
    if not views.all_float32(out, a, b, bias) or alpha == 0:
        return None
    if views.is_empty(out):
        return views.NOTHING_TO_DO
    batch, (m, n), k = math.prod(out.sizes[:-2]), out.sizes[-2:], a.sizes[-1]
    if not (force or rule.matmul_wins(m, n, k)):
        return None
    if not force:
        threads = rule.threads_for(batch * rule.effort(m, n, k), threads)
    bias = None if bias is None or beta == 0 else views.broadcast(bias, out.sizes)
    scales = views.ABSENT
    if alpha != 1 or (bias is not None and beta != 1):
        scales = f"fastexec::Scales{{{views.float_literal(alpha)}, {views.float_literal(beta)}}}"
    return views.call(
        "matmul",
        [batch, m, n, k, activation_type, threads],
        [views.matrices(out, writable=True), views.matrices(a), views.matrices(b), views.matrices(bias), scales],
    )


def attention(
    out: Operand,
    logsumexp: Operand | None,
    query: Operand,
    key: Operand,
    value: Operand,
    *,
    mask: Operand | None = None,
    is_causal: bool,
    scale: float | None,
    threads: int,
    force: bool = False,
) -> str | None:
    """Flash attention for the CPU without dropout, or None to keep the library."""
    if not views.all_float32(out, logsumexp, query, key, value, mask):
        return None
    batch, heads, queries, width = query.sizes
    if batch * heads * queries == 0:
        return views.NOTHING_TO_DO
    key_heads, keys = key.sizes[1:3]
    if views.is_empty(key) or key.sizes != value.sizes or key.sizes[0] != batch or heads % key_heads:
        return None
    if mask is not None:
        mask = views.broadcast(mask, (batch, heads, queries, keys))
    if logsumexp is not None:
        logsumexp = views.unsqueeze(logsumexp, 3)
    if is_causal:
        keys = min(keys, queries)
    elif queries == 1:  # The heads of a group act as its queries, so that keys and values are read once.
        out, query = _heads_as_queries(out, key_heads), _heads_as_queries(query, key_heads)
        mask = mask and _heads_as_queries(mask, key_heads)
        logsumexp = logsumexp and _heads_as_queries(logsumexp, key_heads)
        heads, queries = key_heads, heads // key_heads
    # Rows of scores are padded to whole vectors.
    largest_block = min(_QUERY_BLOCK, views.SCRATCH // 16 // math.ceil(keys / 16))
    if largest_block == 0 or not (force or rule.attention_wins(batch * heads, queries, keys, width)):
        return None
    blocks = math.ceil(queries / largest_block)
    block = math.ceil(queries / blocks)
    if not force:
        threads = rule.threads_for(2 * batch * heads * rule.effort(queries, keys, width), threads)
    if batch * heads * blocks == 1:
        threads = 1
    return views.call(
        "attention",
        [batch, heads, heads // key_heads, queries, block, keys, width, bool(is_causal), threads],
        [
            views.matrices(out, writable=True),
            views.matrices(logsumexp, writable=True),
            *map(views.matrices, (query, key, value, mask)),
            views.float_literal(width**-0.5 if scale is None else scale),
        ],
    )


def _heads_as_queries(operand: Operand, key_heads: int) -> Operand:
    """(batch, heads, 1, width) as (batch, key heads, heads of a group, width)."""
    grouped = views.split(operand, 1, key_heads)
    sizes, strides = grouped.sizes, grouped.strides
    return replace(grouped, sizes=(*sizes[:3], sizes[4]), strides=(*strides[:3], strides[4]))

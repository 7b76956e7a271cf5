"""Single calls of the kinds that compilers get wrong. All that a caller can see of each is compared with eager."""

import contextlib
import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.scenarios.helpers import ramp
from tests.sweeps.observations import Case, inference_and_autocast

INF, NAN = math.inf, math.nan
#: Each makes its case. With a size, the same function serves small and large tensors.
EDGES = {}


def edge(name, function, arguments, **settings):
    """`arguments` makes them, for a row length `n`."""
    assert name not in EDGES
    EDGES[name] = lambda n: Case(name, function, arguments(n), **settings)


def shuffled(*shape, dtype=torch.float32):
    """Each whole number below the count of elements, once."""
    return torch.randperm(math.prod(shape)).to(dtype).view(shape)


def cycle(values, n, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).repeat(n // len(values) + 1)[:n].clone()


def wave(*shape, grad=False, dtype=torch.float32):
    return (ramp(*shape, dtype=dtype) * 3).sin().requires_grad_(grad)


def rows(count, **options):
    return lambda n: tuple(wave(5, n, **options) * (at + 1) for at in range(count))


# Aliasing and writes


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


def rotate(a, b, c):
    kept = a * 1
    a.copy_(b), b.copy_(c), c.copy_(kept)
    return kept


def swap_rows(a):
    a[0], a[1] = a[1].clone(), a[0].clone()


def age(history):
    history[1:].copy_(history.clone()[:-1])


def shift_columns(history, new):
    history[:, :-1] = history[:, 1:] + 0
    history[:, -1] = new[:, 0]


def transpose_in_place(a):
    a[:, :2][:2].copy_(a[:, :2][:2].t().clone())


def read_around_write(a):
    before = a.sum(0)
    a[2].zero_()
    return before, a.sum(0), a[2] + 1


def polyak(targets, sources):
    torch._foreach_mul_(targets, 0.75)
    torch._foreach_add_(targets, sources, alpha=0.25)
    torch._foreach_lerp_(targets, sources, 0.5)


def in_pieces(split):
    def function(a):
        left, right = split(a * 2)
        return left.sigmoid_() * right.tanh_()

    return function


def write_through_pieces(a):
    made = a * 2
    made.unsafe_chunk(2)[0].add_(1), made.unsafe_split_with_sizes([1, 4])[1].mul_(3)
    torch.ops.aten._unsafe_view(made, [-1])[1::2].zero_()
    return made + 1


edge("swap", swap, rows(2))
edge("rotation", rotate, rows(3))
edge("swap of rows", swap_rows, rows(1))
edge("shift of rows", age, rows(1))
edge("shift of columns", shift_columns, rows(2))
edge("transpose in place", transpose_in_place, rows(1))
edge("roll in place", lambda a: a.copy_(a.roll(1, 1) * 2), rows(1))
edge("old value", lambda a, b, c: (b.copy_((a.clone(), a.copy_(c))[0]),), rows(3))
edge("reads around a write", read_around_write, rows(1))
edge("target in a broadcast", lambda a: a.sub_(a[:1].clone()).div_(a.abs().amax(1, True) + 1), rows(1))
edge("foreach reads its target", lambda a: torch._foreach_add_([a], [a.flip(0)]), rows(1))
edge("foreach reads an earlier target", lambda a, b: torch._foreach_add_([a, b], [b, a]), rows(2))
edge("foreach has a target twice", lambda a: torch._foreach_mul_([a, a], 2), rows(1))
edge(
    "foreach has a target twice in training",
    lambda a, b: (torch._foreach_add_([a, a], 1), b.sin())[1],
    lambda n: (wave(n), wave(n, grad=True)),
    differentiates=True,
)
edge("foreach on halves", lambda a: torch._foreach_copy_([a[:2], a[2:4]], [a[2:4], a[:2]]), rows(1))
edge("foreach versions", polyak, lambda n: ([wave(2, n), wave(n)], [ramp(2, n), ramp(n)]))
edge("writes through undeclared views", write_through_pieces, rows(1))
for name, split in {
    "unsafe_chunk": lambda a: a.unsafe_chunk(2, 1),
    "unsafe_split": lambda a: a.unsafe_split(2),
    "unsafe_split_with_sizes": lambda a: a.unsafe_split_with_sizes([2, 2]),
}.items():
    edge(f"pieces of {name}", in_pieces(split), lambda n: (wave(4, 2 * n, grad=True),), differentiates=True)
for dtype in (torch.float64, torch.float32, torch.int64):
    edge(
        f"0-dim {dtype} in place",
        lambda clock, step, a: (clock.add_(step.abs()) * 2, (a * clock + step).relu() * 2, step.fill_(3)),
        lambda n, dtype=dtype: (torch.tensor(1, dtype=dtype), torch.tensor(-2, dtype=dtype), wave(5, n)),
    )
for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell):
    edge(kind.__name__, kind(3, 4), lambda n: (wave(2, 3, grad=True),), differentiates=True)


# Numbers. A ratio or a sign shows what a tolerance would hide.


def positions(a):
    views = a.t(), (a + 1).t(), a.flip(0).t() * 2, a[:, ::2].t(), a.t().contiguous()
    return [find(each) for each in views for find in (torch.argmax, torch.argmin)]


def extremes(a):
    return *a.min(0), *a.max(0), *a.min(1), *a.max(1), a.amin(1), a.amax(1), a.min(), a.max()


def floored(a, b):
    return a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc"), a // 0.1, a % 0.1


def near_zero(a):
    return [each(a) / a for each in (torch.expm1, torch.log1p, torch.tanh, torch.sinh, torch.asinh, torch.erf, F.elu)]


def hyperbolic(huge, brink):
    edges = brink.sinh(), brink.cosh(), brink.exp()
    return huge.acosh(), huge.asinh(), huge.tanh(), F.softplus(huge) / huge, *[each.abs().log() for each in edges]


def signs(a, b):
    results = torch.minimum(a, b), torch.maximum(a, b), a + b, a - b, a * 0, a + 0, 0 - a, -a, a.abs(), a.sqrt()
    return [each.signbit() for each in (*results, a.relu(), a.clamp(min=0), a.round(), a.tanh(), a.sign())]


def without_first(c, a, b):
    in_batch = torch.baddbmm(c[None], a[None], b[None], beta=0)
    return torch.addmm(c, a, b, beta=0), torch.addmm(c[:1], a[:1], b, beta=0), c[0].addmv(a, b[:, 0], beta=0), in_batch


def not_simplified(a):
    return a * 0, a - a, a / a, a == a, a * 1 + 0, torch.where(a > 0, a, 0), a.relu(), a.amax(1), a.softmax(1), a**0


def resampled(a):
    modes = ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
    images = [F.interpolate(a, scale_factor=factor, mode=mode) for mode in modes for factor in ((1.2, 1.75), 0.7)]
    return torch.cat([each.flatten() for each in images])


edge("flat argmax", positions, lambda n: (shuffled(5, n),))
edge("flat argmax of a transposed input", positions, lambda n: (shuffled(n, 5).t(),))
edge("first of equal extremes", lambda a: (*positions(a), *extremes(a)), lambda n: (shuffled(5, n) % 3,))
edge("extremes with NaN", extremes, lambda n: (cycle([1, NAN, -2, 3, NAN, 0, 5], 5 * n).view(5, n),))
edge("extremes of bool", lambda a: (*extremes(a), *extremes(~a)), lambda n: (shuffled(9, n) % 3 == 0,))
edge("extremes of uint8", extremes, lambda n: ((shuffled(3, n) % 200 + 10).to(torch.uint8),))
edge("extremes of int8", extremes, lambda n: ((-10 - shuffled(3, n) % 100).to(torch.int8),))
edge("sums of bytes", lambda a: (a.sum(), a.cumsum(1), a + a, a * a), lambda n: (shuffled(3, n).to(torch.uint8),))
edge("arange past int32", lambda a: a + torch.arange(len(a)) * 700_000_000, lambda n: (torch.ones(n).long(),))
edge("arange past float64", lambda a: a + torch.arange(2**60, 2**60 + len(a)), lambda n: (torch.ones(n).long(),))
edge("int64 past float64", lambda a: (a + 1, a // 3, a % 7, a > 2**60, a.sum()), lambda n: (2**60 + torch.arange(n),))
edge("floors near multiples", floored, lambda n: (torch.arange(1.0, n + 1), torch.full((n,), 0.1)))
edge("floors by infinity and zero", floored, lambda n: (cycle([2.5, -2.5, 7, 0, INF], n), cycle([INF, -INF, 0], n)))
edge("floors of negative integers", floored, lambda n: (torch.arange(n) - 9, cycle([-4, 3, -1], n, torch.int64)))
edge("near zero", near_zero, lambda n: (cycle([1e-10, -3e-9, 2e-7, -1e-5, 1e-30], n),))
edge("near zero in float64", near_zero, lambda n: (cycle([1e-20, -3e-17, 2e-9], n, torch.float64),))
edge("hyperbolic", hyperbolic, lambda n: (cycle([3e19, 1e25, 2e38], n), cycle([88.9, -89.2, 88.4, 80], n)))
edge("signed zeros", signs, lambda n: (cycle([0.0, -0.0], n), cycle([-0.0, 0.0, 0.0, -0.0], n)))
edge("two signed zeros", signs, lambda n: (cycle([0.0, -0.0], 2), cycle([-0.0, 0.0], 2)))
edge("beta=0 with NaN", without_first, lambda n: (torch.full((4, 4), NAN), wave(4, n), wave(n, 4)))
edge("NaN is not simplified", not_simplified, lambda n: (cycle([1, NAN, INF, -INF, 0, 2, 3], 7 * n).view(n, 7).t(),))
edge("fractional interpolation", resampled, lambda n: (wave(1, 2, 4, 7, grad=True),), differentiates=True)
for dims, pool in enumerate((F.avg_pool1d, F.avg_pool2d, F.avg_pool3d), start=1):
    edge(
        f"ceil_mode in {dims}D",
        lambda a, pool=pool: pool(a, 3, 2, ceil_mode=True) + pool(a, 3, 3, 1, True, False).mean(),
        lambda n, dims=dims: (wave(1, 2, *[6] * dims, grad=True),),
        differentiates=True,
    )
edge("ceil_mode of max", lambda a: F.max_pool2d(a, 3, 2, ceil_mode=True), lambda n: (shuffled(1, 2, 6, 6),))
edge("a number to a power", lambda a: 2.0**a + 0 ** a.abs() + 3**a, rows(1, grad=True), differentiates=True)


# What fake tensors, or torch's composites under a mode, get wrong


def flattened(a, b):
    """Whether `reshape` gives a view depends on the strides of each result."""
    loss = F.binary_cross_entropy(a.sigmoid(), b.sigmoid(), reduction="none")
    results = a.copysign(b), a // b, 2**a, a.xlogy(b), F.logsigmoid(a), a.logical_or(b), loss
    for each in results:
        each.reshape(-1).zero_()
    return results


def spectra(a):
    norms = torch.linalg.matrix_norm(a, 2), torch.linalg.norm(a, "nuc"), torch.linalg.cond(a)
    return torch.linalg.svdvals(a), torch.linalg.eigvalsh(a), torch.linalg.eigvals(a), *norms


edge("strides of results", flattened, lambda n: (wave(n, 5).t(), wave(5, n)))
edge("strides of batch norm", lambda a: F.batch_norm(a, None, None, training=True) * 2, lambda n: (wave(n, 3, 4).mT,))
edge(
    "strides of a loss",
    lambda a, target: F.nll_loss(a, target, reduction="none") * 2,
    lambda n: (wave(2, 3, 4, n), torch.zeros(n, 4, 2).long().permute(2, 1, 0)),
)
edge("spectra", spectra, lambda n: (torch.randn(30, 30),))
edge("spectra in inference", spectra, lambda n: (torch.randn(30, 30),), mode=torch.inference_mode)
edge("one_hot", lambda a, i: a * F.one_hot(i, 5).t(), lambda n: (wave(5, n), torch.arange(n) % 5))
edge(
    "one_hot in training",
    lambda a, i: a * F.one_hot(i, 5).t(),
    lambda n: (wave(5, n, grad=True), torch.arange(n) % 5),
    differentiates=True,
)


# Errors that must not vanish, with the writes that come before them


def after_write(function):
    def write_first(count, *args):
        count.add_(1)
        function(*args)
        return count * 2

    return write_first


def set_item(a, index, value):
    a[index] = value


def at(*indices):
    return torch.tensor(indices)


ERRORS = {
    "half overflows": (lambda a: a.masked_fill(a > 0.5, -1e9), lambda n: (wave(n).half(),)),
    "int8 overflows": (lambda a: torch.full_like(a, 300) + a, lambda n: (torch.ones(n, dtype=torch.int8),)),
    "fill overflows": (lambda a: a.fill_(1e39), rows(1)),
    "alpha overflows": (lambda a: a.add(a, alpha=1e39), rows(1)),
    "bound overflows": (lambda a: a.clamp(max=1e39), rows(1)),
    "padding overflows": (lambda a: F.pad(a, (1, 1), value=1e39), rows(1)),
    "item overflows": (lambda a: set_item(a, 0, 2**40), lambda n: (torch.ones(n, dtype=torch.int32),)),
    "overlapping add": (lambda a: a[1:].add_(a[:-1]), rows(1)),
    "overlapping copy": (lambda a: set_item(a, slice(1, None), a[:-1]), rows(1)),
    "overlapping transpose": (lambda a: a.mul_(a.t()), lambda n: (wave(4, 4),)),
    "overlapping out": (lambda a: torch.neg(a[1:], out=a[:-1]), rows(1)),
    "write to an expanded tensor": (lambda a: a[:1].expand(3, -1).add_(1), rows(1)),
    "write to an expanded temporary": (lambda a: (a[:1] * 2).expand(3, -1).copy_(a[:3]), rows(1)),
    "unused index": (lambda a, i: a[i], lambda n: (wave(5, n), at(1, 9))),
    "unused index_select": (lambda a, i: a.index_select(0, i), lambda n: (wave(5, n), at(1, -1))),
    "unused gather": (lambda a, i: a.gather(0, i), lambda n: (wave(n), at(n))),
    "unused embedding": (lambda a, i: F.embedding(i, a), lambda n: (wave(5, n), at(5))),
    "unused take_along_dim": (lambda a, i: a.take_along_dim(i), lambda n: (wave(n), at(n))),
    "unused one_hot": (lambda i: F.one_hot(i, 3), lambda n: (at(0, 3),)),
    "negative one_hot": (lambda i: F.one_hot(i, 3), lambda n: (at(0, -1),)),
    "unused division by zero": (lambda a: a // (a - 1), lambda n: (torch.arange(n),)),
    "unused inverse": (torch.linalg.inv, lambda n: (torch.zeros(3, 3),)),
    "unused cholesky": (torch.linalg.cholesky, lambda n: (-torch.eye(3),)),
    "unused cross_entropy": (F.cross_entropy, lambda n: (wave(2, 3), at(0, 7))),
    "unused probabilities": (F.binary_cross_entropy, lambda n: (ramp(n), wave(n).abs())),
    "indexed write": (set_item, lambda n: (wave(5, n), at(0, 9), 1.0)),
    "scatter": (lambda a, i: a.scatter_(0, i, 1.0), lambda n: (wave(n), at(0, n))),
    "shape in index_add": (lambda a, i, b: a.index_add(0, i, b), lambda n: (wave(3, n), at(0, 2), wave(2, 1))),
    "length in index_add": (lambda a, i, b: a.index_add(0, i, b), lambda n: (wave(3, n), at(0, 2), wave(1, n))),
    "shape in index_copy": (lambda a, i, b: a.index_copy(0, i, b), lambda n: (wave(3, n), at(0, 2), wave(2, 1))),
    "broadcast of a target": (lambda a, b: a[:0, :1].eq_(b[:0]), rows(2)),
    "bits of floats": (lambda a: a | (a > 0), rows(1)),
    "dtypes of a product": (lambda a, b: a @ b.t().double(), rows(2)),
    "dtypes of lerp": (lambda a, b: a.lerp(b.double(), 0.5), rows(2)),
    "dtype of a result": (lambda a: a.long().mul_(0.5), rows(1)),
    "difference of bools": (lambda a: (a > 0) - (a < 0), rows(1)),
    "softmax of integers": (lambda a: a.long().softmax(0), rows(1)),
    "negative power of integers": (lambda a: a.long() ** -1, rows(1)),
}
for name, (function, arguments) in ERRORS.items():
    for label, mode in (("", contextlib.nullcontext), (" in inference", torch.inference_mode)):
        edge(name + label, after_write(function), lambda n, given=arguments: (torch.zeros(2), *given(n)), mode=mode)


# Inference mode hides composite operators


def calibrate(a, mean, variance):
    F.instance_norm(a, mean, variance)
    F.batch_norm(a, mean, variance, training=True)
    return a * 2 + 1


def statistics(n):
    return wave(2, 2, n), torch.zeros(2), torch.ones(2)


edge("unused norms in inference", calibrate, statistics, mode=torch.inference_mode)
edge("dropout in inference", lambda a: F.dropout(a * 2, 0.5, False).add_(1) * 3, rows(1), mode=torch.inference_mode)
edge(
    "views in inference", lambda a: (a.reshape(-1).add_(1), a.flatten().to(a.dtype)), rows(1), mode=torch.inference_mode
)
edge("versions in inference", lambda a: a.square_().clip_(0, 1).multiply_(2), rows(1), mode=torch.inference_mode)
edge(
    "folded product in inference",
    nn.Linear(9, 9),
    lambda n: (wave(3, n, 9).transpose(0, 1),),
    mode=torch.inference_mode,
)
edge("autocast in inference", lambda a: (a.inner(a), a @ a.t()), rows(1), mode=inference_and_autocast)
edge("pieces in inference", lambda a: a.narrow(0, 1, 2) * a[:4].chunk(2)[1], rows(1), mode=torch.inference_mode)

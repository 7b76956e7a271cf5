"""Random programs with views, writes, broadcasting, type promotion, reductions, indexed writes and aliased arguments.

A program grows line by line while it runs eagerly, so that most lines are valid. Some end with one that raises.
"""

import contextlib
import dataclasses
import linecache
import random
import warnings

import torch

from tests.sweeps.observations import Case, copy_of

DTYPES = (*[torch.float32] * 8, *[torch.float64, torch.int64] * 3, torch.bool, torch.int32, torch.uint8, torch.bfloat16)
SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 8, 17, 33)
PROGRAMS = 10_000
MOST_ELEMENTS = 20_000

# In these, x is any tensor; y and z broadcast to it, and s has its dtype too; m is a mask of it; d and e are
# dimensions of it, and k a position along d; i holds positions along d, with w a source for them; j has the sizes of x.
VIEWS = (
    *("{x}.transpose({d}, {e})", "{x}.select({d}, {k})", "{x}.narrow({d}, {k}, 1)", "{x}.unsqueeze({d})", "{x}.mT"),
    *("{x}[1:]", "{x}[:-1]", "{x}[..., 1:]", "{x}[..., :-1]", "{x}[::2]", "{x}[..., ::2]", "{x}[..., None]", "{x}[:0]"),
    *("{x}.view(-1)", "{x}.reshape(-1)", "{x}.flatten({d})", "{x}.squeeze()", "{x}.detach()", "{x}.contiguous()"),
    *("{x}.diagonal(0, {d}, {e})", "{x}.expand(2, *{x}.shape)", "{x}.unfold({d}, 2, 2)", "{x}.chunk(2, {d})[-1]"),
    *("{x}.unbind({d})[{k}]", "{x}.movedim({d}, {e})", "{x}.reshape({x}.shape[::-1])", "{x}.to({dtype})"),
)
ELEMENTWISE = (
    *("{x} + {y}", "{y} - {x}", "{x} * {y}", "{y} + {x}", "{x} * {n}", "{n} - {x}", "{x} + {n}", "{x} / 4", "-{x}"),
    *("{x} > {y}", "{x} <= {n}", "{x} == {y}", "{x} != {n}", "{x} & {y}", "{x} | {m}", "{x} ^ {s}", "~{x}"),
    *("{x} // 2", "{x} % 3", "{x}.fmod(2)", "{x}.abs()", "{x}.relu()", "{x}.sign()", "{x}.floor()", "{x}.square()"),
    *("torch.where({m}, {x}, {y})", "torch.where({m}, {n}, {x})", "torch.maximum({x}, {y})", "{x}.minimum({y})"),
    *("{x}.clamp(-1, {n})", "{x}.clamp(min={y})", "{x}.masked_fill({m}, {n})", "{x}.add({y}, alpha=2)"),
    *("{x}.addcmul({y}, {z})", "{x}.lerp({s}, 0.5)", "{x}.logical_and({y})", "{x}.logical_not()", "{x}.clone()"),
    *("{x}.clone()", "torch.zeros_like({x})", "torch.full_like({x}, {n})", "{x}.type_as({y})", "{x}.new_ones(3)"),
)
REDUCTIONS = (
    *("{x}.sum()", "{x}.sum({d})", "{x}.sum({d}, keepdim=True)", "{x}.sum(({d}, {e}))", "{x}.amax({d})", "{x}.min()"),
    *("{x}.amin({d}, True)", "{x}.max({d})[0]", "{x}.min({d})[1]", "{x}.argmax()", "{x}.argmin({d})", "{x}.any({d})"),
    *("{x}.all()", "{x}.cumsum({d})", "{x} @ {x}.mT", "{x}.mT @ {s}", "({x} * {y}).sum(-1)", "{x}.count_nonzero({d})"),
    *("{x}.sort(dim={d}, stable=True)[1]", "{x} - {x}.amax({d}, True)"),
)
MOVES = (
    *("torch.cat([{x}, {x}], {d})", "torch.cat([{x}, {y}], {d})", "torch.stack([{x}, {y}], {d})", "{x}.flip({d})"),
    *("{x}.roll(1, {d})", "{x}.repeat(2, *[1] * {x}.ndim)", "{x}.tril()", "torch.nn.functional.pad({x}, (1, 2))"),
    *("{x}.index_select({d}, {i})", "{x}.gather({d}, {j})", "{x}[{at}{i}]", "{x}.scatter_add({d}, {j}, {s})"),
    *("{x}.index_add({d}, {i}, {w})", "{x}.scatter({d}, {j}, {n})", "{x}[{at}{i}[0]]"),
)
WRITES = (
    *("{x}.add_({y})", "{x}.mul_({y})", "{x}.sub_({s})", "{x}.add_({n})", "{x}.mul_(2)", "{x} += {y}", "{x}.neg_()"),
    *("{x}.copy_({y})", "{x}.copy_({s})", "{x}.zero_()", "{x}.fill_({n})", "{x}.clamp_(max={n})", "{x}.relu_()"),
    *("{x}.masked_fill_({m}, {n})", "{x}.addcmul_({y}, {z})", "{x}.cumsum_({d})", "{x}.lt_({y})", "{x}.triu_()"),
    *("{x}[{at}{k}] = {n}", "{x}[{at}{k}] += 1", "{x}[...] = {y}", "{x}[1:] = {x}[:-1].clone()", "{x}[{m}] = {n}"),
    *("{x}[{at}{i}] = {n}", "{x}[{at}{i}] = {w}", "{x}[{at}{i}] += 1", "{x}.index_add_({d}, {i}, {w})"),
    *("{x}.index_fill_({d}, {i}, {n})", "{x}.index_copy_({d}, {i}, {w})", "{x}.scatter_add_({d}, {j}, {s})"),
    *("{x}.scatter_({d}, {j}, {n})", "torch.add({s}, {y}, out={x})", "torch._foreach_add_([{x}, {s}], {n})"),
    *("torch._foreach_mul_([{x}], [{s}])", "{x}.random_(0, 4)", "{x}.add_({x}.flip({d}))"),
)
#: These round, so nothing follows them: a comparison or a cast would turn a last digit into a whole one.
ENDINGS = (
    *("{x}.softmax({d})", "{x}.mean({d})", "{x}.tanh() * {s}", "{x}.sigmoid()", "{x} / ({y}.abs() + 1)", "{x}.sin()"),
    *("{x}.abs().sqrt()", "{x}.logsumexp({d})", "{x}.norm(dim={d})", "{x}.var({d}, correction=0)", "{x}.prod({d})"),
)
KINDS = (VIEWS, VIEWS, ELEMENTWISE, ELEMENTWISE, REDUCTIONS, MOVES, WRITES, WRITES)


def _broadcasts(tensor, shape):
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)


def _is_exact(tensor):
    """Whether it holds only small multiples of 1/16, whose sums and products no order of operations rounds."""
    limit = 2 if tensor.dtype is torch.bfloat16 else 60
    values = tensor.double()
    return tensor.numel() <= MOST_ELEMENTS and bool(((values.abs() <= limit) & (values * 16 % 1 == 0)).all())


class Writer:
    """`values` are the variables after the `lines` so far, and `arguments` what they were given."""

    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.sizes = self.random.choices(SIZES, k=3)
        self.arguments, self.values, self.lines = {}, {}, []
        for _ in range(self.random.randint(1, 3)):
            self.arguments[f"a{len(self.arguments)}"] = self._first_argument()
        self.values = copy_of(self.arguments, False)

    def _first_argument(self):
        pick = self.random.choice
        if self.arguments and self.random.random() < 0.3:
            earlier = pick(list(self.arguments.values()))
            views = (
                lambda: earlier[1:],
                lambda: earlier[..., :-1],
                lambda: earlier.transpose(0, -1),
                lambda: earlier[0],
            )
            return pick((*views, lambda: earlier))() if earlier.ndim and earlier.numel() else earlier
        return self._tensor(self.random.choices(self.sizes, k=pick((0, 1, 1, 2, 2, 2, 3, 3))), pick(DTYPES))

    def _tensor(self, shape, dtype, low=-4, high=5):
        """Its dimensions lie in any order, and at times with gaps."""
        order = list(range(len(shape)))
        if self.random.random() < 0.3:
            self.random.shuffle(order)
        sizes, step = [shape[dim] for dim in order], self.random.choice((1, 1, 1, 2))
        values = torch.randint(low, high, (*sizes, step), generator=self.generator)
        values = values > 0 if dtype is torch.bool else values / 2 if dtype.is_floating_point else values
        values = values.abs() if dtype is torch.uint8 else values
        return values.to(dtype)[..., -1].permute([order.index(dim) for dim in range(len(shape))])

    def _argument(self, tensor):
        name = f"a{len(self.arguments)}"
        self.arguments[name], self.values[name] = tensor, copy_of(tensor, False)
        return name

    def _operand(self, shape, dtype=None):
        fitting = [
            name for name, each in self.values.items() if _broadcasts(each, shape) and dtype in (None, each.dtype)
        ]
        if fitting and self.random.random() < 0.8:
            return self.random.choice(fitting)
        kept = [size if self.random.random() < 0.8 else 1 for size in shape[self.random.choice((0, 0, 1)) :]]
        return self._argument(self._tensor(kept, dtype or self.random.choice(DTYPES)))

    def _filled(self, template):
        pick, names = self.random.choice, list(self.values)
        name = pick(names + names[-2:] * 2)
        x = self.values[name]
        d = self.random.randrange(x.ndim or 1)
        length, count = x.shape[d] if x.ndim else 1, self.random.randint(1, 3)
        beyond = 1 + (self.random.random() < 0.05)
        positions = self.random.sample(range(length * beyond), min(count, length))
        picked = [len(positions) if dim == d else size for dim, size in enumerate(x.shape)]
        makers = {
            **dict.fromkeys("yz", lambda: self._operand(x.shape)),
            "s": lambda: self._operand(x.shape, x.dtype),
            "m": lambda: self._operand(x.shape, torch.bool),
            "i": lambda: self._argument(torch.tensor(positions, dtype=torch.int64)),
            "j": lambda: self._argument(self._tensor(x.shape, torch.int64, 0, length * beyond or 1)),
            "w": lambda: self._argument(self._tensor(picked, x.dtype)),
        }
        tensors = {key: make() for key, make in makers.items() if f"{{{key}}}" in template}
        e, k, n = self.random.randrange(-x.ndim or -1, 0), self.random.randrange(length or 1), pick((0, 1, 2, -1, 0.5))
        return template.format(x=name, d=d, e=e, k=k, n=n, at=":, " * d, dtype=pick(DTYPES), **tensors)

    def add_line(self, templates, may_raise=False):
        """Returns whether one was added."""
        arguments, values = dict(self.arguments), self.values
        self.values = copy_of(values, False)
        line, result = self._filled(self.random.choice(templates)), f"t{len(self.lines)}"
        line = line if templates is WRITES else f"{result} = {line}"
        try:
            exec(line, {"torch": torch}, self.values)
            is_kept = templates is ENDINGS or all(map(_is_exact, self.values.values()))
        except (RuntimeError, IndexError, TypeError, ValueError):
            is_kept = may_raise
        if is_kept:
            self.lines.append(line)
            return True
        self.arguments, self.values = arguments, values
        return False

    def source(self):
        for _ in range(self.random.randint(2, 10)):
            any(self.add_line(self.random.choice(KINDS)) for _ in range(3))
        ending = self.random.random()
        if ending < 0.45:
            self.add_line(ENDINGS if ending < 0.3 else self.random.choice(KINDS), may_raise=ending >= 0.3)
        names = list(self.values)
        returned = [names[-1], *self.random.sample(names, min(len(names), self.random.randint(0, 3)))]
        lines = [*self.lines, f"return {', '.join(returned)}"]
        return f"def program({', '.join(self.arguments)}):\n" + "".join(f"    {line}\n" for line in lines)


def _grown(tensor, size, by):
    """Each dimension of this size repeats its first items, and the dimensions keep their order in memory."""
    grown = tensor.detach()
    for dim in (dim for dim, each in enumerate(tensor.shape) if each == size):
        grown = grown.index_select(dim, torch.arange(size + by) % size)
    order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride(dim))
    grown = grown.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.ndim)])
    return grown.requires_grad_(tensor.requires_grad)


def case_of(number):
    with warnings.catch_warnings(), torch.random.fork_rng(devices=()):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(number)
        writer = Writer(number)
        source, names, filename = writer.source(), {"torch": torch}, f"<program {number}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), names)
    arguments = tuple(writer.arguments.values())
    mode = writer.random.choice((*[contextlib.nullcontext] * 4, torch.no_grad, torch.inference_mode))
    trains = mode is contextlib.nullcontext and writer.random.random() < 0.25
    for each in arguments if trains else ():
        each.requires_grad_(each.dtype in (torch.float32, torch.float64) and writer.random.random() < 0.6)
    is_inference = mode is torch.inference_mode and writer.random.random() < 0.5
    dtypes = tuple(each.dtype for each in writer.values.values() if trains)  # gradients are not exact
    return Case(f"program {number}", names["program"], arguments, {}, mode, is_inference, trains, inner_dtypes=dtypes)


def cases_with_changing_sizes(seed, share=1.0, names=()):
    """After some sizes, a function is traced for all."""
    for case in cases(seed, share / 50, names):
        size = max((size for each in case.args for size in each.shape), default=0)
        later = [tuple(_grown(each, size, by) for each in case.args) for by in (1, 2, 3, 4, 5, 13, 1 - size)]
        if size > 1:
            yield dataclasses.replace(case, later_args=tuple(later))


def cases(seed, share=1.0, names=()):
    first = seed * PROGRAMS
    return map(case_of, map(int, names) if names else range(first, first + round(PROGRAMS * share)))

"""Random operands in awkward layouts, and the comparison of a native program with eager on them."""

import math
import random
import re

import pytest
import torch

from fastexec.graph.calls import leaves, map_leaves
from tests.native import run_natively

FLOATS = (torch.float32, torch.float64)
REALS = (*FLOATS, torch.bfloat16, torch.float16)
MOVED = (*REALS, torch.int64, torch.bool, torch.int32, torch.uint8)
_SIZES = (1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 70, 129, 300)
_TOLERANCES = {torch.float64: 1e-11, torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SEED = 0


def twin(tensor):
    """A copy with the same layout, and the same place in its storage."""
    if not torch.is_tensor(tensor):
        return tensor
    storage = tensor.untyped_storage().clone()
    copy = torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)


def _widened(tensor):
    if not torch.is_tensor(tensor) or not tensor.is_floating_point():
        return twin(tensor)
    return tensor.detach().to(torch.float64, copy=True).requires_grad_(tensor.requires_grad)


class Trial(random.Random):
    instruction_set = None

    def shape(self, *ranks, most=4000):
        rank = self.choice(ranks or (1, 2, 2, 3, 4))
        while math.prod(shape := self.choices(_SIZES, k=rank)) > most:
            pass
        return shape

    def dim(self, tensor):
        return self.randrange(-max(tensor.ndim, 1), max(tensor.ndim, 1))

    def dims(self, tensor):
        return self.sample(range(tensor.ndim), self.randint(1, tensor.ndim))

    def flag(self):
        return self.random() < 0.5

    def laid_out(self, values):
        """Half of the time contiguous; or else permuted, and with gaps."""
        order, steps = list(range(values.ndim)), [1] * values.ndim
        if self.flag():
            self.shuffle(order)
            steps = self.choices((1, 1, 2), k=values.ndim)
        strides, size = [0] * values.ndim, 1
        for dim in reversed(order):
            strides[dim] = size * steps[dim]
            size = strides[dim] * max(values.shape[dim], 1)
        return values.new_zeros(size + 3).as_strided(values.shape, strides, self.randrange(3)).copy_(values)

    def tensor(self, shape, dtype=torch.float32, among=(), ties=False):
        """`among` has values that a few elements get."""
        values = torch.randint(-2, 3, shape) if ties or not dtype.is_floating_point else torch.randn(shape)
        values = values.to(dtype)
        for special in among if dtype.is_floating_point and values.numel() else ():
            if self.flag():
                values.view(-1)[self.randrange(values.numel())] = special
        return self.laid_out(values)

    def indices(self, shape, size, wraps=False, dtype=torch.int64):
        return self.laid_out(torch.randint(-size * wraps, size, shape, dtype=dtype))

    def _run(self, fn, args, exact, dispatched):
        mine = map_leaves(twin, args)
        results, program = run_natively(fn, *mine, exact=exact, instruction_set=self.instruction_set)
        assert list(program.dispatched) == list(dispatched)
        return list(leaves((results, mine)))

    def same_bits(self, fn, *args, dispatched=()):
        """Of the results, and of the arguments afterwards."""
        theirs = map_leaves(twin, args)
        with torch.random.fork_rng():
            expected = list(leaves((fn(*theirs), theirs)))
        for mine, eager in zip(self._run(fn, args, True, dispatched), expected, strict=True):
            torch.testing.assert_close(mine, eager, rtol=0, atol=0, equal_nan=True)
            if torch.is_tensor(eager) and eager.is_floating_point():
                assert torch.equal(mine.signbit() | mine.isnan(), eager.signbit() | eager.isnan())

    def close(self, fn, *args, slack=1, dispatched=()):
        """To eager's results in float64, relative to the largest of them."""
        wide, theirs = map_leaves(_widened, args), map_leaves(twin, args)
        expected = leaves((fn(*wide), wide)), leaves((fn(*theirs), theirs))
        dtypes = [each.dtype for each in leaves(args) if torch.is_tensor(each)]
        tolerance = slack * max(_TOLERANCES.get(each, 0) for each in dtypes)
        for mine, best, eager in zip(self._run(fn, args, False, dispatched), *expected, strict=True):
            if not torch.is_tensor(eager) or not eager.is_floating_point():
                torch.testing.assert_close(mine, eager)
                continue
            assert mine.dtype is eager.dtype
            best = best.detach().to(eager.dtype).double()
            scale = best.nan_to_num(0, 0, 0).abs().max().clamp(min=1).item() if best.numel() else 1
            torch.testing.assert_close(mine.double(), best, rtol=0, atol=tolerance * scale, equal_nan=True)

    def same_error(self, fn, *args):
        """And the same arguments afterwards."""
        mine, theirs = map_leaves(twin, args), map_leaves(twin, args)
        with pytest.raises((RuntimeError, IndexError)) as eager:
            fn(*theirs)
        with pytest.raises(eager.type, match=re.escape(str(eager.value))):
            run_natively(fn, *mine, instruction_set=self.instruction_set)
        torch.testing.assert_close(mine, theirs, rtol=0, atol=0, equal_nan=True)


def with_gradients(fn):
    """Also returns the gradients of the arguments that require them, for an uneven gradient of the result."""

    def both(*args):
        result = fn(*args)
        wanted = [each for each in args if torch.is_tensor(each) and each.requires_grad]
        return result, *torch.autograd.grad(result, wanted, result.detach().mul(0.5).add(0.25))

    return both

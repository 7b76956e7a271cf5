"""Random operands for the tests of products, attention and convolutions, and the comparison with float64."""

import torch

from tests.native import run_natively

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
_TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-12, torch.bfloat16: 8e-3, torch.float16: 1e-3}


def strided(rng, sizes, dtype, order=None):
    """Normal values in a random order of dimensions, sometimes with gaps, between NaNs that nothing may read."""
    strides, step = [0] * len(sizes), 1 if order else rng.choice([1] * 9 + [2])
    for dim in reversed(order or rng.sample(range(len(sizes)), len(sizes))):
        strides[dim] = step
        step = step * sizes[dim] + rng.choice([0, 0, 0, 3])
    offset = rng.randrange(4)
    memory = torch.full((offset + step + 64,), torch.nan, dtype=dtype)
    return memory.as_strided(sizes, strides, offset).copy_(torch.randn(sizes))


def at_odd_address(tensor):
    memory = bytearray(tensor.nbytes + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape).copy_(tensor)


def check(cases, instruction_set=None, native=True, threads=1):
    """Runs `(function, tensors)` pairs as one program. Each result must be that of eager in float64, rounded."""

    def run_all(*operands):
        return [function(*given) for (function, _), given in zip(cases, operands, strict=True)]

    torch.set_num_threads(threads)
    results, program = run_natively(run_all, *(given for _, given in cases), instruction_set=instruction_set)
    torch.set_num_threads(1)
    for (function, given), result in zip(cases, results, strict=True):
        exact = function(*(each.double().contiguous() for each in given))
        pairs = zip(result, exact, strict=True) if isinstance(result, tuple) else [(result, exact)]
        for have, want in pairs:
            if have is not None:
                tolerance = _TOLERANCES[given[0].dtype] * max(1, want.nan_to_num(0, 0, 0).abs().max().item())
                layouts = [(each.shape, each.stride()) for each in given]
                torch.testing.assert_close(
                    have.double(),
                    want,
                    rtol=0,
                    atol=tolerance,
                    equal_nan=True,
                    msg=lambda text, about=(function, layouts): f"{about}: {text}",
                )
    assert not (native and program.dispatched), program.dispatched
    return program

"""Arguments, results, sizes and errors of an exported program."""

import copy
import pickle
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn

import fastexec
from tests.export.helpers import exported_like_eager, line_of


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 4), nn.Tanh())
    return model, fastexec.export(model, [(torch.randint(50, (1, 5)),), (torch.randint(50, (3, 1)),)])


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (6, 1), (2, 2), (17, 300)])
def test_sizes_that_differ_stay_free(encoder, shape):
    model, program = encoder
    tokens = torch.randint(50, shape)
    torch.testing.assert_close(program(tokens), model(tokens))
    assert repr(program) == "<exported program (input: int64[n0, n1]) -> (result: float32[n0, n1, 4])>"


def test_results_are_new_and_of_the_kind_of_the_arguments(encoder):
    model, program = encoder
    tokens = torch.randint(50, (4, 6))[:, ::2]
    as_array, as_tensor = program(tokens.numpy()), program(tokens)
    program(tokens * 0), program(tokens * 0)
    assert type(as_array) is numpy.ndarray and as_array.flags.writeable and not as_tensor.requires_grad
    torch.testing.assert_close([torch.from_numpy(as_array), as_tensor], [model(tokens)] * 2)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ([torch.zeros(2, 3)], TypeError, "expected input to be int64[n0, n1], and got float32[2, 3]"),
        ([numpy.zeros((2, 3), ">i8")], TypeError, "and got an unknown dtype[2, 3]"),
        ([torch.zeros(3).long()], ValueError, "expected input to be int64[n0, n1], and got int64[3]"),
        ([torch.zeros([1] * 9).long()], ValueError, "and got int64 of rank 9"),
        ([torch.zeros(0, 3).long()], ValueError, "or where n0 == 1 and n1 == 1"),
        ([torch.tensor([[3, 50]])], IndexError, "embedding() expected indices from 0 to 49"),
        ([torch.tensor([[-1, 0]])], IndexError, "embedding() expected indices from 0 to 49"),
        ([[[1, 2]]], TypeError, "a NumPy array or a dense tensor on the CPU, and got list"),
        ([torch.zeros(2, 3, device="meta")], TypeError, "got a tensor on meta"),
        ([], TypeError, "expected 1 arguments (input), and got 0"),
    ],
)
def test_a_wrong_call_says_what_was_expected(encoder, args, error, message):
    model, program = encoder
    with pytest.raises(error, match=re.escape(message)):
        program(*args)
    torch.testing.assert_close(program(torch.tensor([[49]])), model(torch.tensor([[49]])))


def test_threads_can_share_it(encoder):
    model, program = encoder
    batches = [torch.randint(50, (1 + at % 5, 40)) for at in range(300)]
    with ThreadPoolExecutor(4) as workers:
        torch.testing.assert_close(list(workers.map(program, batches)), list(map(model, batches)))


def test_copies_work_after_the_original_is_gone():
    program = fastexec.export(torch.sin, [(torch.ones(2),)])
    copies = copy.copy(program), pickle.loads(pickle.dumps(program))
    del program
    torch.testing.assert_close([each(torch.ones(2)) for each in copies], [torch.ones(2).sin()] * 2)


def test_it_owns_its_weights():
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    expected, program = model(x), fastexec.export(model, [(x,)])
    model.weight.data.zero_()
    torch.testing.assert_close(program(x), expected)


def test_nested_arguments_constants_and_numbers():
    weight = torch.randn(3)

    def fn(given, unused, scale, mode):
        total = given["a"] * scale + given["b"][0] * weight
        return {"view": total.T, "twice": [total, total], "same": (unused, weight), "sum": total.sum().item(), 1: None}

    def example(rows):
        return {"a": torch.randn(rows, 3), "b": (torch.randn(3), None)}, torch.randn(rows + 1), 0.5, "fast"

    program = exported_like_eager(fn, [example(2), example(4)], [example(7), example(1)])
    given, unused, *_ = example(2)
    assert type(program(*example(2))["sum"]) is float
    with pytest.raises(ValueError, match=r"expected scale to be 0\.5, as in the examples, and got 2\.0"):
        program(given, unused, 2.0, "fast")
    with pytest.raises(TypeError, match=r"expected given to be a dict with the keys \['a', 'b'\]"):
        program({"a": given["a"]}, unused, 0.5, "fast")


def test_sizes_that_were_always_equal_must_stay_so():
    program = fastexec.export(torch.add, [(torch.ones(2), torch.ones(2)), (torch.ones(3), torch.ones(3))])
    with pytest.raises(ValueError, match=r"float32\[n0\].*float32\[n0\].*got \(float32\[4\], float32\[5\]\)"):
        program(torch.ones(4), torch.ones(5))


def test_a_condition_on_sizes_is_checked():
    def fn(x):
        return x * 2 if len(x) % 2 else x[: len(x) // 2] / len(x)

    calls = [(torch.randn(count),) for count in (4, 6, 7, 1, 10, 11)]
    exported_like_eager(fn, calls[:3], calls[3:])
    with pytest.raises(ValueError, match=r"Mod\(n0, 2\).*got \(float32\[7\]\)"):
        fastexec.export(fn, calls[:2])(*calls[2])


def test_a_size_that_cannot_stay_free_is_reported():
    def fn(x):
        return sum(x[at] * at for at in range(len(x)))

    examples = [(torch.randn(3, 2),), (torch.randn(5, 2),)]
    with pytest.warns(fastexec.ExportWarning, match="The size n0 .* is served only at theirs"):
        program = exported_like_eager(fn, examples)
    with pytest.raises(ValueError, match=r"n0 == 3.*n0 == 5"):
        program(torch.randn(4, 2))


def test_writes_to_arguments_reach_the_caller():
    def fn(cache, x):
        cache[1:].add_(x)
        return cache.sum()

    program = exported_like_eager(fn, [(torch.zeros(3, 2), torch.ones(2))])
    for cache in (torch.zeros(3, 2), torch.zeros(2, 3).T, numpy.zeros((2, 3), "float32").T):
        assert program(cache, torch.ones(2)) == 4 and cache.tolist() == [[0, 0], [1, 1], [1, 1]]
        assert not torch.is_tensor(cache) or cache._version == 1
    cache = torch.zeros(3, 2)
    with pytest.raises(ValueError, match="writes to cache, which shares memory with x"):
        program(cache, cache[1])
    with pytest.raises(ValueError, match="shares memory with another"):
        program(cache.view(2, 3).T, cache[1])
    with pytest.raises(ValueError, match="read-only"):
        program(numpy.frombuffer(bytes(24), "float32").reshape(3, 2), torch.ones(2))


def test_sixteen_bits():
    model, x = nn.Linear(8, 4).bfloat16(), torch.randn(3, 8)
    program = exported_like_eager(lambda x: model(x.bfloat16()), [(x,)], rtol=0.02, atol=0.02)
    assert numpy.array_equal(program(x.numpy()), program(x).float().numpy())
    exported_like_eager(model, [(x.bfloat16(),)], rtol=0.02, atol=0.02)


def test_pythons_arithmetic():
    def fn(a, b):
        whole, real = a.item(), b.item()
        return whole // -3, whole % -3, whole * whole, real // 0.3, real % -2, real**3, 1 / real, whole < real

    calls = [(torch.tensor(a), torch.tensor(b, dtype=torch.float64)) for a, b in [(7, 1.5), (-(2**31), -0.7)]]
    program = exported_like_eager(fn, calls)
    for a, b in [(1, 0.0), (2**40, 1.0)]:
        with pytest.raises(RuntimeError, match="has no result"):
            program(torch.tensor(a), torch.tensor(b, dtype=torch.float64))


def test_operators_without_a_kernel_are_named_and_run_by_torch(tmp_path):
    def fn(x):
        return torch.fft.rfft(x * 2).angle().cos() + torch.rand(1) + x.sort().values[:1]

    x, state = torch.randn(200), torch.get_rng_state()
    with pytest.warns(fastexec.ExportWarning, match="needs torch for angle, rand, sort"):
        fastexec.export(fn, [(x,)]).save(tmp_path / "file")
    assert state.equal(torch.get_rng_state())
    result = fastexec.load(tmp_path / "file")(x)
    torch.set_rng_state(state)
    torch.testing.assert_close(result, fn(x))
    with pytest.raises(fastexec.ExportError, match="needs torch for"):
        fastexec.export(fn, [(x,)], strict=True)


def test_an_operator_of_torch_raises_its_own_error():
    with pytest.warns(fastexec.ExportWarning, match="multinomial"):
        program = fastexec.export(lambda x: x.multinomial(1), [(torch.ones(3),)])
    with pytest.raises(RuntimeError, match="probability"):
        program(-torch.ones(3))
    assert program(torch.tensor([0.0, 1.0, 0.0])).tolist() == [1]


def test_a_warning_of_the_function_is_given_at_the_export():
    def fn(x):
        warnings.warn("old", FutureWarning, stacklevel=1)
        return x + 1

    with pytest.warns(FutureWarning, match="old"):
        program = fastexec.export(fn, [(torch.ones(1),)])
    with warnings.catch_warnings(action="error"):
        assert program(torch.ones(1)) == 2


def host_call(x):
    y = x + 1
    return y + numpy.random.rand()


def long_loop(x):
    for _ in range(10**9):
        x = x.sin()
    return x


def masked(x):
    return x[x > 0]


@pytest.mark.parametrize(
    ("fn", "line", "cause"),
    [
        (host_call, "random", "rand"),
        (long_loop, "for _", "unroll to more than 20,000 operations"),
        (masked, "x > 0", "depends on data"),
    ],
)
def test_a_refusal_has_the_users_line(fn, line, cause):
    with pytest.raises(fastexec.ExportError, match=f"at {re.escape(line_of(fn, line))}, because .*{cause}"):
        fastexec.export(fn, [(torch.ones(2),)])
    assert torch.is_grad_enabled() and torch.backends.mkldnn.enabled and torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize(
    ("examples", "error", "message"),
    [
        ((torch.ones(2), 1), TypeError, "a list of tuples"),
        ([torch.ones(2)], TypeError, "a list of tuples"),
        ([(torch.ones(2), 1), (torch.ones(2), 2)], fastexec.ExportError, "0-dim tensor"),
        ([(torch.ones(2), 1), (torch.ones(2, 2), 1)], fastexec.ExportError, "one dtype and rank"),
        ([(torch.ones(2), object())], fastexec.ExportError, "got a object"),
        ([(torch.ones(2), torch.ones(3))], fastexec.ExportError, "see first that it runs"),
    ],
)
def test_wrong_examples(examples, error, message):
    with pytest.raises(error, match=message):
        fastexec.export(lambda x, y: x + y, examples)

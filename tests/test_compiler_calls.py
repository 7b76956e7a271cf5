"""A bound region runs on what it was compiled for, and hands all else to `otherwise`."""

import gc
import os
import platform
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastexec.compiler import compile_region
from tests.compiler_harness import DECLINED, decline, is_linked, is_one_native_call, region_of, threads


@pytest.fixture(params=["native", "mixed", "wrapper"])
def build(request):
    """Compiles a region that becomes one native call, native runs around a library call, or Inductor's wrapper."""

    def build(parameters, inputs, *lines, result, bumps=()):
        if request.param != "native":
            result = f"({result}).sort(0)[0]"
        region = region_of(parameters, *lines, f"return ({result},)", bumps=bumps)
        compiled = compile_region(region, inputs, native=request.param != "wrapper", disk_cache=False)
        assert is_one_native_call(compiled) == (request.param == "native")
        assert is_linked(compiled) == (request.param != "wrapper")
        return region.function, compiled

    return build


@pytest.fixture
def product(build):
    return build("x, w", [torch.ones(2, 1, 3), torch.ones(3, 3)], result="(x + 1) @ w")


@pytest.fixture
def update(build):
    lines = ["x.add_(y)", "x.mul_(2)"]
    return build("x, y", [torch.ones(4), torch.ones(4)], *lines, result="y + 1", bumps=((0, 2),))[1].bind(decline)


class Subclass(torch.Tensor):
    pass


def shrunk(size):
    tensor = torch.ones(2, 1, 3)
    tensor.untyped_storage().resize_(size)
    return tensor


MISMATCHES = {
    "not a tensor": lambda: 1.0,
    "subclass": lambda: torch.ones(2, 1, 3).as_subclass(Subclass),
    "dtype": lambda: torch.ones(2, 1, 3, dtype=torch.int32),
    "device": lambda: torch.ones(2, 1, 3, device="meta"),
    "size": lambda: torch.ones(3, 1, 3),
    "rank": lambda: torch.ones(2, 3),
    "strides": lambda: torch.ones(3, 1, 2).transpose(0, 2),
    "broadcast": lambda: torch.ones(3).expand(2, 1, 3),
    "sparse": lambda: torch.ones(2, 1, 3).to_sparse(),
    "neg bit": lambda: torch.ones(2, 1, 3)._neg_view(),
    "zero bit": lambda: torch._efficientzerotensor((2, 1, 3)),
    "functional": lambda: torch._to_functional_tensor(torch.ones(2, 1, 3)),
    "freed storage": lambda: shrunk(0),
    "short storage": lambda: shrunk(20),
}


def test_other_inputs_go_to_otherwise(product):
    run, w = product[1].bind(decline), torch.ones(3, 3)
    assert [name for name, make in MISMATCHES.items() if run(make(), w) is not DECLINED] == []
    assert run(w) is DECLINED
    assert product[1].bind(lambda *inputs: inputs)(1, w, 3) == (1, w, 3)


def misaligned(tensor, offset=1):
    memory = torch.frombuffer(bytearray(tensor.nbytes + offset), dtype=tensor.dtype, offset=offset)
    memory.view(torch.uint8).copy_(tensor.flatten().view(torch.uint8))
    return memory.view(tensor.shape)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs may need aligned elements")
def test_native_code_reads_weights_at_any_address():
    """As they are when transformers maps a checkpoint whose header has an odd length."""
    lines = [
        "h = F.layer_norm(F.embedding(i, table), (67,), b, b)",
        "q = F.gelu(F.linear(h, w, b)) @ w",
        "a = F.scaled_dot_product_attention(q[None, None], table[None, None], table[None, None])",
        "return (a, F.conv1d(table[None], filters), long.sum(), long * 3, double.cumsum(0), double + 1, w.t() * w)",
    ]
    region = region_of("i, table, w, b, filters, long, double", *lines)
    floats = (torch.randn(shape) / 4 for shape in ((20, 67), (67, 67), (67,), (4, 20, 3)))
    inputs = [torch.randint(20, (5,)), *floats, torch.arange(1001), torch.randn(1001, dtype=torch.float64)]
    run = compile_region(region, inputs, disk_cache=False).bind(decline)
    for offset in (1, 2, 3):
        results = run(*(misaligned(each, offset) for each in inputs))
        torch.testing.assert_close(results, region.function(*inputs), rtol=1e-4, atol=1e-4)


def test_a_misaligned_input_is_not_written_to(update):
    assert update(misaligned(torch.ones(4)), torch.ones(4)) is DECLINED


def test_batched_tensors_go_to_otherwise(product):
    eager, compiled = product
    xs, w = torch.randn(5, 2, 1, 3), torch.randn(3, 3)
    torch.testing.assert_close(torch.vmap(compiled.bind(eager), (0, None))(xs, w), torch.vmap(eager, (0, None))(xs, w))


@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
@pytest.mark.parametrize("native", [True, False])
def test_a_conj_bit_goes_to_otherwise(native):
    z = torch.randn(3, dtype=torch.complex64)
    run = compile_region(region_of("z", "return (z * z,)"), [z], native=native, disk_cache=False).bind(decline)
    torch.testing.assert_close(run(z), (z * z,))
    assert run(z.conj()) is DECLINED


def test_equivalent_inputs_are_served(product):
    eager, compiled = product
    run, w = compiled.bind(decline, single=True), torch.nn.Parameter(torch.randn(3, 3))
    for x in (torch.randn(7)[1:].view(2, 1, 3), torch.randn(6).as_strided((2, 1, 3), (3, 99, 1))):
        torch.testing.assert_close(run(x, w), eager(x, w)[0].detach())


def test_weights_stay_live(product):
    eager, compiled = product
    run, x, w = compiled.bind(decline), torch.randn(2, 1, 3), torch.randn(3, 3)
    first = run(x, w)
    kept = first[0].clone()
    w.mul_(2)
    torch.testing.assert_close(run(x, w), eager(x, w))
    w.data = torch.randn(3, 3)
    torch.testing.assert_close(run(x, w), eager(x, w))
    assert torch.equal(first[0], kept)


def test_the_callers_modes_do_not_matter(build):
    x, w = torch.randn(2, 3, 5, requires_grad=True), torch.randn(3, 3, 2, requires_grad=True)
    eager, compiled = build("x, w", [x, w], result="x * w.sum()")
    transposed = region_of("x, w", "return (F.conv_transpose1d(x, w),)")
    for function, code in (
        (eager, compiled),
        (transposed.function, compile_region(transposed, [x, w], disk_cache=False)),
    ):
        run, expected = code.bind(decline, single=True), function(x, w)[0].detach()
        with torch.autocast("cpu"):
            result = run(x, w)
            assert torch.is_autocast_enabled("cpu")
        assert torch.is_grad_enabled()
        assert not result.requires_grad
        assert not result.is_inference()
        torch.testing.assert_close(result, expected)
        with torch.inference_mode():
            assert run(x, w).is_inference()


def test_outputs_are_ordinary_tensors(product):
    result = product[1].bind(decline, single=True)(torch.ones(2, 1, 3), torch.ones(3, 3))
    assert type(result) is torch.Tensor
    assert result._base is None
    result.resize_(100).fill_(1).requires_grad_().sum().backward()
    assert result.grad.sum() == 100


def test_another_thread_count_goes_to_otherwise(product):
    with threads(torch.get_num_threads() + 1):
        assert product[1].bind(decline)(torch.ones(2, 1, 3), torch.ones(3, 3)) is DECLINED


def test_mutation_bumps_versions(update):
    x, y = torch.nn.Parameter(torch.ones(4)), torch.ones(4)
    update(x, y)
    assert (x.tolist(), x._version, y._version) == ([4] * 4, 2, 0)
    with torch.inference_mode():
        update(x, y)
    assert x._version == 4


@pytest.mark.parametrize("native", [True, False])
def test_a_mutation_may_bump_no_version(native):
    x, region = torch.ones(2), region_of("x", "x.add_(1)", "return ()", bumps=((0, 0),))
    run = compile_region(region, [x], native=native, disk_cache=False).bind(decline)
    assert (run(x), x.tolist(), x._version) == ((), [2, 2], 0)


def test_overlap_with_a_mutated_input_goes_to_otherwise(update):
    base = torch.ones(8)
    for x, y in ((base[:4], base[:4]), (base[:4], base[3:7]), (base[3:7], base[:4])):
        assert update(x, y) is DECLINED
    assert base.tolist() == [1] * 8
    update(base[:4], base[4:])
    assert base.tolist() == [4] * 4 + [1] * 4


def test_inference_tensors_are_mutated_only_in_inference_mode(update):
    with torch.inference_mode():
        x = torch.ones(4)
        update(x, torch.ones(4))
    assert update(x, torch.ones(4)) is DECLINED
    assert x.tolist() == [4] * 4
    assert update(torch.ones(4), x) is not DECLINED


def test_mutating_a_lazy_clone_spares_its_source(update):
    source = torch.ones(4)
    clone = source._lazy_clone()
    update(clone, torch.ones(4))
    assert (source.tolist(), clone.tolist()) == ([1] * 4, [4] * 4)


def test_a_region_that_mutates_is_never_run_twice(build):
    x, index = torch.ones(4), torch.tensor([0])
    _, compiled = build("x, i", [x, index], "x.add_(1)", result="x[i] * 2", bumps=((0, 1),))
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled.bind(decline)(x, index + 9)


def test_single_needs_one_output():
    compiled = compile_region(region_of("x", "return x + 1, x + 2"), [torch.ones(1)], disk_cache=False)
    with pytest.raises(ValueError, match="one output"):
        compiled.bind(decline, single=True)


def test_calls_and_cycles_leak_nothing(product):
    class Owner:
        def otherwise(self, *inputs):
            return DECLINED

    owner, x, w = Owner(), torch.ones(2, 1, 3), torch.ones(3, 3)
    owner.run = product[1].bind(owner.otherwise)
    references = [weakref.ref(item) for item in (owner, x, owner.run(x, w)[0])]
    owner.run(w, x)
    del owner, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.fixture
def layers():
    """A region with a workspace too large for the stack, and work enough to release the GIL."""
    region = region_of("x, w", "for _ in range(4): x = F.layer_norm(x @ w, (128,))", "return (x,)")
    with threads(1):
        compiled = compile_region(region, [torch.ones(64, 128), torch.ones(128, 128)], disk_cache=False)
        yield region.function, compiled.bind(decline)


def test_threads_do_not_share_a_workspace(layers):
    _, run = layers
    w, xs = torch.randn(128, 128), torch.randn(4, 64, 128)
    expected = [run(x, w)[0] for x in xs]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda x, y: all(torch.equal(run(x, w)[0], y) for _ in range(100)), xs, expected))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_and_compiles(layers):
    _, run = layers
    x, w = torch.randn(64, 128), torch.randn(128, 128)
    (expected,) = run(x, w)
    child = os.fork()
    if not child:
        code = 1
        try:
            fresh = compile_region(region_of("x", "return (x * 47,)"), [x], disk_cache=False).bind(decline)
            code = int(not (torch.equal(run(x, w)[0], expected) and torch.equal(fresh(x)[0], x * 47)))
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0

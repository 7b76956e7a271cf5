"""The linker makes one native call of a region where it can, and uses no more memory than eager."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastexec.compiler import compile_region
from fastexec.compiler.loops import harden
from fastexec.compiler.region import Spec
from fastexec.compiler.steps import Buffer, PythonStep, Unlinkable, View
from fastexec.compiler.workspace import ALIGNMENT, plan_workspace
from fastexec.compiler.wrapper import read_wrapper
from tests.compiler_harness import assert_equals_eager, decline, is_one_native_call, region_of, threads

BLOCK = [
    "q, k, v = F.linear(F.layer_norm(x, (32,)), qkv).view(len(x), -1, 3, 2, 16).permute(2, 0, 3, 1, 4)",
    "x = x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(x.shape)",
    "x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, (32,)), up, bias)), down)",
]


def transformer(blocks, batch, length):
    region = region_of("x, mask, qkv, up, bias, down", *BLOCK * blocks, "return (x,)")
    mask = torch.ones(batch, 1, length, length, dtype=torch.bool).tril()
    weights = [torch.randn(size) / 8 for size in ((96, 32), (64, 32), (64,), (32, 64))]
    return region, [torch.randn(batch, length, 32), mask, *weights]


def peak_bytes(function, inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function(*inputs)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def test_a_transformer_is_one_call_whose_blocks_share_their_code():
    shallow, deep = (assert_equals_eager(*transformer(blocks, 1, 5), atol=1e-4, rtol=1e-4) for blocks in (2, 5))
    assert is_one_native_call(deep)
    assert deep.source.count("STEP void") == shallow.source.count("STEP void")


def test_activations_run_inside_their_matmul():
    activations = ["F.relu", "F.gelu", "torch.tanh", "torch.sigmoid", "F.silu"]
    lines = [f"x = {activation}(F.linear(x, w, b))" for activation in activations]
    lines += ["x = F.gelu(torch.baddbmm(b, x, w.expand(2, 20, 20), alpha=0.5, beta=2), approximate='tanh')"]
    inputs = [torch.randn(2, 3, 20), torch.randn(20, 20) / 4, torch.randn(20)]
    compiled = assert_equals_eager(region_of("x, w, b", *lines, "return (x,)"), inputs)
    assert is_one_native_call(compiled)
    assert "loop" not in compiled.source


def test_an_activation_stays_apart_when_its_input_is_needed():
    region = region_of("x, w", "y = x @ w", "z = x @ w.t()", "return F.gelu(y), y, z.view(-1).relu(), z + 1")
    assert is_one_native_call(assert_equals_eager(region, [torch.randn(3, 20), torch.randn(20, 20)]))


def test_convolutions_read_their_weights_in_place():
    lines = ["return F.conv1d(x[:, :, 0], w.flatten(2), b, 2, 1).relu(), F.conv2d(x, w, padding=1).tanh() + 1"]
    inputs = [torch.randn(1, 4, 6, 9), torch.randn(8, 4, 3, 3), torch.randn(8)]
    assert is_one_native_call(assert_equals_eager(region_of("x, w, b", *lines), inputs))


def test_library_calls_run_between_native_runs():
    lines = ["y = F.gelu((x + 1) @ w)", "values, order = (y * 2).sort()", "return (values @ w).exp(), order + 1"]
    inputs = [torch.randn(3, 20, dtype=torch.float64), torch.randn(20, 20, dtype=torch.float64) / 8]
    source = assert_equals_eager(region_of("x, w", *lines), inputs).source
    assert source.count("torch.mm(") == 2
    assert "run_2(" in source


def test_concatenation_writes_into_one_buffer():
    region = region_of("x, w", "return (torch.cat([x @ w, x.exp(), (x @ w).relu()], 0).sum(0),)")
    assert is_one_native_call(assert_equals_eager(region, [torch.randn(3, 20), torch.randn(20, 20)]))


def test_a_long_recurrence_lowers_in_linear_time():
    # Walked once for each use, this expression has 2**60 ops.
    region = region_of("a, b", "for _ in range(60): a, b = a + 0.01 * b, b - 0.01 * a", "return a, b")
    assert is_one_native_call(assert_equals_eager(region, [torch.randn(4), torch.randn(4)]))


@pytest.mark.parametrize("case", ["transformer", "norms"])
def test_large_regions_peak_no_higher_than_eager(case):
    if case == "transformer":
        region, inputs = transformer(3, 64, 128)
    else:
        region = region_of("x", "for step in range(6): x = x.softmax(step % 2) + x", "return (x,)")
        inputs = [torch.randn(1024, 1024)]
    with threads(2):
        run = assert_equals_eager(region, inputs, atol=1e-3, rtol=1e-3).bind(decline)
        # Inductor keeps a few numbers for each row, where eager's kernels work on one row at a time.
        assert 2**20 < peak_bytes(run, inputs) <= 1.01 * peak_bytes(region.function, inputs)


def test_a_small_region_allocates_only_its_output():
    region, inputs = transformer(2, 1, 5)
    run = compile_region(region, inputs, disk_cache=False).bind(decline)
    run(*inputs)
    assert peak_bytes(run, inputs) == inputs[0].nbytes


def buffer_of(name, size, origin="planned"):
    return Buffer(name, Spec((size,), (1,), torch.uint8, torch.device("cpu")), origin)


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 7), st.integers(0, 7)), max_size=12))
def test_buffers_alive_together_share_no_bytes(lives):
    spans = {buffer_of("b", size): range(min(ends), max(ends) + 1) for size, *ends in lives}
    steps = [PythonStep("", [b for b, span in spans.items() if at in (span[0], span[-1])]) for at in range(8)]
    offsets, size = plan_workspace(steps, spans)
    assert all(offset % ALIGNMENT == 0 and offset + b.bytes <= size for b, offset in offsets.items())
    for a, b in itertools.combinations(spans, 2):
        if set(spans[a]) & set(spans[b]):
            assert max(offsets[a], offsets[b]) >= min(offsets[a] + a.bytes, offsets[b] + b.bytes)


def test_dead_buffers_are_reused():
    chain = [buffer_of("b", 100) for _ in range(9)]
    steps = [PythonStep("", list(pair)) for pair in itertools.pairwise(chain)]
    assert plan_workspace(steps, chain)[1] == 2 * 128


@pytest.mark.parametrize(
    "statement", ["if x: pass", "y = unknown(x)", "aten.set_.source_Tensor(x, x)", "y = torch.ops.inductor.op(x)"]
)
def test_what_the_reader_does_not_know_is_unlinkable(statement):
    source = f"def call(args):\n    x, = args\n    {statement}\n    return (x, )"
    with pytest.raises(Unlinkable):
        read_wrapper(source, [View.whole(buffer_of("x", 1, "input"))], {}, {}, 1)


def test_a_check_that_no_thread_can_catch_runs_serially():
    kernel = "void kernel()\n{\n    #pragma omp parallel\n    {\n        TORCH_CHECK(ok);\n    }\n}\n"
    assert harden(kernel) == kernel.replace("#pragma omp parallel", "")

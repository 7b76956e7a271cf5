"""Tests on the stand-in for an accelerator. It cannot be unloaded, so test_devices.py runs these in a new process."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastexec
from benchmarks import jobs, other_jobs, stand_in
from fastexec.codegen import compiled_subgraphs, subgraphs
from fastexec.thunder.fusion import regions_in
from tests.step_harness import BOTH, assert_one_program, raised

import thunder

pytestmark = pytest.mark.filterwarnings("error:fastexec")
STATE = stand_in.register()
FIRST, SECOND = (torch.device(stand_in.NAME, index) for index in range(2))


def on_host(value):
    """Each tensor becomes its values and the index of its device."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu(), value.get_device()
    return [on_host(each) for each in value] if isinstance(value, (list, tuple)) else value


def random_state():
    return [torch.get_rng_state(), *map(torch.standin.get_rng_state, (FIRST, SECOND))]


def waits_of(call):
    before = STATE.waits
    return call(), STATE.waits - before


def compare(story, compile=False, tolerance=0, **options):
    """`story(jit)` yields what it sees. Returns the function that it has jitted."""
    made = []

    def jit(function):
        made.append(fastexec.jit(function, compile=compile, strict=True, **options))
        return made[-1]

    def tell(jit):
        torch.manual_seed(0)
        return [(on_host(each), random_state()) for each in story(jit)]

    # With a thread for each device, the order in which eager sums second derivatives depends on that thread's past.
    with torch.autograd.set_multithreading_enabled(False):
        expected = tell(lambda function: function)
    torch.testing.assert_close(tell(jit), expected, rtol=tolerance, atol=tolerance)
    return made[0]


def assert_native(jitted):
    assert_one_program(jitted)
    assert " 0 by torch.compile, 0 lean, 0 by fallback" in fastexec.explain(jitted)


def programs_of(jitted):
    return [each.program for each in regions_in(thunder.last_traces(jitted)[-1:]) if each.program]


@pytest.mark.parametrize("job", [*jobs.JOBS, *other_jobs.JOBS], ids=lambda job: job.__name__)
@BOTH
def test_a_whole_step_is_one_program(job, compile):
    def story(jit):
        with FIRST:
            step, args, state = job()
        step = jit(step)
        for _ in range(6):
            yield step(*args), state()

    # Adam keeps its count of steps on the host, where compile=True has kernels that round in their own way.
    assert_native(compare(story, compile, tolerance=1e-6 if compile else 0))


@pytest.mark.parametrize(
    "job", [jobs.act, jobs.ppo_update, jobs.pinn_step, other_jobs.cem_plan], ids=lambda job: job.__name__
)
def test_a_step_waits_as_often_as_eager_and_leaves_no_memory(job):
    def story(jit):
        with FIRST:
            step, args, _ = job()
        step = jit(step)
        for _ in range(3):
            step(*args)
        gc.collect()
        before = STATE.bytes_in_use
        yield waits_of(lambda: step(*args))[1]
        assert STATE.bytes_in_use == before

    compare(story)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: torch.tensor([x[0], 2.0]),
        lambda x, i: torch.tensor([[x[0], x[1]], [i, 2.0]], device=x.device),
        lambda x, i: x[:2] + torch.tensor([1.0, 2.0], device=x.device),
        lambda x, i: (x * 2).tolist(),
        lambda x, i: x * x.sum().item(),
        lambda x, i: x[i] + x[x.argmax()],
        lambda x, i: x[i : i + 2] * 2,
        lambda x, i: x.clone().__setitem__(i, 5.0),
        lambda x, i: (x.cpu().exp() + 1).to(x.device).neg(),
        lambda x, i: x.to(SECOND).sin() + torch.rand(5, device=SECOND),
        lambda x, i: torch.view_as_real(torch.complex(x, x).conj() * 2)[:, 1].half(),
    ],
)
def test_values_cross_to_the_host_where_they_do_in_eager(function):
    def story(jit):
        jitted = jit(function)
        for i in (0, 1, 2, 3):
            x = torch.randn(5, device=FIRST)
            result, waits = waits_of(lambda: jitted(x, i))  # noqa: B023
            yield result
        yield waits

    assert_native(compare(story))


def test_a_list_of_tensors_that_is_too_long_to_trace_is_left_to_python():
    x = torch.randn(300, device=FIRST)
    assert torch.equal(fastexec.jit(lambda x: torch.tensor([*x, 2.0]))(x), torch.tensor([*x, 2.0]))


def test_an_index_out_of_range_raises_eagers_error():
    def story(jit):
        jitted, x = jit(lambda x, i: x[i] * 2), torch.randn(3, 2, device=FIRST)
        yield [jitted(x, i) for i in (0, 1, -3)]
        launches = sum(STATE.launches)
        assert raised(jitted, x, 3) == ("IndexError", "index 3 is out of bounds for dimension 0 with size 3")
        assert sum(STATE.launches) == launches

    assert_one_program(compare(story))


def test_only_an_operand_that_is_needed_no_more_is_written_over():
    def function(x):
        kept, turned, counted, returned = x + 1, x + 2, (x + 3).add_(1), x + 4
        return (kept.sin() * 2).exp() + kept, turned * turned.t(), counted.neg(), returned.cos(), returned, x.tanh()

    def story(jit):
        x = torch.randn(3, 3, device=FIRST)
        results = jit(function)(x)
        yield x, results, [each._version for each in results]

    in_place = [name for name in programs_of(compare(story))[0].dispatched if name.endswith("_")]
    assert in_place == ["add_", "mul_", "exp_", "add_"]


def test_a_kernel_that_advances_versions_itself_is_counted_once():
    def story(jit):
        jitted, x = jit(lambda x: torch._foreach_mul_([x, y := x + 1], 2.0) and y), torch.ones(2, device=FIRST)
        yield jitted(x)._version, x._version, x

    assert_native(compare(story))


@BOTH
def test_a_branch_takes_back_writes_and_draws(compile):
    def story(jit):
        def step(x):
            x[1:].add_(torch.randn(3, device=x.device))
            table.index_add_(0, rows, torch.rand(2, 64, device=x.device, generator=generator))
            return x * 2 if torch.rand((), device=x.device) < 0.5 else x + torch.rand(())

        table, rows = torch.zeros(256, 64, device=SECOND), torch.tensor([3, 7], device=SECOND)
        generator, x, step = torch.Generator(SECOND).manual_seed(1), torch.zeros(4, device=SECOND), jit(step)
        for _ in range(12):
            yield step(x), x, x._version, table, generator.get_state()

    jitted = compare(story, compile)
    assert_native(jitted)
    assert thunder.cache_misses(jitted) == 2


def test_kernels_go_to_the_callers_stream():
    with FIRST:
        step, args, _ = jobs.pinn_step()
    jitted, stream = fastexec.jit(step, strict=True), torch.Stream(FIRST)
    for _ in range(3):
        jitted(*args)
    before, misses = list(STATE.launches), thunder.cache_misses(jitted)
    with stream:
        jitted(*args)
    assert [at for at, count in enumerate(STATE.launches) if count != before[at]] == [stream.stream_id] != [0]
    assert thunder.cache_misses(jitted) == misses


def test_a_block_on_another_stream_runs_there():
    stream = torch.Stream(FIRST)

    def function(x):
        y = x.sin()
        with stream:
            y = y.cos().exp()
        return y.neg()

    jitted, x = fastexec.jit(function), torch.randn(3, device=FIRST)
    for _ in range(3):
        before = list(STATE.launches)
        result = jitted(x)
    assert [STATE.launches[at] - before[at] for at in (0, stream.stream_id)] == [2, 2]
    assert torch.equal(result, function(x))


@pytest.mark.parametrize("jit", [fastexec.jit, lambda f: torch.compile(f, backend="fastexec")], ids=["jit", "backend"])
def test_a_device_without_an_index_is_the_current_one(jit):
    jitted, x = jit(lambda x: x.to("standin") + torch.ones(2, device="standin")), torch.ones(2, device=FIRST)
    for device in (FIRST, SECOND, FIRST, SECOND) * 3:
        with torch.accelerator.device_index(device.index):
            result = jitted(x)
        assert (result.device, result.tolist()) == (device, [2, 2])


def test_a_default_device():
    def story(jit):
        jitted = jit(lambda: torch.randn(3) + torch.tensor([1.0, 2.0, 3.0]))
        for device in (FIRST, SECOND, FIRST):
            with device:
                result = jitted()
            yield result

    assert_native(compare(story))


@BOTH
def test_a_model_joins_autograd_for_any_batch_size(compile):
    def story(jit):
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Dropout(0.2), nn.Linear(8, 2)).to(FIRST)
        jitted = jit(model)
        for size in range(2, 10):
            result = jitted(torch.randn(size, 4, device=FIRST))
            yield result, torch.autograd.grad(result.square().sum(), list(model.parameters()))

    jitted = compare(story, compile)
    assert thunder.cache_misses(jitted) == 2
    regions = regions_in([thunder.last_traces(jitted)[-1], thunder.last_backward_traces(jitted)[-1]])
    assert sum(each.program is not None and each.program.calls > 0 for each in regions) == 2


def test_no_pass_gives_a_layer_to_the_hosts_kernels():
    def story(jit):
        def step(x):
            features = model(x).flatten(1)
            loss = F.linear(features, whole.to(x.dtype)).square().mean()
            return torch.autograd.grad(loss, list(model.parameters()))

        layers = [nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.MaxPool2d(4)]
        model, whole = nn.Sequential(*layers).eval().to(FIRST), torch.ones(2, 512, dtype=torch.int8, device=FIRST)
        yield jit(step)(torch.randn(2, 16, 20, 20, device=FIRST))

    jitted = compare(story, compile=True)
    assert_native(jitted)
    assert programs_of(jitted)[0].kernels == []


@BOTH
def test_each_trip_of_a_long_loop_is_a_program(compile):
    def rollout(x, weight):
        for _ in range(600):
            x = (weight @ x).tanh()
        return x

    x, weight = torch.randn(3, device=FIRST), torch.randn(3, 3, device=FIRST)
    jitted = fastexec.jit(rollout, compile=compile)
    assert all(torch.equal(jitted(x, weight), rollout(x, weight)) for _ in range(3))
    assert " 0 lean, 0 by fallback" in fastexec.explain(jitted)


def test_a_size_that_depends_on_data():
    def story(jit):
        weight = torch.ones(9, device=FIRST, requires_grad=True)
        jitted = jit(lambda x: torch.autograd.grad((x * weight)[x > 0].square().sum(), weight))
        for _ in range(4):
            yield jitted(torch.randn(9, device=FIRST))

    assert_native(compare(story))


def test_inputs_that_overlap_are_told_apart():
    def story(jit):
        jitted, x = jit(lambda a, b: a.mul_(2).sum() + b.sum()), torch.ones(8, device=FIRST)
        yield jitted(x[:4], torch.ones(4, device=FIRST)), x
        yield jitted(x[:4], x[2:6]), x

    compare(story)


@pytest.mark.parametrize("backend", ["fastexec", "fastexec_compile"])
def test_a_backend(backend):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(FIRST), torch.randn(3, 4, device=FIRST)
    compiled = torch.compile(model, backend=backend)
    actual, expected = (torch.autograd.grad(each(x).sum(), list(model.parameters())) for each in (compiled, model))
    torch.testing.assert_close(on_host(actual), on_host(expected), rtol=0, atol=0)
    assert "1 natively" in fastexec.explain(compiled)


def test_a_transform_of_thunder_sees_the_device():
    seen = []

    class Watching(thunder.Transform):
        def transform_traces_pre_prologue(self, prologue, computation, epilogue, **kwargs):
            seen.append(computation.args[0].device.device_str())
            return prologue, computation, epilogue

    x = torch.randn(3, device=SECOND)
    jitted = thunder.jit(lambda x: x.sin() + 1, executors=[fastexec.executor], transforms=[Watching()])
    assert torch.equal(jitted(x), x.sin() + 1)
    assert seen == ["standin:1"]


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Inductor cannot generate code for the stand-in, so Dynamo's graphs are noted here, and run as they are."""
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch.standin, "Scheduling", object, raising=False)
    monkeypatch.setattr(torch, "compile", lambda f, options, **kwargs: compile(f, backend=backend, **kwargs))
    compiled_subgraphs.subgraph_of.cache_clear()
    return graphs


@pytest.mark.parametrize("job", [jobs.pinn_step, other_jobs.cem_plan], ids=lambda job: job.__name__)
def test_torch_compile_gets_few_large_parts_of_a_step(job, compiled_graphs):
    def story(jit):
        with FIRST:
            step, args, state = job()
        step = jit(step)
        for _ in range(6):
            yield step(*args), state()

    jitted = compare(story, compile=True, tolerance=1e-6)
    assert_native(jitted)
    assert "fastexec::subgraph" in programs_of(jitted)[0].dispatched
    assert 1 <= len(compiled_graphs) <= subgraphs.MOST_SUBGRAPHS
    assert min(len(each.graph.nodes) for each in compiled_graphs) > 16
    assert "compiled_subgraph([" in fastexec.explain(jitted, source=True)


def test_a_subgraph_reads_its_own_results_through_views(compiled_graphs):
    def function(x):
        for _ in range(4):
            x = (x + 1).permute(2, 0, 1).sin()  # which is laid out as it was before
            x = x.permute(1, 2, 0).view(4, 1, 6).transpose(0, 2).expand(6, 2, 4).cos()
            x = (x * 3).permute(2, 0, 1).reshape(2, 2, 2, 6).sum(2).view(2, 3, 4).neg()
        return x[1].exp(), x

    jitted, x = fastexec.jit(function, compile=True, strict=True), torch.randn(2, 3, 4, device=FIRST)
    torch.testing.assert_close(on_host(jitted(x)), on_host(function(x)), rtol=0, atol=0)
    assert len(compiled_graphs) == 1


def long_chain(x):
    for _ in range(10):
        x = F.silu(x.t() * 1.5)
    return x


def test_a_step_that_torch_compile_fails_on_is_still_a_program(compiled_graphs, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: 1 / 0)
    jitted, x = fastexec.jit(long_chain, compile=True), torch.randn(2, 3, device=FIRST)
    with pytest.warns(fastexec.SlowPathWarning, match="not fused.*ZeroDivisionError"):
        assert torch.equal(jitted(x), long_chain(x))
    assert set(programs_of(jitted)[0].dispatched) == {"mul", "mul_", "silu"}


def test_a_subgraph_that_fails_later_runs_uncompiled(compiled_graphs, monkeypatch):
    """As when a program from the disk is loaded where there is no compiler."""
    jitted, x = fastexec.jit(long_chain, compile=True), torch.randn(2, 3, device=FIRST)
    assert torch.equal(jitted(x), long_chain(x)) and len(compiled_graphs) == 1
    compiled_subgraphs.subgraph_of.cache_clear()
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: 1 / 0)
    with pytest.warns(fastexec.SlowPathWarning, match="runs uncompiled") as warned:
        assert all(torch.equal(jitted(x), long_chain(x)) for _ in range(2))
    assert len(warned) == 1

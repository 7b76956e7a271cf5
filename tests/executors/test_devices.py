"""The paths of a GPU, as far as a CPU can take them. Tensors here only claim to be elsewhere, if at all."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fastexec
from fastexec.codegen import inductor, subgraphs
from fastexec.codegen.explicit_casts import with_explicit_casts
from fastexec.compat import torch_tensors
from fastexec.compat.missing_fakes import FAKE_KERNELS
from fastexec.graph.calls import name_of
from fastexec.graph.fakes import Memory
from fastexec.graph.nodes import AtenCall
from fastexec.graph.observer import Observer
from fastexec.graph.values import Value
from fastexec.state import Modes
from fastexec.thunder import closure
from fastexec.thunder.fusion import regions_in
from tests.processes import run

import thunder

pytestmark = pytest.mark.filterwarnings("error:fastexec runs some calls operation by operation", "error:fastexec takes")


def statuses(traces):
    return [each.status for each in regions_in(traces[-1:])]


def test_on_a_stand_in_for_an_accelerator():
    run("-m", "pytest", "-q", "tests/executors/on_stand_in.py", CUDA_VISIBLE_DEVICES="")


def test_inductor_computes_a_subgraph_as_eager_does(monkeypatch):
    """The CPU passes for an accelerator. The subgraph has transposed, reshaped and expanded windows on its results."""

    def step(x, weight):
        for _ in range(3):
            x = F.linear(x, weight).tanh() * 2
            x = x - x.mean(0, keepdim=True).expand_as(x)
        gradient = torch.autograd.grad(x.sigmoid().sum(), weight)[0]
        weight.data.sub_(gradient, alpha=0.1)
        return x.detach()[0] + 1

    monkeypatch.setattr(subgraphs, "is_accelerator", lambda device: True)
    monkeypatch.setattr(AtenCall, "is_on_host", False)
    jitted = fastexec.jit(step, compile=True, strict=True, fastexec_disk_cache=False)
    x, weight = torch.randn(2, 3, 4), torch.randn(4, 4)
    ours, eagers = (weight.clone().requires_grad_() for _ in range(2))
    assert_close((jitted(x, ours), ours), (step(x, eagers), eagers), rtol=1e-4, atol=1e-4)
    assert "with 1 of its subgraphs by torch.compile" in statuses(thunder.last_traces(jitted))[0]


def test_a_step_that_visits_a_device_without_storages_gets_no_program(monkeypatch):
    """Its inputs and results are all on the CPU."""

    def joined(*args, join=closure.joined):
        facts = join(*args)
        facts.nodes[0].writes[0].buffer.device = torch.device("xla")
        return facts

    monkeypatch.setattr(closure, "joined", joined)
    jitted = fastexec.jit(lambda x: torch.autograd.grad(x.sin().sum(), x), compile=True)
    x = torch.randn(3, requires_grad=True)
    assert_close(jitted(x), (x.cos(),))
    assert statuses(thunder.last_traces(jitted)) == ["lean"]


def test_what_attention_saves_may_be_on_another_device_than_its_fake(monkeypatch):
    """As with the seed of efficient attention, which is on the CPU where torch's fake has it on the GPU."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default

    def forward(*args, **kwargs):
        result, saved = attention(*args, **kwargs)
        saved.fake_device = torch.device("cuda", 0)
        return result, saved

    def backward(gradient, *args, **kwargs):
        return tuple(map(torch.empty_like, args[:3]))

    def fn(x):
        return F.scaled_dot_product_attention(x, x, x).sin()

    monkeypatch.setitem(FAKE_KERNELS, attention.name(), forward)
    monkeypatch.setitem(FAKE_KERNELS, f"{attention.name()}_backward", backward)
    jitted = fastexec.jit(fn, compile=True, strict=True, fastexec_disk_cache=False)
    x = torch.randn(1, 1, 4, 8, requires_grad=True)
    assert_close(*[torch.autograd.grad(each(x).sum(), x) for each in (jitted, fn)])
    for traces in (thunder.last_traces(jitted), thunder.last_backward_traces(jitted)):
        assert any(each.program and each.program.calls for each in regions_in(traces[-1:]))


def test_torch_compile_takes_an_input_at_any_address():
    jitted, memory = fastexec.jit(lambda x: x.cos() + 11, compile=True, fastexec_native=False), torch.randn(5)
    for x in memory.unfold(0, 2, 1):
        assert_close(jitted(x), x.cos() + 11)
    assert "0 natively, 4 by torch.compile, 0 lean" in fastexec.explain(jitted)


def test_the_casts_of_a_gpus_autocast_are_written_out():
    """It computes products in float16, and softmax in float32."""

    def function(x, weight):
        return F.linear(x, weight).softmax(1)

    inputs = [Value.fresh(sizes, torch.float32, torch.device("cuda", 0)) for sizes in ((2, 3), (4, 3))]
    modes = Modes.current()._replace(autocast=(("cuda", torch.float16),))
    written = with_explicit_casts(function, inputs, modes)
    assert not torch.is_autocast_enabled("cuda")
    memory = Memory()
    with torch_tensors.new_fake_mode():
        fakes = [each.empty() for each in inputs]
        with Observer(memory, ()) as seen:
            written(*fakes)
    made = [(name_of(node.op), node.writes[0].dtype) for node in seen.nodes]
    assert made == [*[("_to_copy", torch.float16)] * 2, ("mm", torch.float16), ("_softmax", torch.float32)]
    assert inductor.allows(seen.nodes)

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastexec
from benchmarks.workloads import TRAINING

import thunder


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


def is_linked(tensor):
    return "Fastexec" in tensor.grad_fn.name()


@pytest.mark.parametrize("workload", TRAINING, ids=lambda workload: workload.__name__)
def test_one_node_and_a_backward_trace_on_the_same_executor(jit, workload):
    model, args = workload()
    jitted, parameters = jit(model), list(model.parameters())
    output = jitted(*args)
    assert is_linked(output)
    assert all(node.name().endswith("AccumulateGrad") for node, _ in output.grad_fn.next_functions if node)
    expected = torch.autograd.grad(model(*args).sum(), parameters)
    assert_close(torch.autograd.grad(output.sum(), parameters), expected, rtol=1e-4, atol=1e-4)
    executors = {bsym.sym.executor for bsym in thunder.last_backward_traces(jitted)[-1].bound_symbols}
    assert executors == {None, thunder.compile_data(jitted).executors_list[1]}


@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_output_adds_nothing_to_the_gradient(jit, used):
    def fn(x, scale):
        shared = x.sin()
        return shared * 2, shared.sqrt() * scale, shared.argmax()

    results = []
    for route in (fn, jit(fn)):
        x, scale = leaf(0.0, 1.0), leaf(2.0)
        outputs = route(x, scale)
        outputs[used].sum().backward()
        results.append((x.grad, scale.grad, outputs[2].requires_grad))
    assert is_linked(outputs[0])
    assert_close(*results)


def test_outputs_with_separate_graphs_run_backward_separately(jit):
    x, y = leaf(1.0), leaf(2.0)
    for output in jit(lambda x, y: (x.sin(), y.exp()))(x, y):
        output.backward()
    assert_close((x.grad, y.grad), (x.detach().cos(), y.detach().exp()))


def test_a_result_that_feeds_another_is_on_its_path(jit):
    def fn(x):
        hidden = x.exp().view(-1)
        return hidden, (hidden.sin() * x).sum()

    x, results = leaf(1.0, 2.0), []
    for route in (fn, jit(fn)):
        hidden, loss = route(x)
        results.append(torch.autograd.grad(loss, (hidden, x)))
    assert is_linked(loss)
    assert_close(*results)


def test_gradient_penalty(jit):
    model, results = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), []
    for route in (model, jit(model)):
        x = torch.ones(2, 3, requires_grad=True)
        output = route(x * 2).sum()
        (slope,) = torch.autograd.grad(output, x, create_graph=True)
        results.append(torch.autograd.grad(output + slope.square().sum(), list(model.parameters())))
    assert_close(*results)


def test_double_backward_when_one_input_comes_from_another():
    results = []
    for route in (torch.mul, fastexec.jit(lambda a, b: a * b)):
        x = leaf(3.0)
        (slope,) = torch.autograd.grad(route(x, x.exp()), x, create_graph=True)
        results.append((slope, *torch.autograd.grad(slope, x)))
    assert_close(*results)


@pytest.mark.parametrize("casts", [False, True], ids=["float32", "autocast"])
def test_dropout_and_batch_norm_in_training(jit, casts):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(0.5), nn.Linear(4, 3))
    twin, x, labels, results = copy.deepcopy(model), torch.randn(8, 4), torch.arange(8) % 3, []
    for module, route in ((model, model), (twin, jit(twin))):
        torch.manual_seed(1)
        for _ in range(2):
            with torch.autocast("cpu", enabled=casts):
                output = route(x)
            F.cross_entropy(output, labels).backward()
        buffers = [(each, each._version) for each in module.buffers()]
        results.append((output, [each.grad for each in module.parameters()], buffers, torch.rand(1)))
    assert is_linked(output)
    assert_close(*results, **({"rtol": 0.05, "atol": 0.02} if casts else {}))


def test_saved_tensors_are_freed_during_backward():
    saved, alive_at_the_end = [], []
    x = leaf(1.0, 2.0)
    x.register_hook(lambda grad: alive_at_the_end.extend(each() is not None for each in saved))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: saved.append(weakref.ref(each)) or each, lambda each: each
    ):
        output = fastexec.jit(lambda x: (x * 2).sin().cos().sum())(x)
    output.backward()
    assert alive_at_the_end == [False, False]


def test_an_input_that_backward_does_not_need_is_not_kept(jit):
    hidden = leaf(1.0, 2.0) * 2
    reference, output = weakref.ref(hidden), jit(lambda x: (x + 1).exp())(hidden)
    del hidden
    assert (reference(), is_linked(output)) == (None, True)


def test_changing_a_saved_input_or_output_raises_as_in_eager(jit):
    for pick in (lambda weight, output: weight, lambda weight, output: output):
        weight = leaf(1.0, 2.0)
        output = jit(lambda weight: (weight * weight).exp())(weight)
        with torch.no_grad():
            pick(weight, output).add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


def test_the_output_of_a_batched_linear_can_be_changed_in_place(jit):
    model, x = nn.Linear(3, 3), torch.randn(2, 2, 3)
    assert_close(*(torch.autograd.grad(route(x).relu_().sum(), model.weight) for route in (model, jit(model))))


def test_autograd_can_record_each_operation_instead():
    x = leaf(1.0)
    output = fastexec.jit(lambda x: F.dropout(x, 0.01) ** 3, fastexec_trace_backward=False)(x)
    (slope,) = torch.autograd.grad(output, x, create_graph=True)
    assert not is_linked(output)
    assert_close(torch.autograd.grad(slope, x)[0], 6 * output.detach())

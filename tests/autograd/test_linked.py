import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fastexec
from benchmarks.workloads import TRAINING
from fastexec.errors import SlowPathWarning
from fastexec.graph.calls import leaves
from fastexec.graph.differentiation import history
from tests.python_harness import MANY
from tests.training_harness import assert_native, compare, natively, right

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


def trains(make, *shapes):
    """A test that `make()`'s function, of tensors with these shapes, is linked and has eager's gradients."""

    def story(jit):
        function = make()
        jitted, weights = jit(function), list(function.parameters()) if isinstance(function, nn.Module) else []
        for _ in range(2):
            inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
            outputs = [each for each in leaves(jitted(*inputs)) if each.requires_grad]
            given = [torch.randn_like(each) for each in outputs]
            yield outputs, torch.autograd.grad(outputs, [*inputs, *weights], given, allow_unused=True)

    return story


def pieces_in_place(x):
    left, right = (x * 2).unsafe_chunk(2, 1)
    return left.sigmoid_() * right.tanh_()


def squashed(mean, raw):
    log_prob = Normal(mean, mean.exp()).log_prob(raw).sum(1)
    log_prob -= torch.log(1 - raw.tanh() ** 2 + 1e-6).sum(1)
    return log_prob, log_prob.mean()


class Heads(nn.Module):
    def __init__(self, trunk):
        super().__init__()
        self.trunk, self.actor, self.critic = trunk, nn.Linear(3, 2), nn.Linear(3, 1)

    def forward(self, x):
        policy = Categorical(logits=self.actor(hidden := self.trunk(x)))
        return self.critic(hidden), policy.log_prob(torch.tensor([0, 1])), policy.entropy()


class Round(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad.clamp(-0.5, 0.5))


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


LINKED = {
    "lstm_cell": trains(lambda: nn.LSTMCell(2, 3), (2, 2)),
    "gru_cell": trains(lambda: nn.GRUCell(2, 3), (2, 2), (2, 3)),
    "gru": trains(lambda: nn.GRU(2, 3), (3, 2, 2)),
    "pieces_in_place": trains(lambda: pieces_in_place, (2, 4)),
    "number_to_a_power": trains(lambda: lambda x: 2.0**x, (3,)),
    **{
        loss.__name__: trains(lambda loss=loss: loss, (2, 3), (2, 3))
        for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
    },
    "flatten": trains(lambda: nn.Sequential(nn.Flatten(), nn.Linear(3, 2), nn.Flatten()), (2, 3)),
    "subtracting_in_place": trains(lambda: squashed, (2, 3), (2, 3)),
    "two_heads": trains(lambda: Heads(nn.Sequential(nn.Linear(3, 3), nn.Tanh())), (2, 3)),
    "two_networks": trains(lambda: Heads(nn.Flatten()), (2, 3)),
    "functions": trains(lambda: lambda x: Reverse.apply(Round.apply(x * 3)).sin(), (4,)),
    "vector": trains(lambda: lambda a, b: (a @ b).sin(), (3,), (3, 2)),
}


@pytest.mark.parametrize("name", LINKED)
def test_both_passes_are_programs(name):
    natively(LINKED[name])()


@pytest.mark.parametrize("function", [torch.prod, lambda x: (x.sin() * x, x.cos() * x, x.exp())], ids=["prod", "sum"])
def test_very_bits_are_kept_where_linking_would_round_otherwise(function):
    right(trains(lambda: function, (64,)))()


def test_lstm_is_a_program_unless_its_very_bits_are_promised():
    story = trains(lambda: nn.LSTM(2, 3, num_layers=2, batch_first=True), (2, 3, 2))
    compare(story, lambda jitted, compiles: compiles and assert_native(jitted))


@natively
def test_changing_numbers_reach_the_backward_pass(jit):
    f = jit(
        lambda x, k: (x * k).clamp(-k, k).sin() / (1 + k * x.detach().sum().item() ** 2), fastexec_recompile_limit=8
    )
    for count in MANY:
        yield torch.autograd.grad(f(x := torch.randn(4, requires_grad=True), 0.3 * count).sum(), x)


@natively
def test_a_sparse_gradient_comes_in(jit):
    table = torch.randn(4, 2, requires_grad=True)
    F.embedding(torch.tensor([0, 2]), jit(lambda table: table * 2)(table), sparse=True).sum().backward()
    yield table.grad.to_dense()


@natively
def test_parameters_can_be_swapped_after_a_step(jit):
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    jitted = jit(model)
    (loss := jitted(x).sum()).backward()
    torch.utils.swap_tensors(model.bias, nn.Parameter(torch.ones(2)))
    yield loss, jitted(x)


def test_double_backward_takes_the_attention_kernel_of_the_forward_pass(jit):
    x, results = torch.randn(1, 1, 2, 4, dtype=torch.float64, requires_grad=True), []
    for route in (lambda function: function, jit):
        with sdpa_kernel(SDPBackend.MATH):
            output = route(lambda x: F.scaled_dot_product_attention(x, x, x))(x)
        (first,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), x))
    assert_close(*results)


@right
def test_a_function_reads_its_state_when_backward_runs(jit):
    class Scaled(torch.autograd.Function):
        strength = 1.0
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * Scaled.strength)

    f = jit(lambda x: Scaled.apply(x.sin()).cos().sum())
    for strength in (1.0, 1.0, 2.0):
        Scaled.strength, x = 1.0, leaf(1.0, 2.0)
        output, Scaled.strength = f(x), strength
        yield torch.autograd.grad(output, x)


@right
def test_a_backward_pass_that_is_watched_or_batched(jit):
    x = leaf(1.0, 2.0)
    with torch.autograd.set_detect_anomaly(True):
        yield torch.autograd.grad(jit(lambda x: x.sin() * x)(x).sum(), x)
    output = jit(lambda x: x.sin() * x)(x)
    yield torch.autograd.grad(output, x, torch.eye(2), is_grads_batched=True, retain_graph=True)
    yield torch.vmap(lambda row: torch.autograd.grad(output, x, row, retain_graph=True), 1)(torch.eye(2))
    output = jit(torch.mm)(x.expand(2, 2), torch.ones(2, 2))
    with FlopCounterMode(display=False) as counter:
        yield torch.autograd.grad(output.sum(), x), counter.get_total_flops()


def test_stages_around_a_call_that_runs_as_it_is_are_linked():
    def function(x):
        return x.sin()[x > 1].cos().sum()

    x = leaf(0.5, 1.5, 2.5)
    output = fastexec.jit(function, compile=True)(x)
    assert any("Fastexec" in node.name() for node in history([output.grad_fn]))
    assert_close(torch.autograd.grad(output, x), torch.autograd.grad(function(x), x))


def test_training_that_autograd_records_is_reported():
    def function(total, x):
        total += x.sin()

    with pytest.warns(SlowPathWarning, match="gets a history") as caught:
        (jitted := fastexec.jit(function, compile=True))(total := torch.zeros(1), x := leaf(1.0))
        jitted(torch.zeros(1), x)
    assert len(caught) == 1 and "gets a history" in fastexec.explain(jitted)
    assert_close(torch.autograd.grad(total, x)[0], x.detach().cos())
    with pytest.raises(fastexec.FallbackError, match="gets a history"):
        fastexec.jit(function, compile=True, strict=True)(torch.zeros(1), x)


@pytest.mark.parametrize("inside", [False, True])
def test_a_training_trace_leaves_nothing_behind(inside):
    def count_after(traces):
        for _ in range(traces):
            step = fastexec.jit(lambda x: x.exp().tanh().sum().backward() if inside else x.exp().tanh().sum())
            inside or step(leaf(1.0)).backward()
            step(leaf(1.0))
        del step
        gc.collect()
        gc.collect()
        return len(gc.get_objects())

    before = count_after(3)
    assert count_after(8) - before < 40


@pytest.mark.parametrize("extreme", [torch.max, torch.min])
@pytest.mark.parametrize("inside", [False, True], ids=["linked", "inside the step"])
def test_an_infinite_gradient_of_an_extreme_reaches_only_its_place(jit, extreme, inside):
    def loss(x):
        return (extreme(x) - extreme(x).detach()).sqrt()

    x = torch.tensor([1.0, 3.0, 2.0], requires_grad=True)
    jitted = jit((lambda x: torch.autograd.grad(loss(x), x)) if inside else loss, strict=True)
    (grad,) = jitted(x) if inside else torch.autograd.grad(jitted(x), x)
    assert grad.tolist() == ([0, torch.inf, 0] if extreme is torch.max else [torch.inf, 0, 0])
    assert "calls: 1 natively" in fastexec.explain(jitted)


ALIASES = {
    "detach": torch.Tensor.detach,
    "data": lambda x: x.data,
    "unsafe_split": lambda x: x.unsafe_split(1)[0],
    "another dtype": lambda x: x.view(torch.int32).view(torch.float32),
}


@pytest.mark.filterwarnings("ignore::fastexec.SlowPathWarning")
@pytest.mark.parametrize("kind", ALIASES)
def test_a_write_gives_a_history_to_a_result_that_autograd_takes_for_no_view(kind):
    def function(x, weight):
        alias = ALIASES[kind](x * 2)
        alias.mul_(weight)
        return alias, alias.sum() * weight

    def story(jit):
        alias, loss = jit(function)(torch.randn(2, 2), weight := leaf(1.5))
        yield alias, torch.autograd.grad(loss.sum(), weight)

    compare(story)


@right
def test_detaching_in_place_undoes_requires_grad(jit):
    def function(x):
        doubled = x.requires_grad_() * 2
        x.detach_()
        return doubled.detach()

    yield jit(function)(x := torch.ones(2)), x

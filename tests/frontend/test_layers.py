"""A repeated layer is interpreted once, and its trace is the one that interpreting every layer gives."""

import contextvars
import re

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fastexec
from fastexec.frontend.python import layers
from fastexec.graph import repeats
from tests.python_harness import traced

import thunder

OPTIONS = {"strict": True, "fastexec_disk_cache": False}


@pytest.fixture
def repeated(monkeypatch):
    """Gets the number of operations of each template that serves a call."""
    counts, repeat = [], layers.Layers._repeat
    monkeypatch.setattr(layers.Layers, "_repeat", lambda *args: counts.append(len(args[1].calls)) or repeat(*args))
    return counts


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(4, width), nn.Linear(width, 4), nn.LayerNorm(4)
        self.scale, self.act, self.sizes = 0.5, torch.relu, [1, 2]

    def forward(self, x):
        hidden = self.act(self.up(self.norm(x))).view(len(x), -1)
        return x + self.down(hidden) * self.scale * sum(self.sizes)


def stack(*blocks):
    return nn.Sequential(*blocks).eval().requires_grad_(False)


def small(name):
    sizes = {
        "vocab_size": 16,
        "hidden_size": 8,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    return getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**sizes)).eval()


def what_is_traced(model, calls):
    """Each trace's guards, and its operations with their shapes, but for the questions about sizes."""
    jitted, found = fastexec.jit(model, **OPTIONS), []
    for x in calls:
        assert torch.equal(jitted(x)[0], model(x)[0])
        body = thunder.last_traces(jitted)[0].bound_symbols
        tensors = [(each.sym.name, [getattr(out, "shape", None) for out in each.flat_proxy_outs]) for each in body]
        guards = thunder.compile_stats(jitted).jitted().table.entries[-1].guards
        described = {re.sub(r" at 0x\w+", "", each.describe()) for each in guards}
        found.append(([each for each in tensors if None not in each[1]], described))
    return found


@pytest.mark.parametrize("name", ["blocks", "Bert", "Llama"])
@torch.no_grad()
def test_the_trace_is_the_one_that_interpreting_gives(name, repeated, monkeypatch):
    if name == "blocks":
        model, calls = stack(Block(), Block(6), Block(), Block(6)), [torch.randn(rows, 4) for rows in (2, 3)]
    else:
        model, calls = small(name), [torch.randint(16, (1, length)) for length in (3, 5)]
    with_templates = what_is_traced(model, calls)
    assert max(repeated) >= 5
    monkeypatch.setattr(layers, "_MOST_FAILURES", 0)
    monkeypatch.setattr(repeats.RepeatingRecorder, "may_repeat", False)
    for (calls_made, guards), (expected_calls, expected_guards) in zip(
        with_templates, what_is_traced(model, calls), strict=True
    ):
        assert calls_made == expected_calls
        assert guards >= expected_guards


CHANGES = {
    "a number": lambda block: setattr(block, "scale", 2.0),
    "a function": lambda block: setattr(block, "act", torch.tanh),
    "a list": lambda block: block.sizes.append(3),
    "no bias": lambda block: setattr(block.up, "bias", None),
    "a class": lambda block: setattr(block, "norm", nn.Softmax(1)),
    "a hook": lambda block: block.down.register_forward_hook(lambda module, args, result: result + 1),
    "a method": lambda block: setattr(block.up, "forward", torch.sin),
    "strides": lambda block: setattr(block.up.weight, "data", torch.randn(4, 4).T),
    "a shared weight": lambda block: setattr(block.down, "weight", block.up.weight),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("place", [1, 3])
def test_a_layer_that_differs_is_noticed_before_and_after_tracing(change, place, repeated):
    model, x = stack(*(Block() for _ in range(5))), torch.randn(2, 4)
    jitted = fastexec.jit(model, **OPTIONS)
    assert torch.equal(jitted(x), model(x))
    assert repeated.count(max(repeated)) == 3  # the first takes an input, and the second is the template
    CHANGES[change](model[place])
    assert torch.equal(jitted(x), model(x))
    assert thunder.cache_misses(jitted) == 2


@traced
def test_a_layer_that_names_one_of_the_layers_itself(jit):
    class Tied(Block):
        def forward(self, x):
            return x * self.up.bias + blocks[0].up.bias

    class Given(Block):
        def forward(self, x, bias, settings):
            return x * self.up.bias + bias + settings["shift"]

    blocks, others = stack(Tied(), Tied(), Tied()), stack(Given(), Given(), Given())
    for each in others:
        each.settings = {"shift": torch.randn(4)}

    def f(x):
        for each in others:
            x = each(x, others[0].up.bias, others[0].settings)
        for each in others:
            x = each(x, x, others[0].settings)
        return blocks(x)

    yield jit(f)(torch.randn(4))


@traced
def test_a_write_between_two_calls_of_a_layer(jit):
    blocks, state, variable = (
        stack(Block(), Block(), Block()),
        {"shift": 1},
        contextvars.ContextVar("factor", default=2),
    )

    def shifted(x):
        return x * variable.get() + state["shift"]

    def f(x):
        x = shifted(blocks[0](shifted(x)))
        state["shift"], blocks[1].scale = 5, 3.0
        x = blocks[1](shifted(x))
        state["shift"], token = 1, variable.set(7)
        x = shifted(x)
        variable.reset(token)
        blocks[0].sizes[0] = 4
        return blocks[2](blocks[0](x))

    jitted = jit(f)
    yield jitted(torch.randn(2, 4)), jitted(torch.randn(2, 4))


@traced
def test_what_a_function_can_tell_of_its_tensors(jit):
    weight = nn.Parameter(torch.ones(2), requires_grad=False)

    def look(x, y):
        return x + (x is y) + 2 * isinstance(x, nn.Parameter) + 4 * getattr(x, "tag", 0) + 8 * (x is weight)

    def f(x):
        made, tagged = x + 1, x + 2
        tagged.tag = 1
        return [look(*pair) for pair in ((made, x), (made, made), (tagged, x), (x, made), (weight, made), (made, x))]

    yield jit(f)(torch.ones(2))


@traced
def test_repeated_writes_and_views_keep_versions_and_aliases(jit):
    def touch(x):
        x[0].add_(1)
        return x[1:], x.contiguous()

    def f(x, y):
        views = [touch(each) for each in (x, x, y, y)]
        views[3][0].mul_(2)
        return views, x._version, [view is each for (_, view), each in zip(views, (x, x, y, y), strict=True)]

    x, y = torch.zeros(3), torch.ones(3)
    yield jit(f)(x, y), x, y, x._version, y._version


@traced
def test_gradients_through_what_was_repeated_without_them(jit):
    blocks, weight = stack(Block(), Block()), torch.randn(2, 4, requires_grad=True)

    def f(x):
        first, second = x * 2, x * 2
        views = first[0], second[0]
        second.add_(weight)
        (views[1] * blocks(x)).sum().backward()
        return views[0].requires_grad, views[1].requires_grad

    yield jit(f)(torch.randn(2, 4)), weight.grad


def test_a_repeated_write_to_a_saved_tensor_raises_as_in_eager():
    def f(x, weight):
        x.clone().add_(1)
        loss = ((saved := x.clone()) * weight).sum()
        saved.add_(1)
        loss.backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fastexec.jit(f)(torch.ones(2), torch.ones(2, requires_grad=True))


def test_an_optimizer_records_like_parameters_once(monkeypatch):
    copies, append = [], repeats.Copy.append
    monkeypatch.setattr(repeats.Copy, "append", lambda *args: copies.append(args[1].sym.name) or append(*args))

    def train(jit):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        optimizer = torch.optim.Adam(model.parameters())

        @jit
        def step(x):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        for _ in range(3):
            step(torch.randn(2, 4))
        return list(model.parameters())

    assert_close(train(fastexec.jit(**OPTIONS)), train(lambda step: step), rtol=0, atol=0)
    assert copies.count("torch_addcdiv") == 2 * 4


@traced
def test_a_repeated_detach_passes_no_gradient(jit):
    weights = [torch.randn(4, requires_grad=True) for _ in range(3)]

    def first_half(x):
        return x.detach()[:2]

    def f(x):
        for weight in weights:
            hidden = x * weight
            x = hidden + (hidden.round() - hidden).detach()
        with torch.no_grad():
            halves = [first_half(each) for each in weights]
        (x.sum() + sum(each.sum() for each in halves)).backward()
        made = [x.detach() * 2 for _ in range(3)]
        detached = [each.detach() for each in made]
        made[2].add_(weights[0])
        return [each.requires_grad for each in (*halves, *detached)]

    yield jit(f)(torch.randn(4) * 4), [each.grad for each in weights]


def test_a_repeated_view_of_a_temporary_is_still_a_view(repeated):
    def flat(x):
        return (x * 2).view(4)

    def f(x, weight):
        with torch.no_grad():
            views = [flat(x) for _ in range(3)]
        return views[2].add_(weight)

    with pytest.raises(RuntimeError, match="A view was created in no_grad mode"):
        fastexec.jit(f)(torch.ones(2, 2), torch.ones(4, requires_grad=True))
    assert repeated


@traced
def test_a_layer_of_the_same_class_as_the_jitted_module(jit):
    factors = {}

    class Tree(nn.Module):
        def __init__(self, depth):
            super().__init__()
            self.child, factors[id(self)] = Tree(depth - 1) if depth else nn.Identity(), depth + 2

        def scaled(self, x):
            return x * factors[id(self)]

        def forward(self, x):
            return self.child(self.scaled(x + 1))

    yield jit(Tree(2))(torch.ones(2))


@traced
def test_a_class_attribute_that_a_layer_holds_too(jit):
    class Tied(Block):
        def forward(self, x):
            return x * self.up.bias + self.shared[0].bias + self.flag.requires_grad

    blocks = stack(*(Tied() for _ in range(4)))
    Tied.shared, Tied.flag = (blocks[1].up,), torch.ones(1)

    def f(x):
        x = blocks(x + blocks[1].up.bias)
        Tied.flag.requires_grad_()
        return blocks(x)

    yield jit(f)(torch.randn(4))


@traced
def test_a_frozenset_is_guarded_by_its_members(jit):
    class Marked(Block):
        def forward(self, x):
            return x * 2 + (1 in self.marks)

    blocks = stack(*(Marked() for _ in range(4)))
    jitted, given = jit(blocks), jit(lambda x, marks: x + (1 in marks))
    for place in (3, 0):
        for at, each in enumerate(blocks):
            each.marks = frozenset([int(at == place)])
        yield jitted(torch.ones(2)), given(torch.ones(2), blocks[0].marks)

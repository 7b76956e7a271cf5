"""Tensor subclasses that can be flattened are traced through their parts, and all else that they read is guarded."""

import cProfile
import dataclasses
import gc
import random
import sys
import types
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F

import fastexec
from tests.python_harness import equals_eager, traced, untraceable

aten = torch.ops.aten
SETTINGS = types.SimpleNamespace(gain=1.0)
OFFSETS = [0.0]


@dataclasses.dataclass
class Recipe:
    power: int = 1


class Scaled(torch.Tensor):
    """A quantized weight, made as torchao makes them."""

    factor = 1

    def __new__(cls, whole, scale, recipe=None):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, whole.shape, dtype=scale.dtype)
        wrapper.whole, wrapper.scale, wrapper.recipe = whole, scale, recipe or Recipe()
        return wrapper

    def __tensor_flatten__(self):
        return ["whole", "scale"], self.recipe

    @classmethod
    def __tensor_unflatten__(cls, parts, context, size, stride):
        return cls(parts["whole"], parts["scale"], context)

    def real(self):
        scale = self.scale**self.recipe.power * self.factor * SETTINGS.gain * getattr(self, "extra", 1)
        return self.whole * scale + OFFSETS[-1]

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        first = args[0]
        if op in (aten.t.default, aten.detach.default):
            made = cls(op(first.whole), first.scale, first.recipe)
            made.extra = getattr(first, "extra", 1)
            return made
        if op is aten.neg.default:
            return cls(first.whole, -first.scale, first.recipe)
        if op is aten.mul_.Tensor:
            first.scale.mul_(args[1])
            return first
        return op(*(each.real() if isinstance(each, Scaled) else each for each in args), **kwargs or {})


class Overriding(Scaled):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return args[0] @ args[1].real().t() + 1
        if function is F.embedding:  # which is written in Python
            return args[1].real()[args[0]] + 2
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def weight(cls=Scaled, rows=5):
    return cls(torch.randint(-9, 9, (rows, 4), dtype=torch.int8), torch.rand(()) + 0.5)


X = torch.arange(12.0).view(3, 4)


def product(w):
    return F.linear(X, w).relu()


@pytest.mark.parametrize("cls", [Scaled, Overriding])
def test_parts_are_read_in_each_call_without_a_new_trace(jit, cls):
    torch.utils.swap_tensors(weight(cls), weight(cls))  # the first swap adds an attribute to the class
    w, jitted = weight(cls), jit(product, strict=True)
    changes = [
        lambda: None,
        lambda: w.whole.numpy().fill(3),
        lambda: w.scale.data.mul_(2),
        lambda: setattr(w, "whole", weight().whole),
        lambda: setattr(w, "scale", torch.tensor(7.0)),
        lambda: setattr(w.whole, "data", weight().whole),
        lambda: torch.utils.swap_tensors(w, weight(cls)),
    ]
    for change in changes:
        change()
        torch.testing.assert_close(jitted(w), product(w))
    torch.testing.assert_close(jitted(w := weight(cls)), product(w))
    assert "entries: 1, hits: 7" in fastexec.explain(jitted)


CHANGES = {
    "a part's dtype": lambda patch, w: patch.setattr(w, "whole", w.whole.float() / 3),
    "a part's shape": lambda patch, w: patch.setattr(w, "scale", torch.rand(())[None] + 1),
    "a part that is wrapped in turn": lambda patch, w: patch.setattr(w, "whole", weight()),
    "the context": lambda patch, w: patch.setattr(w, "recipe", Recipe(3)),
    "the inside of the context": lambda patch, w: patch.setattr(w.recipe, "power", 2),
    "a new attribute": lambda patch, w: patch.setattr(w, "extra", 4, raising=False),
    "an attribute of the class": lambda patch, w: patch.setattr(Scaled, "factor", 5),
    "one that hides a base's": lambda patch, w: patch.setattr(type(w), "factor", 6),
    "a method": lambda patch, w: patch.setattr(Scaled, "real", lambda self: self.whole * self.scale * 7),
    "a method's code": lambda patch, w: patch.setattr(Scaled.real, "__code__", (lambda w: w.whole * 1.0).__code__),
    "a global": lambda patch, w: patch.setitem(globals(), "OFFSETS", [8.0]),
    "an attribute of a global": lambda patch, w: patch.setattr(SETTINGS, "gain", 9.0),
    "the class": lambda patch, w: setattr(w, "__class__", Scaled if type(w) is Overriding else Overriding),
}


@pytest.mark.parametrize("cls", [Scaled, Overriding])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_what_the_subclass_reads_is_noticed(change, cls):
    w = weight(cls)
    jitted = fastexec.jit(lambda: F.linear(X, w), strict=True)
    before = [jitted(), jitted()][1]
    with pytest.MonkeyPatch.context() as patch:
        CHANGES[change](patch, w)
        assert torch.equal(jitted(), F.linear(X, w)) and not torch.equal(jitted(), before)


@traced
def test_a_closure_and_a_list_that_keep_changing(jit):
    gain, terms = 1.0, [0.0]

    class Closed(Scaled):
        def real(self):
            return self.whole * gain + sum(terms)

    w, jitted = weight(Closed), jit(product)
    for step in range(7):
        gain += 1
        yield jitted(w)
        terms[0] = float(step)
        yield jitted(w)


@traced
def test_questions_views_and_new_wrappers(jit):
    def function(w):
        assert isinstance(w, Scaled) and w.dtype is torch.float32 and w.to(torch.float32) is w
        return X[:, : w.size(1)] @ (-w).t() * len(w.shape), w.t().whole + w.scale, w.shape

    jitted = jit(function)
    for cls, rows in (Scaled, 5), (Scaled, 5), (Scaled, 2), (Overriding, 2):
        yield jitted(weight(cls, rows))


@traced
def test_an_override_of_a_function_that_is_written_in_python(jit):
    jitted = jit(lambda w: F.embedding(torch.tensor([2, 0]), w))
    yield jitted(weight(Overriding))
    yield jitted(weight(Scaled))
    with torch._C.DisableTorchFunctionSubclass():
        result = jitted(weight(Overriding))
    yield result


@traced
def test_a_gradient_passes_through_an_override(jit):
    x, jitted = X.clone().requires_grad_(), jit(lambda x, w: F.linear(x, w).sin())
    for _ in range(2):
        jitted(x, weight(Overriding)).sum().backward()
        yield x.grad


@untraceable
def test_a_gradient_through_the_dispatcher(jit):
    x = X.clone().requires_grad_()
    jit(lambda x, w: F.linear(x, w).sin())(x, weight()).sum().backward()
    yield x.grad


@untraceable
def test_a_wrapper_that_outlives_the_call(jit):
    jitted = jit(lambda w: (w.t(), product(w)))
    for _ in range(3):
        turned, result = jitted(w := weight())
        yield turned.whole, turned.scale is w.scale, result


@untraceable
def test_a_write_to_a_wrapper(jit):
    w, jitted = weight(), jit(lambda w: product(w.mul_(2)))
    for _ in range(3):
        yield jitted(w), w.scale, w._version


@equals_eager
def test_the_function_writes_what_the_subclass_reads(jit):
    def function(w):
        w.recipe.power += 1
        return product(w)

    w, jitted = weight(), jit(function, fastexec_native=False)
    for _ in range(3):
        yield jitted(w)


@pytest.mark.parametrize("effect", ["list", "class", "instance", "context", "closure", "print", "random", "tensor"])
def test_a_subclass_with_effects_falls_back_and_has_each_once(effect, capsys):
    def story(jit):
        log, count, table = [], 0, torch.ones(())
        random.setstate(state)

        class Counting(Overriding):
            calls = 0

            def real(self):
                action(self)
                return self.whole * self.scale

        def count_up(w):
            nonlocal count
            count += 1

        actions = {
            "list": lambda w: log.append(1),
            "class": lambda w: setattr(Counting, "calls", Counting.calls + 1),
            "instance": lambda w: setattr(w, "seen", getattr(w, "seen", 0) + 1),
            "context": lambda w: setattr(w.recipe, "power", w.recipe.power + 1),
            "closure": count_up,
            "print": lambda w: print("called"),
            "random": lambda w: random.random(),
            "tensor": lambda w: table.add_(1),
        }
        action, w, jitted = actions[effect], weight(Counting), jit(product)
        for _ in range(3):
            yield jitted(w), log, count, table, Counting.calls, vars(w).get("seen"), w.recipe.power
        yield capsys.readouterr().out, random.getstate() == state

    state = random.getstate()
    untraceable(story)()


def test_lean_code_does_not_share_the_first_wrappers_context():
    first, second, jitted = weight(), weight(), fastexec.jit(product, fastexec_native=False, strict=True)
    jitted(first)
    first.recipe.power = 3
    assert torch.equal(jitted(second), product(second))


def test_a_trace_keeps_no_wrapper_alive_and_leaves_the_profiler_on(jit):
    w, jitted = weight(), jit(product, strict=True)
    references = weakref.ref(w), weakref.ref(w.whole)
    with cProfile.Profile():
        profiler = sys.getprofile()
        jitted(w)
        assert sys.getprofile() is profiler
    del w
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_quantize_dynamic_names_the_line_that_is_fast():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated
        model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 2)))
    with pytest.warns(fastexec.FallbackWarning, match=r"quantize_\(model, .*Int8DynamicActivationInt8WeightConfig"):
        assert torch.equal(fastexec.jit(model, compile=True)(X), model(X))


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
@torch.no_grad()
def test_torchao_layers_are_one_kernel_each(config):
    torchao = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(64, 48))
    torchao.quantize_(model, getattr(torchao, config)())
    exact = fastexec.jit(model, strict=True)
    fast = fastexec.jit(model, compile=True, strict=True), torch.compile(model, backend="fastexec_compile")
    for length in (1, 2, 3, 4, 5, 6):
        x = torch.randn(1, length, 64)
        model[0].weight.qdata.numpy()[length] = length
        model[0].weight.scale = model[0].weight.scale * 1.1
        assert torch.equal(exact(x), model(x))
        for each in fast:
            torch.testing.assert_close(each(x), model(x))
    torch.testing.assert_close(fastexec.export(model, [(x[:, :2],), (x[:, :3],)], strict=True)(x), model(x))
    for listing in (fastexec.explain(each, source=True) for each in fast):
        assert "int8_linear(" in listing and "chain(" not in listing and "aten." not in listing
        assert "has no kernel" not in listing


def test_explain_says_when_a_quantized_weight_has_no_kernel(jit):
    jitted = jit(product)
    jitted(weight())
    assert "a quantized weight has no kernel here" in fastexec.explain(jitted)

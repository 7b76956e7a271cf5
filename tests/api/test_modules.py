"""A jitted module is the model itself, as far as anyone can tell."""

import copy
import functools
import gc
import inspect
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastexec

import thunder


def make():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU()).eval()


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.load_state_dict(make().state_dict(), assign=True),
        lambda module: module.load_state_dict(make().state_dict()),
        lambda module: module.add_module("2", nn.Tanh()),
        lambda module: module.add_module("0", nn.Linear(3, 3)),
        lambda module: module.add_module("3", nn.Tanh()),
        lambda module: module.get_submodule("0").register_parameter("bias", None),
        lambda module: module.get_submodule("1").running_var.mul_(4),
        lambda module: module.register_forward_hook(lambda module, args, output: output + 1),
        lambda module: module.train(),
    ],
)
@pytest.mark.parametrize("through_wrapper", [False, True])
@torch.no_grad()
def test_changes_show_in_the_next_call(jit, change, through_wrapper):
    model, x = make(), torch.randn(4, 3)
    jitted = jit(model)
    before = jitted(x)
    change(jitted if through_wrapper else model)
    twin = copy.deepcopy(model)
    assert_close(jitted(x), twin(x))
    assert_close(dict(jitted.state_dict()), dict(twin.state_dict()))
    assert not torch.equal(jitted(x), before)


@torch.no_grad()
def test_hooks_come_and_go(jit):
    model, x = make(), torch.randn(4, 3)
    jitted = jit(model)
    plain = jitted(x)
    for register in (model[2].register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda module, args, output: output + 1):
            assert_close(jitted(x), model(x))
        assert_close(jitted(x), plain)
    assert thunder.cache_misses(jitted) == 3


def test_an_optimizer_step_shows_without_recompiling(jit):
    model, x = nn.Linear(3, 3), torch.randn(4, 3)
    jitted = jit(model)
    optimizer = torch.optim.SGD(jitted.parameters(), lr=0.5)
    for _ in range(3):
        jitted(x).square().mean().backward()
        optimizer.step()
        assert_close(jitted(x), model(x))
    assert thunder.cache_misses(jitted) == 1


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)), saved_and_loaded])
@torch.no_grad()
def test_copies_are_independent_and_keep_their_options(jit, duplicate):
    model, x = make(), torch.randn(4, 3)
    jitted = jit(model, fastexec_recompile_limit=7)
    expected = jitted(x)
    twin = duplicate(jitted)
    model[0].weight.zero_()
    assert_close(twin(x), expected)
    assert thunder.compile_data(twin).executors_list[1] is thunder.compile_data(jitted).executors_list[1]
    assert thunder.compile_data(twin).compile_options == {"fastexec_recompile_limit": 7}


def test_inside_another_module_it_keeps_the_models_keys():
    plain, outer = nn.ModuleDict({"inner": make()}), nn.ModuleDict({"inner": fastexec.jit(make())})
    outer.load_state_dict(plain.state_dict())
    assert_close(dict(outer.state_dict()), dict(plain.state_dict()))
    assert [name for name, _ in outer.named_parameters()] == [name for name, _ in plain.named_parameters()]
    x = torch.randn(4, 3, dtype=torch.float64)
    assert_close(outer.double().train()["inner"](x), plain.double().train()["inner"](x))


def test_the_models_own_methods():
    class Policy(nn.Sequential):
        def train(self, mode=True):
            self.exploring = mode
            return super().train(mode)

        def width(self):
            return self[0].in_features

    model = Policy(nn.Linear(3, 2))
    jitted = fastexec.jit(model)
    assert jitted.eval() is jitted
    assert (model.exploring, jitted.training, jitted.width()) == (False, False, 3)


class Base(nn.Module):
    __slots__ = ("offset",)

    def __init_subclass__(cls):
        Base.registry = (*getattr(Base, "registry", ()), cls)

    def predict(self, x):
        return self(x) + self.offset


class Agent(Base):
    def __init__(self):
        super().__init__()
        self.layer, self.offset, self.predictions = nn.Linear(3, 3), 2, 0

    def forward(self, x, scale=1):
        return self.layer(x) * scale

    def predict(self, x):
        self.predictions += 1
        return super().predict(x).argmax(-1)

    def generate(self, x):
        assert list(inspect.signature(self.forward).parameters) == ["x", "scale"]
        return type(self).twice(self, x)

    def twice(self, x):
        return self.forward(self.forward(x))

    def features(self, x):
        return self.layer(x)

    def selves(self):
        return self.__class__(), type(self)(), copy.deepcopy(self), pickle.loads(pickle.dumps(self))

    def frozen(self):
        return self.requires_grad_(False)


@pytest.mark.filterwarnings("error::fastexec.FallbackWarning")
@torch.no_grad()
def test_other_methods_reach_the_jitted_forward():
    model, x = Agent(), torch.randn(4, 3)
    jitted = fastexec.jit(model, strict=True)
    for name in ("predict", "generate") * 2:
        assert_close(getattr(jitted, name)(x), getattr(model, name)(x))
    assert (thunder.cache_hits(jitted), thunder.cache_misses(jitted), model.predictions) == (5, 1, 4)
    assert [type(each) for each in jitted.selves()] == [Agent] * 4
    assert (jitted.frozen(), Base.registry) == (jitted, (Agent,))


@torch.no_grad()
def test_a_method_that_does_not_reach_the_jitted_forward_says_so_once():
    model, x = Agent(), torch.randn(4, 3)
    jitted = fastexec.jit(model)
    model.register_forward_hook(lambda module, args, output: output + 1)
    for name in ("features", "generate"):
        with pytest.warns(fastexec.FallbackWarning, match=f"{name}.. did not reach") as caught:
            for _ in range(2):
                assert_close(getattr(jitted, name)(x), getattr(model, name)(x))
        assert len(caught) == 1


@pytest.mark.parametrize(
    "outer", [functools.partial(fastexec.jit, strict=True), functools.partial(torch.compile, backend="eager")]
)
@torch.no_grad()
def test_other_methods_can_be_traced(outer):
    model, x = Agent(), torch.randn(4, 3)
    jitted = fastexec.jit(model)
    for function in (lambda x: jitted.twice(x), jitted.twice):
        assert_close(outer(function)(x), model.twice(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@torch.no_grad()
def test_a_jitted_method_is_copied_with_its_owner(duplicate):
    model, x = Agent(), torch.randn(4, 3)
    model.forward = fastexec.jit(model.forward, strict=True)
    expected, twin, alone = model(x), duplicate(model), duplicate(model.forward)
    model.layer.weight.zero_()
    assert_close((twin(x), twin(x), alone(x)), (expected,) * 3)
    assert (thunder.cache_hits(twin.forward), twin.forward.__self__) == (1, twin)
    assert_close(model(x), model.layer.bias.expand(4, 3))
    assert_close(torch.compile(twin, backend="eager")(x), expected)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_jitted_optimizer_step_with_a_scheduler(scheduler_first):
    def train(jit):
        weight = nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
        if not scheduler_first:
            step = optimizer.step = jit(optimizer.step)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        if scheduler_first:
            step = optimizer.step = jit(optimizer.step)
        for _ in range(10):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
            scheduler.step()
        assert_close(copy.deepcopy(optimizer).state_dict()["state"], optimizer.state_dict()["state"])
        return weight, step

    (got, step), (expected, _) = train(functools.partial(fastexec.jit, strict=True)), train(lambda step: step)
    assert torch.equal(got, expected)
    assert thunder.cache_hits(step) >= 4


def test_a_module_that_holds_its_own_jitted_method_is_freed(jit):
    model = Agent()
    model.fast = jit(model.features, strict=True)
    for rows in (1, 2, 2):
        model.fast(torch.ones(rows, 3))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("name", ["jitted.pickle", "jitted.pt"])
def test_files_of_the_first_release_load_and_run(name):
    """Each holds `relu` and a module of two layers, jitted on each executor."""
    path = Path(__file__).parent.with_name("data") / name
    functions, modules = (
        pickle.loads(path.read_bytes()) if name.endswith("pickle") else torch.load(path, weights_only=False)
    )
    x = torch.tensor([1.0, -2.0])
    assert [each(x).tolist() for each in functions] == [[1, 0]] * 2
    assert [each(x).tolist() for each in modules] == [[3, 0]] * 2
    executors = [fastexec.executor, fastexec.compile_executor] * 2
    for jitted, executor in zip((*functions, *modules), executors, strict=True):
        assert executor in thunder.compile_data(jitted).executors_list
        assert (thunder.compile_data(jitted).compile_options, thunder.cache_misses(jitted)) == (
            {"fastexec_strict": True},
            1,
        )


def test_loading_an_original_state_dict():
    model, other = make(), make()
    fastexec.jit(model).load_original_state_dict(other.state_dict())
    assert_close(dict(model.state_dict()), dict(other.state_dict()))


def test_dropping_it_frees_the_model_without_a_collection(jit):
    gc.disable()
    try:
        model = make()
        jitted, references = jit(model), [weakref.ref(each) for each in (model, model[0].weight)]
        for grad in (True, False):
            with torch.set_grad_enabled(grad):
                jitted(torch.randn(4, 3))
        del model, jitted
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_a_jitted_module_inside_torch_compile(jit):
    model, x = nn.Linear(3, 3).requires_grad_(False), torch.randn(4, 3)
    jitted = jit(model)
    jitted(x)
    assert_close(torch.compile(lambda x: jitted(x) + 1, backend="eager")(x), model(x) + 1)


def test_a_replaced_parameter_is_freed(jit):
    model = nn.Linear(3, 3)
    jitted, old = jit(model), weakref.ref(model.weight)
    jitted(torch.randn(4, 3))
    model.weight = nn.Parameter(torch.eye(3))
    assert old() is None

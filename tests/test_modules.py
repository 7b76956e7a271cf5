"""A jitted module is the model itself, as far as anyone can tell."""

import copy
import gc
import io
import pickle
import weakref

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

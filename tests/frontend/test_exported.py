"""Modules from torch.export trace, and keep refusing the inputs that their programs refuse."""

import pytest
import torch
from torch import nn
from torch.export import Dim, export, unflatten
from torch.testing import assert_close

import fastexec
from tests.python_harness import outcome

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
FORMS = {
    "module": lambda program: program.module(),
    "without guards": lambda program: program.module(check_guards=False),
    "decomposed": lambda program: program.run_decompositions().module(),
    "unflattened": unflatten,
}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU())
        self.offset = torch.ones(6)

    def forward(self, x, *, mask, power):
        hidden = self.body(x) * mask + self.offset
        with torch.no_grad():
            total = hidden.to(torch.float64).sum()
        return {"hidden": hidden.view(x.shape[0] * 2, 3) ** power, "total": [total]}


def inputs(rows, mask_rows=None, power=2):
    return (torch.randn(rows, 4),), {"mask": torch.rand(mask_rows or rows, 1), "power": power}


@pytest.mark.parametrize("form", FORMS)
def test_an_exported_module_runs_natively_for_the_sizes_that_it_allows(form):
    rows = Dim("rows", min=3, max=12)
    shapes = {"x": {0: rows}, "mask": {0: rows}, "power": None}
    module = FORMS[form](export(Network().eval(), *inputs(4), dynamic_shapes=shapes))
    jitted = fastexec.jit(module, compile=True, strict=True)
    with torch.no_grad():
        for args, kwargs in map(inputs, range(3, 13)):
            assert_close(jitted(*args, **kwargs), module(*args, **kwargs))
        report = str(fastexec.explain(jitted))
        assert "10 natively" in report and "entries: 2," in report
        for args, kwargs in (inputs(13), inputs(2), inputs(5, mask_rows=1), inputs(5, power=3)):
            expected = outcome(lambda args=args, kwargs=kwargs: module(*args, **kwargs))
            assert expected in (RuntimeError, AssertionError)
            with pytest.raises(expected):
                jitted(*args, **kwargs)


@pytest.mark.parametrize("form", ["module", "unflattened"])
def test_an_exported_module_trains(form):
    results, (args, kwargs) = [], inputs(4)
    for wrap in (lambda module: module, lambda module: fastexec.jit(module, strict=True)):
        torch.manual_seed(0)
        module = FORMS[form](export(Network(), args, kwargs))
        wrap(module)(*args, **kwargs)["hidden"].sum().backward()
        results.append(([each.grad for each in module.parameters()], list(module.buffers())))
    assert_close(*results, rtol=0, atol=0)


class Steered(nn.Module):
    def forward(self, x, count):
        with torch.autocast("cpu"):
            product = x @ x
        number = count.item()
        torch._check(number >= 0)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * number, product


@pytest.mark.parametrize("form", ["module", "unflattened"])
def test_branches_items_and_autocast_in_an_exported_module(form):
    module = FORMS[form](export(Steered(), (torch.ones(2, 2), torch.tensor(1))))
    jitted = fastexec.jit(module, strict=True)
    for sign, count in ((1, 2), (-1, 3), (1, 4)):
        args = torch.full((2, 2), sign * 0.5), torch.tensor(count)
        assert_close(jitted(*args), module(*args))
    with pytest.raises(RuntimeError):
        jitted(torch.ones(2, 2), torch.tensor(-1))


def test_an_edit_to_an_unflattened_graph_is_noticed():
    x = torch.randn(3)
    module = unflatten(export(nn.Sequential(nn.Tanh()), (x,)))
    jitted = fastexec.jit(module, strict=True)
    assert_close(jitted(x), x.tanh())
    (node,) = module.get_submodule("0").graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default)
    node.target = torch.ops.aten.neg.default
    assert_close((jitted(x), module(x)), (-x, -x))

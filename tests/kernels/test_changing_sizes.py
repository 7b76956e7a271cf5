"""One program for all lengths, from the rules of reductions, norms, moves and indexing."""

import pytest
import torch
import torch.nn.functional as F

from fastexec.codegen.program import program_of
from fastexec.graph.calls import layout_of
from fastexec.graph.nodes import Graph
from fastexec.graph.observer import Observer
from fastexec.graph.sizes import SizedRecorder

aten = torch.ops.aten
FUNCTIONS = {
    "totals": lambda x, w, i: (x.sum(1), x.mean((0, 1)), x.amax(1), x.norm(dim=1), (i > 0).all(), x.sum()),
    "lines": lambda x, w, i: (x.argmax(), x.max(1)[1], x.std(1), x.cumsum(1), x.logsumexp(1), x.topk(2, 1)[0]),
    "norms": lambda x, w, i: (x.softmax(1), x.log_softmax(-1), F.layer_norm(x, [5], w[0], w[1])),
    "joins": lambda x, w, i: (
        torch.cat([x, x[:, :1]], 1),
        torch.cat([-x[..., 2:], x[..., :2]], -1),
        torch.stack([i, i]),
    ),
    "moves": lambda x, w, i: (x.flip(1), x.roll(1, 1), x.roll(-1, 1), x.repeat(2, 2, 1)),
    "gathers": lambda x, w, i: (F.embedding(i, w), x[:, i[0] % 2], x.gather(2, i[..., None]), w.index_select(1, i[0])),
    "writes": lambda x, w, i: (x.scatter(2, i[..., None], 1.0), w.index_add(0, i[0], x[0]), w.index_put([i], x)),
    "losses": lambda x, w, i: (
        F.mse_loss(x, x * 2),
        F.cross_entropy(x[0], i[0]),
        aten.mse_loss_backward(w[0, 0], x, -x, 1),
    ),
    "gradients": lambda x, w, i: (
        aten.select_backward(x[:, 0], x.shape, 1, -1),
        aten.slice_backward(x[:, :-1], x.shape, 1, 0, -1, 1),
    ),
}


def operands(length):
    return torch.randn(2, length, 5), torch.randn(5, 5), torch.randint(5, (2, length))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_program_serves_other_lengths(name):
    recorder, fn = SizedRecorder(), FUNCTIONS[name]
    varying = {1: "length"}, None, {1: "length"}
    fakes = [recorder.add_input(each, "input", dims) for each, dims in zip(operands(7), varying, strict=True)]
    with recorder.fake_mode, Observer(recorder.memory, ()) as seen:
        results = fn(*fakes)
    inputs = [layout_of(proxy) for proxy, _ in recorder.inputs]
    graph = Graph(inputs, seen.nodes, [recorder.memory.value_of(each) for each in results])
    program = program_of(graph, exact=False, disk_cache=False)
    run = program.bind(lambda reason, _: pytest.fail(reason), single=False)[0]
    for length in (3, 7, 16, 41):
        args = operands(length)
        torch.testing.assert_close(run(*args), fn(*args))
        assert not program.dispatched

"""One trace serves all sizes also when a result needs a gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fastexec
from fastexec.thunder import link, links
from tests.training_harness import assert_native, compare, natively

import thunder

pytestmark = pytest.mark.filterwarnings("ignore:The 'symbolic values'")

LENGTHS = (5, 3, 8, 5, 13)
#: Sizes are symbols from the first call on, which spares the three traces for fixed sizes.
AT_ONCE = {"cache": "symbolic values", "strict": True}


@pytest.fixture
def recordings(monkeypatch):
    """The example of each link that is made."""
    examples, make = [], link.Link.__init__

    def noted(self, stage, example, *rest):
        make(self, stage, example, *rest)
        examples.append(example)

    monkeypatch.setattr(link.Link, "__init__", noted)
    return examples


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.layer(x))


def heads(h):
    return h.tanh().mean(1), h.shape[1] * 2, (h * h).flatten(0, 1)


def attend(h):
    return F.scaled_dot_product_attention(*[h.unflatten(-1, (2, 2)).transpose(1, 2)] * 3, is_causal=True)


MODELS = {
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    "convolution": lambda: Calling(lambda h: F.max_pool1d(F.conv1d(h.mT, torch.ones(2, 4, 3), padding=1), 2)),
    "sizes as numbers": lambda: Calling(lambda h: h.sum(1) / h.size(1) * h.size(1) ** -0.5 + h[:, h.size(1) - 2]),
    "nothing of that size is saved": lambda: Calling(lambda h: F.pad(h, (0, 0, 1, 2)).flatten(1).sum(1)),
    "variance": lambda: Calling(lambda h: h / h.std(1, keepdim=True) + h.var()),
    "several results": lambda: Calling(heads),
}


def loss_of(result):
    tensors = [each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, torch.Tensor)]
    return sum(each.square().mean() for each in tensors)


@pytest.mark.parametrize("name", MODELS)
def test_one_trace_and_one_recording_serve_all_sizes(name, recordings):
    if torch.__version__ < "2.10" and name in ("transformer", "convolution"):
        pytest.skip("torch fixes a size in them")

    def story(jit):
        model = MODELS[name]()
        jitted = jit(model, **AT_ONCE)
        for length in (6, 4, 9, 6, 13):
            x = torch.randn(length + 1, length, 4, requires_grad=True)
            result = jitted(x)
            yield result, torch.autograd.grad(loss_of(result), [x, *model.parameters()])

    def check(jitted, compiles):
        assert_native(jitted)
        assert thunder.cache_misses(jitted) == 1

    compare(story, check)
    assert len({each.sizes for each in recordings}) == 1
    assert not any(each.is_fixed for each in recordings)


def test_sizes_vary_from_the_second_on(jit):
    model = nn.Linear(2, 2)
    jitted = jit(model, strict=True)
    for size in range(2, 9):
        x = torch.randn(size, 2, requires_grad=True) * 2
        assert_close(*(torch.autograd.grad(each(x).square().mean(), model.weight) for each in (jitted, model)))
    assert thunder.cache_misses(jitted) == 2
    assert_native(jitted)


def test_what_only_symbols_leave_to_autograd_gets_fixed_sizes(jit):
    def step(x):
        (torch.lerp(x.sin(), x, 1 / len(x)) * x).sum().backward()

    jitted = jit(step, strict=True)
    for size in range(2, 7):
        x, twin = (torch.ones(size, requires_grad=True) for _ in range(2))
        jitted(x), step(twin)
        assert_close(x.grad, twin.grad)
        assert_native(jitted)


LOSSES = {
    "expanded": lambda y: y.sum(),
    "transposed": lambda y: (y.mT @ torch.ones(y.shape[1], 3)).sin().sum(),
    "with gaps": lambda y: torch.cat([y, torch.ones(2, 3, 4)], 1).sin().sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_new_layout_of_the_gradient_comes_at_another_size(name, recordings):
    @natively
    def story(jit):
        model = Calling(torch.sin)
        jitted = jit(model, **AT_ONCE)
        waiting = [jitted(torch.randn(2, length, 4)) for length in LENGTHS]
        for result in reversed(waiting):
            yield torch.autograd.grad(LOSSES[name](result), model.parameters())

    story()
    assert [each.sizes for each in recordings if 13 in each.sizes] == [recordings[1].sizes] * 2
    assert len(recordings) == 4  # on each executor: the first call, and the first backward pass


@pytest.mark.parametrize(
    "function", [torch.tanh, lambda h: F.layer_norm(h, (4,)), lambda h: h.var(1)], ids=["tanh", "norm", "var"]
)
def test_a_gradient_penalty(jit, function):
    model = Calling(function)
    jitted = jit(model, **AT_ONCE)
    jitted(torch.randn(2, 7, 4, requires_grad=True))

    def gradients(run, x):
        (slope,) = torch.autograd.grad(run(x).sin().sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.mT.sin().sum(), model.layer.weight)

    for length in LENGTHS[:3]:
        x = torch.randn(2, length, 4, requires_grad=True)
        assert_close(gradients(jitted, x), gradients(model, x), rtol=1e-3, atol=1e-4)
    assert thunder.cache_misses(jitted) == 1
    assert_native(jitted)


def test_a_backward_pass_is_recorded_under_the_settings_of_its_forward_pass(jit):
    model = Calling(attend)
    jitted = jit(model, **AT_ONCE)
    with sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu"):
        jitted(torch.randn(2, 7, 4))
        results = jitted(x := torch.randn(2, 5, 4)), model(x)
    assert_close(*(torch.autograd.grad(each.sum(), model.layer.weight) for each in results), rtol=0.05, atol=0.05)
    assert torch.backends.cuda.flash_sdp_enabled()
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="its derivative of softshrink takes any size")
def test_recording_again_for_each_size_stops(monkeypatch, recordings):
    monkeypatch.setattr(links, "MOST_RECORDINGS", 3)
    model = Calling(lambda h: F.softshrink(h, 0.1))  # torch has its derivative only for fixed sizes
    jitted = fastexec.jit(model, compile=True, cache="symbolic values")
    with pytest.warns(fastexec.SlowPathWarning, match="recorded again"):
        for size in range(3, 9):
            x = torch.randn(size, 4)
            assert_close(*(torch.autograd.grad(each(x).square().sum(), model.layer.weight) for each in (jitted, model)))
    assert len(recordings) <= 3


@pytest.mark.parametrize("backend", ["fastexec", "fastexec_compile"])
def test_a_backend_trains_on_changing_lengths(backend, recordings):
    torch.compiler.reset()
    model = Calling(lambda h: attend(h).mean(2))
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for length in LENGTHS:
        results = compiled(x := torch.randn(2, length, 4)), model(x)
        assert "Fastexec" in results[0].grad_fn.name()
        assert_close(*(torch.autograd.grad(each.square().sum(), model.layer.weight) for each in results))
    assert len(recordings) == 1


SQUARES = {
    "whole": lambda x: x,
    "transposed": torch.t,
    "cut": lambda x: x[3:, 3:],
    "strided": lambda x: x[2::3, 2::3],
}
FACTORING = {
    "det": torch.linalg.det,
    "slogdet": lambda a: torch.linalg.slogdet(a).logabsdet,
    "solve": lambda a: torch.linalg.solve(a, a.new_ones(a.shape[0])).sum(),
}


@pytest.mark.parametrize("square", SQUARES)
@pytest.mark.parametrize("function", FACTORING)
def test_the_gradient_through_a_factorization_is_not_transposed(square, function):
    """torch factors the transpose of a contiguous matrix, which one of a computed size is without showing it."""

    def step(x):
        matrix = SQUARES[square](x) * 0.5
        return torch.autograd.grad(FACTORING[function](matrix), x)

    def story(jit):
        jitted = jit(step)
        for size in (8, 11, 14):
            yield jitted((torch.eye(size) * 2 + torch.rand(size, size) / 4).requires_grad_())

    compare(story, lambda jitted, compiles: compiles and assert_native(jitted))

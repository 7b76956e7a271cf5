"""torch's own Python code is traced without a fallback, in training and in inference."""

import functools

import numpy as np
import pytest
import torch
import torch.distributions as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from tests.python_harness import compare, traced, untraceable


def floats(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


def with_labels():
    return torch.randn(3, 4), torch.randint(4, (3,))


def encoder_layer():
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.named = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Tanh())})
        self.scales = nn.ParameterList(torch.randn(4) for _ in range(2))
        self.shifts = nn.ParameterDict({"a": torch.randn(4)})

    def forward(self, x):
        for layer in (*self.layers[1:], self.layers[-1], *reversed(self.layers), self.named["b"][:2]):
            x = layer(x)
        for name, module in self.named.items():
            x = module(x) + (self.shifts[name] if name in self.shifts else 0)  # noqa: SIM401
        for index, scale in enumerate(self.scales):
            x = x * scale + self.scales[index]
        size = sum(each.square().sum() for each in self.parameters())
        return nn.Softmax(dim=-1)(x.to(next(self.parameters()).dtype)) + size / len(list(self.modules()))


ZOO = {
    "rnn": (lambda: nn.RNN(4, 3), floats((2, 3, 4))),
    "lstm": (lambda: nn.LSTM(4, 3, num_layers=2, bidirectional=True, batch_first=True), floats((2, 2, 4))),
    "gru": (lambda: nn.GRU(4, 3), floats((2, 3, 4), (1, 3, 3))),
    "lstm_cell": (lambda: nn.LSTMCell(4, 3), floats((2, 4))),
    "gru_cell": (lambda: nn.GRUCell(4, 3), floats((2, 4))),
    "attention": (lambda: nn.MultiheadAttention(4, 2, batch_first=True), lambda: [torch.randn(2, 3, 4)] * 3),
    "cross_attention": (lambda: nn.MultiheadAttention(4, 2, kdim=3, vdim=3), floats((2, 1, 4), (3, 1, 3), (3, 1, 3))),
    "encoder": (lambda: nn.TransformerEncoder(encoder_layer(), 1), floats((2, 3, 4))),
    "decoder_layer": (lambda: nn.TransformerDecoderLayer(4, 2, 8), floats((2, 1, 4), (3, 1, 4))),
    "convolutions": (
        lambda: nn.Sequential(
            *(nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.MaxPool2d(2)),
            *(nn.ConvTranspose2d(4, 4, 2), nn.Upsample(scale_factor=2), nn.PixelShuffle(2), nn.Dropout2d(0.3)),
            *(nn.AdaptiveAvgPool2d(2), nn.ZeroPad2d(1), nn.Flatten(), nn.Unflatten(1, (2, -1))),
        ),
        floats((2, 2, 4, 4)),
    ),
    "norms": (
        lambda: nn.Sequential(
            *(nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, track_running_stats=True), nn.LayerNorm(3), nn.RMSNorm(3)),
            *(nn.LocalResponseNorm(2), nn.PReLU(), nn.GELU(), nn.SiLU(inplace=True), nn.Dropout(), nn.GLU(1)),
        ),
        floats((2, 4, 3)),
    ),
    "cumulative_batch_norm": (lambda: nn.BatchNorm1d(4, momentum=None), floats((3, 4))),
    "embedding": (lambda: nn.Embedding(5, 3, padding_idx=0), lambda: [torch.randint(5, (2, 3))]),
    "embedding_bag": (lambda: nn.EmbeddingBag(5, 3), lambda: [torch.randint(5, (2, 3))]),
    "cross_entropy": (lambda: nn.CrossEntropyLoss(torch.rand(4), label_smoothing=0.1), with_labels),
    "mse": (nn.MSELoss, floats((3, 4), (3, 4))),
    "logits": (nn.BCEWithLogitsLoss, floats((3, 4), (3, 4))),
    "triplet": (nn.TripletMarginLoss, floats((3, 4), (3, 4), (3, 4))),
    "weight_norm": (lambda: parametrizations.weight_norm(nn.Linear(4, 3)), floats((2, 4))),
    "weight_norm_hook": (lambda: nn.utils.weight_norm(nn.Linear(4, 3)), floats((2, 4))),
    "spectral_norm": (lambda: parametrizations.spectral_norm(nn.Linear(4, 3)), floats((2, 4))),
    "spectral_norm_hook": (lambda: nn.utils.spectral_norm(nn.Linear(4, 3)), floats((2, 4))),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(3, 3)), floats((2, 3))),
    "containers": (Containers, floats((2, 4))),
}


def first_tensor(result):
    return result if isinstance(result, torch.Tensor) else result[0]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::fastexec.FallbackWarning")
@pytest.mark.parametrize("name", ZOO)
def test_module(name):
    make_module, make_inputs = ZOO[name]

    def story(jit):
        module = make_module()
        jitted = jit(module)
        for _ in range(2):
            yield (result := jitted(*make_inputs()))
            if first_tensor(result).requires_grad:
                first_tensor(result).square().sum().backward()
            yield [each.grad for each in module.parameters()], dict(module.state_dict())
        module.eval()
        with torch.no_grad():
            results = [jitted(*make_inputs()) for _ in range(2)]
        yield results

    # Older versions have no fake kernels for the fused operators that these two use in inference.
    compare(story, strict=name not in ("attention", "encoder") or torch.__version__ >= "2.13")


FUNCTIONS = {
    "einsum": lambda x: torch.einsum("ij,kj->ik", x, x) + torch.einsum(x, [0, 1], x, [2, 1]),
    "wrappers": lambda x: (x.norm(dim=0), x.split(2, 1), torch.cdist(x, x), torch.tensordot(x, x), 2**x, 1 / x, 1 - x),
    "grids": lambda x: (torch.meshgrid(x[0], x[1], indexing="ij"), torch.broadcast_tensors(x, x[0]), x.max(1)),
    "functional": lambda x: (F.normalize(x), F.pad(x, (1, 1)), F.one_hot(x.argmax(1), 4), F.gumbel_softmax(x)),
    "shapes": lambda x: (x.view(*x.shape[:-1], 2, -1), (1,) + x.shape, x.shape + (1,), x.shape.numel()),  # noqa: RUF005
    "limits": lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min).to(torch.device("cpu"), torch.float64),
    "rows": lambda x: torch.stack([row * index for index, row in enumerate(x)]) + sum(x),
    "normal": lambda x: (d := dist.Normal(x, x.exp(), validate_args=False)).log_prob(d.rsample()) + d.entropy(),
    "validated_normal": lambda x: dist.Normal(x, x.exp()).log_prob(x * 2),
    "categorical": lambda x: (d := dist.Categorical(logits=x)).log_prob(d.sample()) + d.entropy(),
    "kl": lambda x: dist.kl_divergence(dist.Normal(x, 1.0), dist.Normal(0.0, x.exp())),
    "squashed": lambda x: dist.TransformedDistribution(
        dist.Independent(dist.Normal(x, 1.0), 1), [dist.AffineTransform(0.0, 2.0)]
    ).log_prob(x),
    "multivariate": lambda x: dist.MultivariateNormal(x, scale_tril=torch.eye(4)).rsample(),
    "no_grad": torch.no_grad()(lambda x: x * 2),
    "inference_mode": torch.inference_mode()(lambda x: x * 2),
    "autocast": torch.autocast("cpu", dtype=torch.bfloat16)(lambda x: x @ x.T),
    "partial": functools.partial(F.softmax, dim=0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    def story(jit):
        jitted = jit(FUNCTIONS[name])
        for requires_grad in (False, False, True):
            yield jitted(torch.randn(3, 4, requires_grad=requires_grad))

    compare(story, strict=True)


@traced
def test_invalid_parameters_of_a_distribution_raise(jit):
    f = jit(lambda scale: dist.Normal(0.0, scale).sample())
    yield f(torch.ones(2))
    with pytest.raises(ValueError, match=r"Expected .*parameter"):
        f(-torch.ones(2))


@traced
def test_recurrent_module_gets_new_weights(jit):
    module, x = nn.GRU(4, 2), torch.ones(2, 1, 4)
    jitted = jit(module)
    yield jitted(x)
    module.load_state_dict({name: each * 2 for name, each in module.state_dict().items()}, assign=True)
    yield jitted(x), jitted(x)


@traced
def test_default_device_block(jit):
    @jit
    def f(x):
        with torch.device("meta"):
            inside = torch.ones(2)
        return inside, torch.ones(2) + x

    yield f(torch.ones(2)), f(torch.zeros(2))


@traced
def test_numpy_and_generators(jit):
    f = jit(lambda x, a, k, g: x * k + torch.from_numpy(a) * np.sqrt(a.shape[0]) + torch.rand(2, generator=g))
    generator = torch.Generator().manual_seed(1)
    for k in (np.float32(2), np.float32(3), np.float64(3), np.int64(3)):
        yield f(torch.ones(2), np.full(2, k), k, generator)
    g = jit(lambda a: torch.as_tensor(a) * (2 if a.dtype == np.float32 else 3))
    yield g(np.ones(2, np.float32)), g(np.ones(2))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, settings):
        ctx.factor = settings.factor
        return x * ctx.factor

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor * 10, None


class Square(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * 7


class Settings:
    factor = 2


@traced
def test_autograd_functions_in_both_styles(jit):
    settings = Settings()
    f = jit(lambda x: Square.apply(Scale.apply(x, settings)).sum())
    for settings.factor in (2, 2, 3):
        x = torch.randn(3, requires_grad=True)
        yield (y := f(x)), torch.autograd.grad(y, x)


@untraceable
def test_autograd_function_reads_what_the_call_wrote(jit):
    settings = Settings()

    @jit
    def f(x, factor):
        settings.factor = factor
        return Scale.apply(x, settings)

    yield f(torch.ones(2), 3), f(torch.ones(2), 4), f(torch.ones(2), 3)


@untraceable
def test_autograd_function_changes_a_list_of_the_call(jit):
    class Note(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, notes):
            notes.append(1)
            return x + 1

    yield jit(lambda x: Note.apply(x, notes := []) * len(notes))(torch.ones(2))


@pytest.mark.parametrize("name", ["Bert", "GPT2"])
def test_transformers(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}

    def story(jit):
        model = jit(getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**sizes)).eval())
        for _ in range(2):
            yield model(torch.randint(16, (1, 5))).last_hidden_state

    compare(story, strict=True)

"""Models that must need no torch. An ExportWarning is an error in these tests."""

import itertools

import pytest
import safetensors.numpy
import torch
from torch import nn
from torch.nn import functional as F

import fastexec
from tests.export.helpers import exported_like_eager
from tests.kernels.test_int8 import dynamic, weight_only


def in_evaluation(*layers):
    model = nn.Sequential(*layers).eval()
    for each in model.modules():
        if isinstance(each, nn.modules.batchnorm._BatchNorm):
            for tensor in (each.running_mean, each.running_var, *each.parameters()):
                tensor.data.uniform_(0.5, 1.5)
    return model


def tensors_in_file(program, folder):
    program.save(folder / "file")
    tensors = safetensors.numpy.load_file(folder / "file")
    return {name: each for name, each in tensors.items() if not name.startswith("fastexec.")}


def test_a_convolutional_policy_at_sizes_that_jit_leaves_to_aten(tmp_path):
    model = in_evaluation(
        *(nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU6(inplace=True)),
        *(nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.BatchNorm2d(64, affine=False), nn.Hardswish()),
        *(nn.Conv2d(64, 64, 3), nn.SiLU(), nn.BatchNorm2d(64), nn.GroupNorm(4, 64), nn.MaxPool2d(2)),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(256, 6), nn.Softmax(-1)),
    )
    images = [(torch.randn(count, 3, 56, 56),) for count in (1, 2, 3)]
    program = exported_like_eager(model, images[:2], images[2:], threads=2)
    statistics = [name for name in tensors_in_file(program, tmp_path) if "running_mean" in name]
    assert len(statistics) == 1  # the other two are folded into their convolutions


@pytest.mark.parametrize("layer", [weight_only, dynamic])
def test_int8_weights_stay_int8(layer, tmp_path):
    weight, scales, bias = torch.randint(-128, 128, (24, 64), dtype=torch.int8), torch.rand(24, 1) / 99, torch.randn(24)
    inputs = [(torch.randn(1, length, 64),) for length in (2, 3, 9)]
    program = exported_like_eager(lambda x: layer(x, weight, scales, bias), inputs[:2], inputs[2:])
    assert max(tensors_in_file(program, tmp_path).values(), key=lambda each: each.size).dtype == "int8"


def test_large_products_and_attention():
    layer = nn.TransformerEncoderLayer(16, 2, 700, batch_first=True).eval()
    exported_like_eager(layer, [(torch.randn(1, 2100, 16),)], atol=1e-4)
    exported_like_eager(nn.Linear(1024, 1024), [(torch.randn(600, 1024),)], atol=1e-4, threads=2)


@pytest.mark.one_version
def test_bert_with_and_without_padding(tmp_path):
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=99, hidden_size=32, intermediate_size=48, num_attention_heads=4, num_hidden_layers=1)
    model = BertModel(config).eval()

    def batch(rows, length, padding=0):
        mask = torch.ones(rows, length, dtype=torch.long)
        mask[-1, length - padding :] = 0
        return torch.randint(99, (rows, length)), mask

    program = exported_like_eager(model, [batch(1, 5), batch(2, 9)], [batch(1, 1), batch(3, 20, 4), batch(1, 7, 2)])
    stored = sum(each.nbytes for each in tensors_in_file(program, tmp_path).values())
    assert stored < 1.2 * sum(each.nbytes for each in model.parameters())  # once, for all variants


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it fixes the size of an LSTM's batch")
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(layer):
    exported_like_eager(layer(3, 5, 2), [(torch.randn(4, 1, 3),), (torch.randn(4, 3, 3),)], [(torch.randn(4, 6, 3),)])


def test_what_depends_on_weights_alone_is_folded(tmp_path):
    layer, table = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)), torch.randn(6, 6)

    def fn(x):
        mixed = torch.linalg.matrix_exp(table / 8)  # which has no kernel
        mixed.mul_(2)
        changed = table + 1
        before = x @ changed
        changed.add_(1)  # after it was read
        return layer(x) @ mixed + before + x @ changed

    exported_like_eager(fn, [(torch.randn(2, 6),)])
    program = exported_like_eager(layer, [(torch.randn(2, 6),)])
    assert sorted(each.size for each in tensors_in_file(program, tmp_path).values()) == [6, 36]


def test_a_view_of_a_larger_tensor_brings_only_its_own_elements(tmp_path):
    private = torch.full((4, 4), 7.0)
    column = private[:, 1].fill_(1)
    program = exported_like_eager(lambda x: x + column, [(torch.ones(4),)])
    assert all(7 not in each for each in tensors_in_file(program, tmp_path).values())


@pytest.mark.parametrize(("taps", "stride"), [(2, 2), (3, 2), (4, 2), (5, 3), (3, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # the second has no kernel, and is rewritten
def test_transposed_convolutions(taps, stride, dtype):
    torch.set_default_dtype(dtype)
    for padding, extra in itertools.product((0, 1, 2), {0, stride - 1}):
        layer = nn.ConvTranspose2d(4, 6, (taps, 2), (stride, 1), (padding, 0), (extra, 0), groups=1 + padding % 2)
        exported_like_eager(layer, [(torch.randn(2, 4, 5, 3),)])
    calls = [(torch.randn(1, 2, length),) for length in (4, 6, 3, 11)]
    exported_like_eager(nn.ConvTranspose1d(2, 3, taps, stride, bias=False), calls[:2], calls[2:])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.pad(x, (2, 1, 0, 3), mode="reflect"),
        lambda x: F.pad(x[0], (2, 3), mode="replicate"),
        lambda x: F.interpolate(x, scale_factor=(2, 3)),
        lambda x: F.interpolate(x, (7, 4)),
        lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        lambda x: F.interpolate(x, (9, 3), mode="bilinear", align_corners=True),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.pad(x, (1, 2, 1, 1), mode="circular"),
        lambda x: F.adaptive_max_pool2d(x, (1, 3), return_indices=True),
        lambda x: F.one_hot(x.argmax(-1), 7),
        lambda x: x.flatten(1).topk(20).values,
    ],
)
def test_neighbours_of_convolutions(fn):
    calls = [(torch.randn(count, 8, 5, 6).round(decimals=1),) for count in (2, 3, 1, 4)]
    exported_like_eager(fn, calls[:2], calls[2:])
    exported_like_eager(fn, [(calls[0][0].double(),)])  # for which fewer kernels exist


@pytest.mark.one_version
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_decoder_keeps_its_cache():
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    config = LlamaConfig(
        vocab_size=99, hidden_size=32, intermediate_size=48, num_attention_heads=2, num_hidden_layers=1
    )
    model, cache = LlamaForCausalLM(config).eval(), StaticCache(config=config, max_cache_len=16)

    @torch.no_grad()
    def step(tokens):
        return model(tokens, past_key_values=cache).logits

    step(torch.tensor([[1]]))  # which allocates the cache
    program = fastexec.export(step, [(torch.tensor([[3]]),), (torch.tensor([[3, 4]]),)])
    for tokens in ([[5, 6, 7]], [[8]], [[9]]):
        torch.testing.assert_close(program(torch.tensor(tokens)), step(torch.tensor(tokens)))


def test_a_jitted_module_can_be_exported():
    model, x = nn.Linear(2, 2), torch.ones(2)
    torch.testing.assert_close(fastexec.export(fastexec.jit(model), [(x,)])(x), model(x))

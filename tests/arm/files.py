"""Files that are exported here, and run from C on Arm. `make arm` runs these tests."""

import subprocess

import pytest
import torch
from torch import nn

import fastexec
from fastexec.standalone import native
from tests.arm.emulator import FOLDER, QEMU
from tests.export import version_1
from tests.kernels.test_int8 import dynamic
from tests.processes import ROOT


def assert_runs_like(path, inputs, expected, threads=1):
    given = b""
    for each in inputs:
        dtype = native.DTYPES.index(str(each.dtype).removeprefix("torch."))
        given += native.TENSORS[each.ndim].pack(0, dtype, each.ndim, *each.shape).ljust(native.TENSOR_BYTES, b"\0")
        given += each.numpy().tobytes()
    done = subprocess.run([*QEMU, FOLDER / "run_file", path, str(threads)], input=given, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    parts = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8).split([each.nbytes for each in expected])
    actual = [part.clone().view(like.dtype).view(like.shape) for part, like in zip(parts, expected, strict=True)]
    torch.testing.assert_close(actual, list(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("inputs", version_1.CALLS)
@torch.no_grad()
def test_a_file_of_the_first_version(inputs):
    assert_runs_like(ROOT / "tests/data/version_1.fastexec", inputs, version_1.Model()(*inputs))


@pytest.mark.parametrize("threads", [1, 2])
@torch.no_grad()
def test_convolutions_attention_and_int8(threads, tmp_path):
    layers = [nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.MaxPool2d(2)]
    image = nn.Sequential(*layers, nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 64, 1)).eval()
    encoder = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    weight, scales = torch.randint(-128, 128, (70, 100), dtype=torch.int8), torch.rand(70, 1) / 100

    def model(pixels, rows):
        return encoder(image(pixels).flatten(2).transpose(1, 2)), dynamic(rows, weight, scales)

    inputs = torch.randn(1, 3, 50, 50), torch.randn(9, 100)
    fastexec.export(model, [inputs], strict=True).save(tmp_path / "model")
    assert_runs_like(tmp_path / "model", inputs, model(*inputs), threads)

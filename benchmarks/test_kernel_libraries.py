"""Our kernels and vector layer against the libraries that could take their place."""

import ctypes
import ctypes.util
import functools
import json
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.mkldnn import to_mkldnn

import fastexec
from fastexec.compat import torch_abi
from fastexec.runtime import build, library

#: The side of the image, and the arguments of Conv2d.
CONVOLUTIONS = {
    "3 x 3, 64 channels": (56, 64, 64, 3, 1, 1),
    "3 x 3, 512 channels": (7, 512, 512, 3, 1, 1),
    "3 x 3, stride 2": (28, 128, 256, 3, 2, 1),
    "3 x 3, dilation 12": (33, 256, 128, 3, 1, 12, 12),
    "pointwise": (14, 96, 576, 1),
    "depthwise": (56, 144, 144, 3, 1, 1, 1, 144),
    "patches of 16 x 16": (224, 3, 768, 16, 16),
}


def on_xnnpack(layer, image):
    """A call of Debian 12's libxnnpack0, or None. Later versions, which have caches, take other arguments."""
    path = ctypes.util.find_library("XNNPACK")
    xnnpack = path and ctypes.CDLL(path)
    if not xnnpack or hasattr(xnnpack, "xnn_create_weights_cache") or xnnpack.xnn_initialize(None):
        return None
    out, operator, size, address = layer(image), ctypes.c_void_p(), ctypes.c_size_t, ctypes.c_void_p
    window = *layer.padding, *layer.padding, *layer.kernel_size, *layer.stride, *layer.dilation, layer.groups
    channels = layer.weight.shape[1], layer.out_channels // layer.groups, layer.in_channels, layer.out_channels
    weights = [address(each.data_ptr()) for each in (layer.weight, layer.bias)]
    bounds = map(ctypes.c_float, (-torch.inf, torch.inf))
    create, setup = xnnpack.xnn_create_convolution2d_nhwc_f32, xnnpack.xnn_setup_convolution2d_nhwc_f32
    assert create(*window, *map(size, channels), *weights, *bounds, 0, ctypes.byref(operator)) == 0
    assert (
        setup(operator, *map(size, (1, *image.shape[2:])), address(image.data_ptr()), address(out.data_ptr()), None)
        == 0
    )
    out.zero_()

    def run():
        assert xnnpack.xnn_run_operator(operator, None) == 0
        return out

    return run


@pytest.mark.parametrize("name", CONVOLUTIONS)
@torch.no_grad()
def test_convolution(race, name):
    """Each has the image in the layout that it likes best, but for the export, which must reorder it twice."""
    side, channels, *settings = CONVOLUTIONS[name]
    layer, planar = nn.Conv2d(channels, *settings).eval(), torch.randn(1, channels, side, side)
    expected, image = layer(planar), planar.contiguous(memory_format=torch.channels_last)
    calls = {"oneDNN, packed once": functools.partial(to_mkldnn(layer), planar.to_mkldnn())}
    calls["exported"] = functools.partial(fastexec.export(layer, [(planar,)]), planar)
    layer = layer.to(memory_format=torch.channels_last)
    calls["oneDNN"] = functools.partial(layer, image)
    calls["jit"] = functools.partial(fastexec.jit(layer, compile=True, strict=True), image)
    if peer := on_xnnpack(layer, image):
        calls["XNNPACK, packed once"] = peer
    for call in calls.values():
        torch.testing.assert_close(call().to_dense(), expected, rtol=1e-4, atol=1e-4)
    race(f"one convolution/{name}", calls, rounds=10)


@pytest.mark.parametrize("rows", [1, 6, 40])
@torch.no_grad()
def test_int8_product(race, rows):
    """FBGEMM also quantizes, to 7 bits so that it cannot saturate. The others are given the same integers."""
    x, weight = torch.randn(rows, 384), torch.randint(-127, 128, (1536, 384), dtype=torch.int8)
    whole = (20 * x).round().to(torch.int8)

    def product(whole):
        return torch._int_mm(whole, weight.t()).float()

    routes = {"torch._int_mm": product, "jit": fastexec.jit(product, compile=True, strict=True)}
    routes["exported"] = fastexec.export(product, [(whole,)], strict=True)
    calls = {name: functools.partial(route, whole) for name, route in routes.items()}
    assert all(torch.equal(call(), product(whole)) for call in calls.values())
    if "fbgemm" in torch.backends.quantized.supported_engines:
        packed = torch.ops.quantized.linear_prepack(
            torch.quantize_per_tensor(weight.float(), 1.0, 0, torch.qint8), None
        )
        calls["FBGEMM, packed once"] = functools.partial(torch.ops.quantized.linear_dynamic, x, packed, True)
    race(f"an int8 product with 1,536 x 384 weights/{rows} rows", calls, rounds=10)


@pytest.mark.skipif(library.instruction_set() == "portable", reason="SLEEF is called by its names for x86")
def test_vector_layer(record, tmp_path):
    """SLEEF is torch's copy. Highway and xsimd take part if their headers are installed, or named in CPATH."""
    kernels, (compiling, linking) = build.kernels(library.instruction_set()), torch_abi.build_flags()
    flags = "-O2", "-ffp-contract=off", "-march=native", "-w", *kernels.flags, f"-I{kernels.folder}", *compiling
    source, program = Path(__file__).with_name("vector_libraries.cpp"), tmp_path / "program"
    paths = [f"-Wl,-rpath,{each[2:]}" for each in linking if each.startswith("-L")]
    subprocess.run(["c++", *flags, source, "-Wl,--as-needed", *linking, *paths, "-o", program], check=True)

    def measure():
        rows = defaultdict(dict)
        for figure in map(json.loads, subprocess.check_output([program], text=True).splitlines()):
            rows[figure["loop"]] |= {f"{figure['library']}, {unit}": figure[unit] for unit in ("ns", "ulp")}
        return rows

    record("1,024 floats/*", "", measure)

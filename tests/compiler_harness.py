"""Builds regions from text, and runs them beside eager."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
import torch.nn.functional as F

from fastexec.compiler import Region, compile_region
from fastexec.source import define

DECLINED = object()


def region_of(parameters, *lines, bumps=(), **bindings):
    source = f"def region({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    function = define("region", source, {"torch": torch, "F": F, "aten": torch.ops.aten, **bindings})
    return Region(function, f"{source}# {bindings}", (), bumps)


def decline(*inputs):
    return DECLINED


def is_one_native_call(compiled):
    return "run_0" in compiled.source and "def " not in compiled.source


def is_linked(compiled):
    return "def call(" not in compiled.source


def assert_equals_eager(region, inputs, *, native=True, **tolerances):
    """Compile `region`, compare its outputs and mutations with eager's, and return it."""
    compiled = compile_region(region, inputs, native=native, disk_cache=False)
    assert is_linked(compiled) == native
    run = compiled.bind(decline)
    for _ in range(2):
        copies = [
            tensor.clone() if position in dict(region.bumps) else tensor for position, tensor in enumerate(inputs)
        ]
        with torch.no_grad():
            expected = region.function(*copies)
        actual = run(*inputs)
        assert type(actual) is tuple
        torch.testing.assert_close(actual, expected, check_stride=True, equal_nan=True, **tolerances)
        torch.testing.assert_close(list(inputs), copies, equal_nan=True, **tolerances)
        storages = [tensor.untyped_storage().data_ptr() for tensor in actual if tensor.numel()]
        assert len(set(storages)) == len(storages)
        assert set(storages).isdisjoint(tensor.untyped_storage().data_ptr() for tensor in inputs)
    return compiled


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def start_python(script, **environment):
    """Start a process that runs `script` with this module's names, and torch's present thread count."""
    setup = f"import sys\nfrom tests.compiler_harness import *\ntorch.set_num_threads({torch.get_num_threads()})\n"
    return subprocess.Popen(
        [sys.executable, "-c", setup + textwrap.dedent(script)],
        cwd=Path(__file__).parents[1],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    assert "fastexec:" not in errors
    return output.strip()

"""A compiled region as plain data, which is what the disk cache holds, and its way back to a callable."""

import base64
import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import torch

from fastexec.compat import inductor_runtime
from fastexec.compiler import extension, kernels, toolchain
from fastexec.compiler.checked import Body, bind_in_python, with_fresh_outputs
from fastexec.compiler.region import CompileError, Spec, summarize
from fastexec.compiler.settings import PINNED
from fastexec.source import define

#: The globals of the statements that stay in Python, under the names that Inductor's wrappers use.
STATEMENT_GLOBALS: dict[str, Any] = {
    "aten": torch.ops.aten,
    "device": torch.device,
    "float": float,
    "inf": math.inf,
    "math": math,
    "nan": math.nan,
    "torch": torch,
    **inductor_runtime.WRAPPER_HELPERS,
}


class Result(TypedDict):
    """A tensor that a native function fills."""

    spec: list[Any]
    offset: int
    bytes: int  # of its storage


class Run(TypedDict):
    """A native function."""

    symbol: str
    arguments: int
    constants: list[str]
    results: list[Result]
    workspace: int
    keep_workspace: bool
    release_gil: bool


class Linked(TypedDict):
    """The linker's code."""

    cpp: str | None
    runs: list[Run]
    python: str | None  # None if the region is its only run


class Unlinked(TypedDict):
    """Inductor's own wrapper."""

    source: str
    arguments: list[int | str]  # for each of its inputs: a position in the region's, or the name of a constant
    order: list[int]  # for each output of the region: a position in the wrapper's


class Program(TypedDict):
    """All that is needed to run a region, in types that JSON has."""

    outputs: list[list[Any]]
    bumps: list[tuple[int, int]]
    constants: dict[str, tuple[list[Any], str]]
    linked: NotRequired[Linked]
    unlinked: NotRequired[Unlinked]


@dataclass(frozen=True)
class Loaded:
    """A region that is ready to run."""

    source: str
    outputs: int
    bind: Callable[[Callable[..., Any], bool], Callable[..., Any]]  # takes `otherwise` and `single`


def pack_constant(tensor: torch.Tensor) -> tuple[list[Any], str]:
    spec = Spec.of(tensor)
    copy = spec._replace(device=torch.device("cpu")).copy_of(tensor.detach())
    return spec.to_data(), base64.b64encode(ctypes.string_at(copy.data_ptr(), spec.span)).decode()


def _unpack_constant(data: Sequence[Any], text: str) -> torch.Tensor:
    spec = Spec.from_data(data)
    copy = spec._replace(device=torch.device("cpu")).empty()
    ctypes.memmove(copy.data_ptr(), base64.b64decode(text), spec.span)
    return spec.copy_of(copy)


def load(program: Program, inputs: Sequence[Spec], threads: int) -> Loaded:
    """Build whatever Inductor's cache lacks of `program`, and load it."""
    outputs = [Spec.from_data(data) for data in program["outputs"]]
    bumps = dict(program["bumps"])
    with torch.inference_mode(False):
        constants = {name: _unpack_constant(*packed) for name, packed in program["constants"].items()}
    if "linked" not in program:
        body = _load_unlinked(program["unlinked"], constants)
        return check_in_python(program["unlinked"]["source"], body, inputs, outputs, bumps, constants, threads)
    linked = program["linked"]
    runs = _load_runs(linked, constants)
    if linked["python"] is None:
        (body,) = runs.values()
    else:
        body = define("region", linked["python"], {**STATEMENT_GLOBALS, **constants, **runs})
        body = with_fresh_outputs(body, outputs, list(constants.values()))
    prototypes = [spec._replace(device=torch.device("meta")).empty() for spec in inputs]
    bind = functools.partial(extension.runtime().make_entry, body, prototypes, bumps, threads)
    return Loaded("\n".join(filter(None, (linked["cpp"], linked["python"]))), len(outputs), bind)


def check_in_python(
    source: str,
    body: Body,
    inputs: Sequence[Spec],
    outputs: Sequence[Spec],
    bumps: Mapping[int, int],
    constants: Mapping[str, torch.Tensor],
    threads: int,
) -> Loaded:
    """Put `body` behind the checks that need no extension."""
    body = with_fresh_outputs(body, outputs, list(constants.values()))
    devices = list(filter(torch.amp.is_autocast_available, {spec.device.type for spec in (*inputs, *outputs)}))
    return Loaded(source, len(outputs), functools.partial(bind_in_python, body, inputs, bumps, threads, devices))


def _load_runs(linked: Linked, constants: Mapping[str, torch.Tensor]) -> dict[str, Body]:
    if linked["cpp"] is None:
        return {}
    prelude = kernels.prelude() if "fastexec::" in linked["cpp"] else ""
    source = "\n".join(
        ("#include <torch/csrc/inductor/cpp_prefix.h>", toolchain.text_of("region.h"), prelude, linked["cpp"])
    )
    library = _Library(toolchain.build_library(source, toolchain.REGION_FLAGS, precompiled=True))
    return {
        run["symbol"]: extension.runtime().make_run(
            library,
            library.address_of(run["symbol"]),
            run["arguments"],
            tuple(constants[name] for name in run["constants"]),
            [_prototype(result) for result in run["results"]],
            run["workspace"],
            run["keep_workspace"],
            run["release_gil"],
        )
        for run in linked["runs"]
    }


def _prototype(result: Result) -> torch.Tensor:
    spec = Spec.from_data(result["spec"])
    storage = torch.empty(result["bytes"] // spec.dtype.itemsize, dtype=spec.dtype, device="meta")
    return storage.as_strided(spec.sizes, spec.strides, result["offset"])


class _Library:
    """A shared library that is unloaded with its last run, so that evicted regions leave nothing mapped."""

    def __init__(self, path: str) -> None:
        try:
            self._library = ctypes.CDLL(path)
        except OSError as error:
            raise CompileError(f"loading the region's library failed with {summarize(error)}") from error
        weakref.finalize(self, ctypes.CDLL(None).dlclose, ctypes.c_void_p(self._library._handle)).atexit = False

    def address_of(self, symbol: str) -> int | None:
        return ctypes.cast(self._library[symbol], ctypes.c_void_p).value


def _load_unlinked(unlinked: Unlinked, constants: Mapping[str, torch.Tensor]) -> Body:
    from fastexec.compat import inductor
    from fastexec.compiler import epilogues  # noqa: F401  (it registers ops that the wrapper may call)

    if not inductor.LOWERING.met:
        raise CompileError("this version of torch cannot load Inductor's wrappers in a way that fastexec knows")
    if "cpp_pybinding" in unlinked["source"]:
        toolchain.require_compiler()
        toolchain.vector_bits()
    try:
        with inductor.configured(PINNED), toolchain.intact_artifacts(unlinked["source"]) as artifacts:
            call, files = inductor.load_wrapper(unlinked["source"], constants)
            artifacts += files
    except Exception as error:
        raise CompileError(f"building Inductor's kernels failed with {summarize(error)}") from error
    arguments = [constants[item] if isinstance(item, str) else item for item in unlinked["arguments"]]
    order = unlinked["order"]

    def body(*tensors: torch.Tensor) -> list[torch.Tensor]:
        results = call([tensors[item] if type(item) is int else item for item in arguments])
        return [results[position] for position in order]

    return body

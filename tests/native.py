"""Runs a function as one native program, for the tests of kernels and rules."""

import functools
from unittest import mock

import torch

from fastexec.codegen.program import program_of
from fastexec.graph.calls import layout_of, leaves, map_leaves
from fastexec.graph.nodes import Graph
from fastexec.graph.observer import Observer
from fastexec.graph.recorder import Recorder
from fastexec.runtime import build, library

# AVX-512's width on AVX2's instructions, which runs all of its logic and that of VNNI, but for the few intrinsics.
build.INSTRUCTION_SETS["wide"] = (
    "-DFASTEXEC_VECTOR_BYTES=64",
    "-DFASTEXEC_EMULATES_VNNI",
    *build.INSTRUCTION_SETS["avx2"][1:],
)


@functools.cache
def instruction_sets():
    """Those that this processor runs, its best one first."""
    return {"avx512": ["avx512", "avx2", "portable"], "avx2": ["avx2", "wide", "portable"]}.get(
        library.instruction_set(), ["portable"]
    )


def graph_of(fn, *args):
    """Also returns the real inputs, and the result as it is on fake tensors."""
    recorder = Recorder()
    tensors = list({id(each): each for each in leaves(args) if isinstance(each, torch.Tensor)}.values())
    fakes = {id(each): recorder.add_input(each, "input") for each in tensors}
    with recorder.fake_mode, Observer(recorder.memory, ()) as seen:
        result = fn(*map_leaves(lambda each: fakes.get(id(each), each), args))
    assert not seen.obstacle, seen.obstacle
    inputs = [layout_of(proxy) for proxy, _ in recorder.inputs]
    result = map_leaves(lambda each: recorder.memory.value_of(each) if torch.is_tensor(each) else each, result)
    given = {each.buffer for each in inputs}
    outputs = list(
        dict.fromkeys(each for each in leaves(result) if hasattr(each, "buffer") and each.buffer not in given)
    )
    return Graph(inputs, seen.nodes, outputs), tensors, result


def run_natively(fn, *args, exact=False, instruction_set=None):
    """Returns what `fn(*args)` does, and the program, which has `kernels` and `dispatched`.

    `fn` may call autograd on the tensors that it is given, if they require grad. Versions are not bumped.
    """

    def refused(reason, inputs):
        raise AssertionError(f"the program did not run: {reason}")

    graph, tensors, result = graph_of(fn, *args)
    with mock.patch.object(library, "instruction_set", return_value=instruction_set or library.instruction_set()):
        program = program_of(graph, exact=exact, disk_cache=False)
    outputs = program.bind(refused, single=False)[0](*tensors)
    real = dict(zip((*graph.inputs, *graph.outputs), (*tensors, *outputs), strict=True))
    return map_leaves(lambda each: real[each] if hasattr(each, "buffer") else each, result), program

"""The torch.compile backends. Registering them imports nothing else."""

from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any


def lean_backend(graph: Any, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    from fastexec.api.graphs import compile_graph
    from fastexec.options import LEAN

    return compile_graph(lean_backend, LEAN, graph, **settings)


def compile_backend(graph: Any, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    from fastexec.api.graphs import compile_graph
    from fastexec.options import COMPILING

    return compile_graph(compile_backend, COMPILING, graph, **settings)


def may_trace_recurrent_layers(code: CodeType, owner: Any) -> bool:
    from fastexec.api import graphs

    return graphs.may_trace_recurrent_layers(code, owner)

"""The private steps between torch.compile's graph and Inductor's wrapper source.

Importing this module imports Inductor, which takes seconds.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import GraphModule, Node

from fastexec.compat.probe import Needs, probe

T = TypeVar("T")

LOWERING = Needs("regions run through plain torch.compile")
_aot_module = LOWERING("torch._functorch.aot_autograd:aot_module_simplified")
_functorch_config = LOWERING("torch._functorch.config")
_cpp_codegen = LOWERING("torch._inductor.codegen.cpp")
_python_dispatcher = LOWERING("torch._dispatch.python:enable_python_dispatcher")
_detect_fake_mode = LOWERING("torch._guards:detect_fake_mode")
_disable_modes = LOWERING("torch.utils._python_dispatch:_disable_current_modes")
_make_fx = LOWERING("torch.fx.experimental.proxy_tensor:make_fx")
_config = LOWERING("torch._inductor:config")
_virtualized = LOWERING("torch._inductor.virtualized:V")
_debug_context = LOWERING("torch._inductor.debug:DebugContext")
_decomposition_table = LOWERING("torch._inductor.decomposition:select_decomp_table")
_ir = LOWERING("torch._inductor.ir")
_graph_lowering = LOWERING("torch._inductor.graph:GraphLowering")
_fallback_handler = LOWERING("torch._inductor.lowering:fallback_handler")
_post_grad_passes = LOWERING("torch._inductor.fx_passes.post_grad:post_grad_passes")
_remove_noop_ops = LOWERING("torch._inductor.fx_passes.post_grad:remove_noop_ops")
_view_to_reshape = LOWERING("torch._inductor.fx_passes.post_grad:view_to_reshape")
_compile_lock = LOWERING("torch._dynamo.convert_frame:compile_lock")
_module_cache = LOWERING("torch._inductor.codecache:PyCodeCache")
LOWERING("torch._inductor.graph:GraphLowering._update_scheduler")

check_linalg_errors = LOWERING("torch:ops.aten._linalg_check_errors.default")
to_copy = LOWERING("torch:ops.aten._to_copy.default")
unsafe_view = LOWERING("torch:ops.aten._unsafe_view.default")

_LINGERS = "Dynamo keeps some data for each region"
_reset_code = probe("torch._dynamo.eval_frame:reset_code", without=_LINGERS)
_cached_backends = probe("torch._dynamo.eval_frame:cached_backends", without=_LINGERS)

probe("torch.distributions:Distribution._validate_args", without="compiling turns on the checks of distributions")

#: Dynamo starts again when a backend raises this, as AOTAutograd does for a 0-dim float64 input.
RestartAnalysis = probe("torch._dynamo.exc:RestartAnalysis", without="regions with float64 scalars run lean") or ()

#: The key in a node's `meta` that makes it a call of torch's own kernel.
KEEP_LIBRARY = "fastexec_keep_library"

# Inductor builds a fused expression as nested closures, a few frames for each op.
_LOWERING_FRAMES = 2000

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]
#: Asked of each pointwise node that Inductor would inline into its users, with those of its operands that are inlined.
StoragePolicy = Callable[[Node, set[Node]], bool]


class Wrapper(NamedTuple):
    """Inductor's generated Python module, with nothing built yet."""

    source: str
    constants: dict[str, torch.Tensor]  # globals that the source expects
    layouts: dict[str, Layout]  # by buffer name


def forget(code: CodeType, backend: Callable[..., Any]) -> None:
    """Drop what Dynamo keeps about a function that was compiled with `backend`."""
    if _reset_code:
        _reset_code(code)
    for key, cached in list((_cached_backends or {}).items()):
        if cached is backend or getattr(cached, "compiler_fn", None) is backend:
            del _cached_backends[key]


@contextlib.contextmanager
def keeping_distribution_checks() -> Iterator[None]:
    """The first `torch.compile` of a process switches the argument checks of torch.distributions off, for good."""
    validates = getattr(torch.distributions.Distribution, "_validate_args", True)
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)


def example_value(node: Node) -> Any:
    """Return the fake result of a node of Dynamo's graph."""
    return node.meta.get("example_value")


@contextlib.contextmanager
def configured(settings: Mapping[str, Any]) -> Iterator[None]:
    """Apply those of `settings` that this Inductor has."""
    # torch 2.9 keeps its config in globals. Dynamo's lock hides the change from other threads' compiles.
    with _compile_lock, _config.patch(known_settings(settings)):
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _LOWERING_FRAMES)
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


def known_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `settings` that this Inductor has."""
    return {name: value for name, value in settings.items() if hasattr(_config, name)}


@functools.cache
def emulates_casts_on_cpu() -> bool:
    """Whether emulate_precision_casts works in vectorised loops. In torch 2.9 a misspelt parameter makes it raise."""
    # Inductor wraps the method in a way that hides its signature.
    return "use_compute_dtypes" not in inspect.getsource(_cpp_codegen)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return a copy of Inductor's table of decompositions."""
    return dict(_decomposition_table())


def with_aten_graph(
    module: GraphModule,
    inputs: Sequence[torch.Tensor],
    table: Mapping[Any, Callable[..., Any]],
    consume: Callable[[GraphModule], T],
) -> T:
    """Trace Dynamo's graph to functional aten ops, and call `consume` while its fake tensors are usable.

    The aten graph has the same inputs. It ends with a `copy_` into each one that is mutated.
    """
    results = []

    def compiler(graph: GraphModule, fakes: Sequence[torch.Tensor]) -> Callable[..., Any]:
        with _disable_modes():
            results.append(consume(graph))
        return boxed

    def boxed(arguments: list[torch.Tensor]) -> None:
        raise AssertionError("a graph that is only lowered was called")

    boxed._boxed_call = True  # type: ignore[attr-defined]
    # Ops with effects, such as linalg's error checks, would otherwise add a token to the inputs and outputs.
    with _python_dispatcher(), _functorch_config.patch(unlift_effect_tokens=True):
        _aot_module(
            module,
            inputs,
            fw_compiler=compiler,
            inference_compiler=compiler,
            decompositions=table,
            keep_inference_input_mutations=True,
        )
    return results[0]


def trace(
    function: Callable[..., Any], fakes: Sequence[torch.Tensor], table: Mapping[Any, Callable[..., Any]]
) -> GraphModule:
    """Return the aten graph of `function` on fake tensors, decomposed by `table`."""
    with _detect_fake_mode(fakes):
        return _make_fx(function, decomposition_table=table)(*fakes)


def remove_no_ops(module: GraphModule) -> None:
    """Drop copies and views that change nothing, unless an output would then alias something."""
    _remove_noop_ops(module.graph)


def generate_wrapper(
    module: GraphModule, output_strides: Sequence[Sequence[int]], should_store: StoragePolicy
) -> Wrapper:
    """Run Inductor on an aten graph as far as its wrapper source."""
    fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    fake_mode = _detect_fake_mode(fakes)
    output = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output_strides)))
    output.meta["original_output_strides"] = [tuple(strides) for strides in output_strides]
    _view_to_reshape(module)
    with _debug_context(), _virtualized.set_fake_mode(fake_mode):
        _post_grad_passes(module, True)
        graph = _lowering_class(should_store)(
            module, example_inputs=fakes, shape_env=fake_mode.shape_env, is_inference=True
        )
        with _virtualized.set_graph_handler(graph), _virtualized.set_extern_kernel_nodes([]):
            graph.run(*fakes)
            source = graph.codegen()[0].value
            return Wrapper(source, dict(graph.constants), _layouts(graph))


def _unrealized_storage(value: Any) -> Any:
    """Return the box under any views of `value`, if that holds a pointwise expression and not yet a buffer."""
    while isinstance(value, (_ir.TensorBox, _ir.BaseView)):
        value = value.data
    return value if isinstance(value, _ir.StorageBox) and isinstance(value.data, _ir.Pointwise) else None


def _lowering_class(should_store: StoragePolicy) -> type:
    class RegionLowering(_graph_lowering):  # type: ignore[misc, valid-type]
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if self.current_node.meta.get(KEEP_LIBRARY):
                return _fallback_handler(target, add_to_fallback_set=False)(*args, **kwargs)
            return super().call_function(target, args, kwargs)

        def run_node(self, node: Node) -> Any:
            result = super().run_node(node)
            storage = _unrealized_storage(result)
            if storage is not None:
                inlined = {operand for operand in node.all_input_nodes if _unrealized_storage(self.env.get(operand))}
                if should_store(node, inlined):
                    storage.realize()
            return result

        def _update_scheduler(self) -> None:
            super()._update_scheduler()
            # Left alone, Inductor joins neighbouring loop nests in one function, whose buffers are all alive at
            # once. With a function for each nest, memory is freed in between and equal nests compile once.
            if self.device_types <= {"cpu"}:
                self.scheduler.get_backend(torch.device("cpu")).ready_to_flush = lambda: True

    return RegionLowering


def _layouts(graph: Any) -> dict[str, Layout]:
    layouts = {}
    for buffer in graph.buffers:
        # Tuples of results have no layout, and a size that depends on data is not a number.
        with contextlib.suppress(NotImplementedError, TypeError):
            layout = buffer.get_layout()
            sizes, strides = tuple(map(int, layout.size)), tuple(map(int, layout.stride))
            layouts[buffer.get_name()] = (sizes, strides, layout.dtype, layout.device)
    return layouts


def load_wrapper(source: str, constants: Mapping[str, torch.Tensor]) -> tuple[Callable[..., Any], list[str]]:
    """Build the kernels of a wrapper. Return its function, which empties a list of tensors, and the files it loaded."""
    module = _module_cache.load_by_key_path(*_module_cache.write(source), attrs=dict(constants))
    kernels = [value for name, value in vars(module).items() if name.startswith("cpp_")]
    owners: list[Any] = [module, *(getattr(kernel, "__self__", None) for kernel in kernels)]
    return module.call, [owner.__file__ for owner in owners if hasattr(owner, "__file__")]

"""What to run, in place of certain functions of torch, while tracing."""

import contextvars
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import dynamo, state_functions, torch_modules, torch_state, torch_tensors
from fastexec.compat.wrapper_tensors import is_wrapper
from fastexec.errors import Untraceable
from fastexec.frontend.python import (
    attributes,
    checkpoints,
    exported,
    functions,
    generators,
    gradients,
    kinds,
    operators,
    subclasses,
    transforms,
)
from fastexec.frontend.python.contents import MISSING
from fastexec.graph.branches import buffer_of, written_by
from fastexec.graph.calls import Facts, facts_of
from fastexec.graph.scalars import concrete
from fastexec.guards import records
from fastexec.guards.sources import Call, Fixed, Item
from fastexec.state import Modes, Snapshot

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

_MODULE_CALL, _MODULE_MEMBER = torch.nn.Module.__call__, torch.nn.Module.__getattr__
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_DEVICE_QUERIES: tuple[Any, ...] = (
    torch.cuda.is_available,
    torch.cuda.device_count,
    torch.accelerator.current_accelerator,
)


def _call_module(tracer: "Tracer", module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Without hooks a call is just `forward`, which takes far fewer guards to show than interpreting it would."""
    reads, own = tracer.reads, attributes.instance_dict(tracer, module)
    source = reads.source_of(own)
    hooks = [(reads.contents.copies.now(own)[name], source and Item(source, name)) for name in torch_modules.HOOKS]
    hooks += [(table, Fixed(table, name)) for name, table in torch_modules.GLOBAL_HOOKS.items()]
    if any(reads.contents.copies.now(table) for table, _ in hooks) or not _has_torchs_own_call(tracer, module, own):
        return tracer.run_function(_MODULE_CALL, (module, *args), kwargs)
    for table, place in hooks:
        reads.uses.append(id(table))
        if place is not None:
            reads.add(records.Length(place, 0))
    return tracer.call(attributes.get_attribute(tracer, module, "forward"), *args, **kwargs)


def _has_torchs_own_call(tracer: "Tracer", module: torch.nn.Module, own: dict[str, Any]) -> bool:
    for name, usual in torch_modules.CALL_PATH.items():
        found = tracer.contents.read_key(own, name)
        if (tracer.class_attribute(type(module), name) if found is MISSING else found) is not usual:
            return False
    return attributes.override_of(tracer, type(module), "__getattribute__") is None


def _module_member(tracer: "Tracer", module: torch.nn.Module, name: str) -> Any:
    own = attributes.instance_dict(tracer, module)
    for table in torch_modules.MEMBERS:
        members = tracer.contents.read_key(own, table)
        if members is MISSING:
            continue
        if type(members) not in (dict, OrderedDict):
            return tracer.run_function(_MODULE_MEMBER, (module, name), {})
        if (found := tracer.contents.read_key(members, name)) is not MISSING:
            return found
    raise AttributeError(f"{type(module).__name__!r} object has no attribute {name!r}")


def _has_torch_function(tracer: "Tracer", *values: Any) -> bool:
    """Modes never get this far, so torch's Python wrappers can be traced through unless a class takes them over."""
    if any(is_wrapper(each) and subclasses.overrides_functions(tracer, each) for each in values):
        return True
    for cls in (tracer.type_of(each) for each in values if not is_wrapper(each)):
        if cls not in _PLAIN_TENSORS and tracer.class_attribute(cls, "__torch_function__") is not MISSING:
            raise Untraceable(f"a {cls.__name__} overrides torch's functions", "pass plain tensors")
    return False


def _handle_torch_function(tracer: "Tracer", function: Any, overriders: Any, /, *args: Any, **kwargs: Any) -> Any:
    return operators.record(tracer, function, args, kwargs)


def query(function: Callable[..., Any], first_call: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """For a function that reads state and changes none: each call of the trace asks it again.

    `first_call` answers in its place while the trace is made.
    """

    def ask(tracer: "Tracer", *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(concrete, args))
        sources = [
            Fixed(each, repr(each)) if kinds.is_constant(each) else tracer.reads.source_of(each) for each in args
        ]
        if None in sources or not all(map(kinds.is_constant, kwargs.values())) or any(map(kinds.is_tensor, args)):
            raise Untraceable(f"{function.__name__}() is given a value that the function computed")
        asked = functools.partial(function, **kwargs) if kwargs else function
        try:
            with torch_tensors.DisableTorchFunction():
                answer = (first_call or function)(*args, **kwargs)
        except Exception as error:
            tracer.give_up(Untraceable(f"{function.__name__}() raised {error!r}"), may_be_users_error=True)
        return tracer.reads.read(answer, Call(asked, *filter(None, sources)))

    return ask


def for_real(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that is pure, or that switches modes, which each recorded call notes."""

    def run(tracer: "Tracer", *args: Any, **kwargs: Any) -> Any:
        tracer.reads.pin((*args, *kwargs.values()))
        args, kwargs = tuple(map(concrete, args)), {name: concrete(value) for name, value in kwargs.items()}
        with torch_tensors.DisableTorchFunction():
            return function(*args, **kwargs)

    return run


def _guard_settings(tracer: "Tracer", block: Any) -> None:
    """A context manager from outside reads its settings when it is entered. What it saves then is no setting."""
    settings = attributes.instance_dict(tracer, block)
    if id(settings) in tracer.contents.originals:
        raise Untraceable(f"it changes a {type(block).__name__} from outside, and then enters it")
    for name, value in list(settings.items()):
        if kinds.is_constant(value) and not name.startswith("prev"):
            concrete(tracer.contents.read_key(settings, name))


def _enter_autocast(tracer: "Tracer", block: Any) -> Any:
    _guard_settings(tracer, block)
    return for_real(torch.autocast.__enter__)(tracer, block)


def _exit_autocast(tracer: "Tracer", block: Any, *error: Any) -> Any:
    """The outermost block clears the cache of casts, which matters if it has changed a weight and another follows."""
    recorder = tracer.recorder
    result = for_real(torch.autocast.__exit__)(tracer, block, *error)
    if Snapshot().nesting == 0:
        written = written_by(itertools.takewhile(_is_under_autocast, reversed(recorder.body)))
        if any(buffer_of(proxy) in written and proxy.requires_grad for proxy, _ in recorder.inputs):
            _clear_autocast_cache(tracer)
    return result


def _is_under_autocast(call: Any) -> bool:
    modes = facts_of(call).modes
    return modes is None or bool(modes.autocast)


def _clear_autocast_cache(tracer: "Tracer") -> None:
    """Now it drops the casts of fakes. In each call it drops those of real weights, the caller's among them."""
    torch.clear_autocast_cache()
    facts = Facts(Modes.current(), may_fail=True, obstacle="clears autocast's cache")
    tracer.recorder.append(torch.clear_autocast_cache, facts, (), {}, None)


def _enter_inference_mode(tracer: "Tracer", block: Any) -> None:
    tracer.reads.pin(block)
    _guard_settings(tracer, block)
    torch.inference_mode.__enter__(block)
    tracer.writes.on_exit(lambda: torch_state.close_inference_mode(block))


def _enter_device(tracer: "Tracer", device: torch.device) -> torch.device:
    tracer.outer_devices.append(tracer.recorder.default_device)
    tracer.recorder.default_device = device
    return device


def _exit_device(tracer: "Tracer", device: torch.device, *error: Any) -> None:
    tracer.recorder.default_device = tracer.outer_devices.pop()


def _is_capturing(tracer: "Tracer") -> Any:
    ask = query if torch.cuda.is_available() else for_real
    return ask(torch.cuda.is_current_stream_capturing)(tracer)


def _refuse(cause: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise Untraceable(cause)

    return refuse


def _answer(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


LOOKASIDES: dict[Any, Callable[..., Any]] = {
    _MODULE_CALL: _call_module,
    _MODULE_MEMBER: _module_member,
    torch.overrides.has_torch_function: lambda tracer, values: _has_torch_function(tracer, *tracer.items(values)),
    torch.overrides.handle_torch_function: _handle_torch_function,
    torch.overrides.has_torch_function_unary: _has_torch_function,
    torch.overrides.has_torch_function_variadic: _has_torch_function,
    **{each: query(each) for each in (*_DEVICE_QUERIES, *state_functions.STATE_QUERIES)},
    **{each: for_real(each) for each in (torch.autocast.__init__, *state_functions.MODE_SETTERS)},
    torch.autocast.__enter__: _enter_autocast,
    torch.autocast.__exit__: _exit_autocast,
    # Without a GPU it raises, which transformers expects and catches.
    torch.cuda.is_current_stream_capturing: _is_capturing,
    torch.device.__enter__: _enter_device,
    torch.device.__exit__: _exit_device,
    torch.inference_mode.__enter__: _enter_inference_mode,
    torch.inference_mode.__exit__: lambda tracer, block, *error: torch_state.close_inference_mode(block),
    torch.clear_autocast_cache: _clear_autocast_cache,
    getattr(dynamo.tag_module, "__func__", None): _answer(None),
    torch.get_default_device: lambda tracer: tracer.recorder.default_device or torch.device("cpu"),
    torch.Tensor.__hash__: lambda tracer, tensor: tracer.call(id, tensor),
    torch.Tensor.__repr__: _refuse("it turns a tensor into text"),
    **checkpoints.LOOKASIDES,
    **exported.LOOKASIDES,
    **generators.LOOKASIDES,
    **gradients.LOOKASIDES,
    **transforms.LOOKASIDES,
    torch.compile: _refuse("it calls torch.compile()"),
}
#: Those whose result follows from their arguments and their guards, and that change nothing; see layers.py.
REPEATABLE = (
    *(_MODULE_CALL, _MODULE_MEMBER, torch.overrides.has_torch_function, torch.overrides.has_torch_function_unary),
    *(torch.overrides.has_torch_function_variadic, torch.get_default_device, torch.cuda.is_current_stream_capturing),
    *(*_DEVICE_QUERIES, *state_functions.STATE_QUERIES, torch.Tensor.__getitem__, torch.Tensor.__setitem__),
    *(torch.tensor, super, functools.partial.__call__, contextvars.ContextVar.get),
)
if hasattr(torch.autograd.Function.apply, "__func__"):
    LOOKASIDES[torch.autograd.Function.apply.__func__] = functions.apply_function

"""`custom_op`: torch registers the op, and a generated method calls its kernel directly where that is the same."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

import torch

from fastexec.compat import dispatcher, torch_ops
from fastexec.ops.emit import generate_call
from fastexec.ops.routes import Routes
from fastexec.ops.schema import Signature, mutated_tensors, read_signature, returns_aliases

if TYPE_CHECKING:
    from torch.library import CustomOpDef as _TorchOp
else:
    _TorchOp = object  # each op gets a class of its own, from CustomOp and the private class that torch gave it

Kernel = Callable[..., Any]
DeviceTypes = str | Sequence[str] | None

#: The latest definition of each of our ops, by qualified name.
_DEFINED: dict[str, "CustomOp"] = {}


class _Handover(threading.local):
    """Holds a result that a direct call has computed, while the dispatcher comes to fetch it."""

    results: tuple[Any, ...] = ()

    def fetching(self, kernel: Kernel) -> Kernel:
        @functools.wraps(kernel)
        def run(*args: Any, **kwargs: Any) -> Any:
            return self.results[0] if self.results else kernel(*args, **kwargs)

        return run


class CustomOp(_TorchOp):
    """What `custom_op` returns: torch's op object, with all its methods and a cheaper call."""

    def _adopt(self, qualname: str, signature: Signature | None) -> None:
        self.qualname = qualname
        self._handover = _Handover()
        self._token = object()
        self._defined_overload = _look_up(qualname)
        self._registrations = dispatcher.library_of(self)
        self._has_direct_call = signature is not None
        schema = _schema_of(self, qualname)
        self._routes = Routes(qualname, mutates=schema is not None and schema.is_mutable)
        if schema is not None and schema.is_mutable and not returns_aliases(schema):
            dispatcher.replace_version_bump(self._registrations, self._defined_overload, mutated_tensors(schema))
        if signature is not None:
            call = generate_call(signature, self._routes, self._registrations)
            type(self).__call__ = call  # type: ignore[method-assign]

    @property
    def overload(self) -> Any:
        """The OpOverload that the op's name stands for now. One from before a redefinition is unsafe to call."""
        if self._registrations is not None and self._registrations.m is not None:
            return self._defined_overload
        return _look_up(self.qualname)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.overload(*args, **kwargs)
        return self._dispatch(args, kwargs)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call that is not plain."""
        latest = _DEFINED.get(self.qualname, self)
        if latest is not self:
            return latest(*args, **kwargs)
        try:
            return self.overload(*args, **kwargs)
        except NotImplementedError as error:
            device = self._device_without_kernel([*args, *kwargs.values()])
            if device is None or self.qualname not in str(error):
                raise
            raise NotImplementedError(
                f"{self.qualname} has no kernel for {device} tensors, only for "
                f"{', '.join(map(str, self._routes.kernels)) or 'no device'}. "
                f'Add one with register_kernel("{device}"), or move the tensors.'
            ) from error

    def _device_without_kernel(self, values: Iterable[Any]) -> str | None:
        items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
        devices = {item.device.type for item in items if isinstance(item, torch.Tensor)}
        # The CPU is chosen only when there is nothing else, and meta tensors use the fake kernel.
        lacking = (devices - {"cpu"} or devices) - {"meta", *self._routes.kernels}
        return None if None in self._routes.kernels else min(lacking, default=None)

    def _finish(self, backend: str, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Have torch convert or refuse an unusual `result`, as if its own call of the kernel had returned it."""
        self._handover.results = (result,)
        try:
            return dispatcher.call_backend(self.overload, backend, args, kwargs)
        finally:
            self._handover.results = ()

    def register_kernel(self, device_types: DeviceTypes, fn: Kernel | None = None, /) -> Kernel:
        """Make `fn` the kernel for these device types, or for all others if None. Also a decorator."""
        if fn is None:
            return functools.partial(self.register_kernel, device_types)
        with _naming(self.qualname):
            if not self._has_direct_call:
                super().register_kernel(device_types, fn)
            else:
                # One at a time: given several, torch 2.9 to 2.13 tie them all to the last one's kernel.
                for device in _listed(device_types):
                    super().register_kernel(device, self._handover.fetching(fn))
        self._routes.add_kernel(_listed(device_types), fn)
        return fn

    def register_fake(self, fn: Kernel, /) -> Kernel:
        """Make `fn` the kernel that gives shapes and dtypes without data. Also a decorator."""
        self._token = object()
        return super().register_fake(fn)

    def register_autograd(self, backward: Kernel, /, *, setup_context: Kernel | None = None) -> None:
        """Make `backward` the op's derivative."""
        self._token = object()
        super().register_autograd(backward, setup_context=setup_context)

    def register_autocast(self, device_type: str, cast_inputs: torch.dtype) -> Any:
        """Cast floating inputs to `cast_inputs` under autocast on this device type."""
        self._token = object()
        return super().register_autocast(device_type, cast_inputs)

    @contextlib.contextmanager
    def set_kernel_enabled(self, device_type: str, enabled: bool = True) -> Iterator[None]:
        """Switch a device's kernel off or on within a `with` block, in which every call takes the dispatcher."""
        self._routes.suspend(+1)
        try:
            with super().set_kernel_enabled(device_type, enabled):
                yield
        finally:
            self._routes.suspend(-1)


dispatcher.never_compile_alone(CustomOp.__call__)


@overload
def custom_op(
    name: str,
    fn: None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: Any = None,
) -> Callable[[Kernel], CustomOp]: ...


@overload
def custom_op(
    name: str,
    fn: Kernel,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: Any = None,
) -> CustomOp: ...


def custom_op(
    name: str,
    fn: Kernel | None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: Any = None,
) -> CustomOp | Callable[[Kernel], CustomOp]:
    """Make `fn` the operator `name` ("namespace::op"), as `torch.library.custom_op` does. Also a decorator.

    `mutates_args` names the arguments that `fn` writes to, or is "unknown" for every tensor. Their version counters
    are bumped on each call. `schema` is inferred from the annotations unless given.
    """
    mutated = mutates_args if isinstance(mutates_args, str) else tuple(mutates_args)
    devices = _listed(device_types)

    def define(fn: Kernel) -> CustomOp:
        if name.count("::") != 1:
            raise ValueError(f'{name}: an op is named "namespace::name", such as "mylib::{name.split(":")[-1]}".')
        register = functools.partial(torch.library.custom_op, name, fn, mutates_args=mutated, schema=schema, tags=tags)
        with _naming(name, lambda: _advice(fn, mutated, schema)):
            op: Any = register(device_types=None if device_types is None else devices)
        parsed = _schema_of(op, name)
        signature = None if parsed is None else read_signature(parsed)
        if signature is not None and len(devices) > 1:
            op = register(device_types=())  # so that register_kernel can keep the devices apart
        # Python looks __call__ up on the class, so a generated one needs a class to itself.
        op.__class__ = type("CustomOp", (CustomOp, type(op)), {"__module__": __name__, "__doc__": fn.__doc__})
        op._adopt(name, signature)
        if signature is not None:
            op.register_kernel(devices, fn)
        else:
            op._routes.add_kernel(devices, fn)
        _DEFINED[name] = op
        return op

    return define if fn is None else define(fn)


def direct_call(overload: Any) -> Kernel | None:
    """Return the cheapest right way to call an OpOverload of ours, or None for any other.

    The callable takes the overload's arguments and always runs the op's current definition.
    """
    op = _current(overload)
    return None if op is None else op.__call__


def definition_of(overload: Any) -> object:
    """Return a token, to compare with `is`, for an OpOverload of ours, or None for any other.

    It changes when the op is defined again or gets a fake kernel, a derivative or an autocast rule.
    """
    op = _current(overload)
    return None if op is None else op._token


def _current(overload: Any) -> CustomOp | None:
    op = _DEFINED.get(overload.name())
    # torch.library.custom_op may have taken the name since.
    replaced = op is not None and op._registrations is not None and op._registrations.m is None
    return None if replaced else op


def _schema_of(op: Any, qualname: str) -> Any:
    """Return the op's FunctionSchema, or None if torch lacks something that we need to improve on the op."""
    if dispatcher.library_of(op) is None or not dispatcher.DIRECT_CALLS.met:
        return None
    return torch_ops.schema_of(_look_up(qualname))


def _look_up(qualname: str) -> Any:
    namespace, name = qualname.split("::")
    packet, _, variant = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), variant or "default")


def _listed(device_types: DeviceTypes) -> list[Any]:
    return [device_types] if device_types is None or isinstance(device_types, str) else list(device_types)


@contextlib.contextmanager
def _naming(qualname: str, advice: Callable[[], str] = str) -> Iterator[None]:
    """Add the op's name, which torch's complaints about a definition leave out, and `advice()`."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        raise type(error)(f"{qualname}: {advice()}{error}") from None


def _advice(fn: Kernel, mutated: str | tuple[str, ...], schema: str | None) -> str:
    if schema is not None:
        return ""
    parameters = inspect.signature(fn).parameters
    bare = [name for name, parameter in parameters.items() if parameter.annotation is parameter.empty]
    if bare:
        return f"annotate {', '.join(bare)}, as in `{bare[0]}: torch.Tensor`, or pass schema=. "
    if isinstance(mutated, str):
        return "" if mutated == "unknown" else f'write mutates_args=("{mutated}",), with the comma. '
    if not parameters.keys() >= set(mutated):
        return f"choose mutates_args from the tensors among {', '.join(parameters)}. "
    return ""

"""Writes an op's direct call: the tests that let it pass the dispatcher by, the version bump and the kernel call."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import torch

from fastexec.compat import dispatcher
from fastexec.ops.routes import Routes
from fastexec.ops.schema import REQUIRED, Kind, Parameter, Signature
from fastexec.source import Namespace, define, tuple_of

#: For each schema type, the test for a value that the dispatcher hands on unchanged.
_EXACT = {
    "Tensor": "type({0}) is Tensor",
    "int": "type({0}) is int and -2**62 <= {0} < 2**63",  # SymInt reserves the integers below
    "float": "type({0}) is float",
    "bool": "type({0}) is bool",
    "str": "type({0}) is str and {0}.isascii()",
    "number": "(type({0}) in (float, bool) or type({0}) is int and -2**63 <= {0} < 2**63)",
    "ScalarType": "type({0}) is dtype",
    "Device": "type({0}) is device",
}
_FLOAT_OR_INT = "(type({0}) is float or type({0}) is int and -2**63 <= {0} < 2**63)"
_LOCALS = (
    *("call", "op", "args", "kwargs", "tensors", "item", "positional", "keywords", "result"),
    *("route", "matches", "kernel", "switch", "enter", "leave"),
)
_DISPATCH = "return op._dispatch(args, kwargs)"


def generate_call(signature: Signature, routes: Routes, library: Any) -> FunctionType:
    """Return the `__call__` method of an op with this signature."""
    helpers = {
        "Tensor": torch.Tensor,
        "device": torch.device,
        "dtype": torch.dtype,
        "has_torch_function": torch.overrides.has_torch_function,
        "is_dynamo_compiling": torch.compiler.is_dynamo_compiling,
        "is_grad_enabled": torch.is_grad_enabled,
        "dispatch_mode_count": dispatcher.dispatch_mode_count,
        "functorch_is_active": dispatcher.functorch_is_active,
        "increment_versions": dispatcher.increment_versions,
        "outputs_alias": dispatcher.outputs_alias,
        "profiler_is_on": dispatcher.profiler_is_on,
        "python_kernels": dispatcher.python_kernels,
        "storage_address": dispatcher.storage_address,
        "storage_users": dispatcher.storage_users,
        "SEQUENCES": (list, tuple, torch.Size),
        "in_order": _generate_binder(signature.parameters),
        "library": library,
        "routes": routes,
    }
    names = Namespace((*_LOCALS, *helpers))
    variables = {names.fresh(parameter.name): parameter for parameter in signature.parameters}
    tensors = {name: parameter.kind for name, parameter in variables.items() if parameter.kind.element == "Tensor"}
    preparation, arguments = _kernel_arguments(variables, names)
    sections = [
        _state_tests(),
        _unpacking(variables),
        [line for name, parameter in variables.items() for line in _coercion(name, parameter.kind)],
        _route_lookup(tensors),
        _version_bump({name: kind for name, kind in tensors.items() if variables[name].mutated}),
        [*preparation, *_kernel_call(arguments)],
        _result_tests(signature.returns, tensors),
    ]
    body = "\n\n".join("\n".join(section) for section in sections if section)
    source = f"def call(op, /, *args, **kwargs):\n{textwrap.indent(body, '    ')}\n"
    call = define("call", source, {**helpers, **names.bindings})
    dispatcher.never_compile_alone(call)
    return call


def _generate_binder(parameters: Sequence[Parameter]) -> Callable[..., tuple[Any, ...]]:
    """Return a function with the op's signature that returns all its arguments, so that Python does the matching."""
    names = Namespace(parameter.name for parameter in parameters)
    declared = []
    for parameter in parameters:
        if parameter.keyword_only and "*" not in declared:
            declared.append("*")
        default = "" if parameter.default is REQUIRED else f"={names.constant(parameter.default, 'default')}"
        declared.append(parameter.name + default)
    source = f"def in_order({', '.join(declared)}):\n    return {tuple_of(p.name for p in parameters)}\n"
    return define("in_order", source, names.bindings)


def _leave_if(*conditions: str) -> list[str]:
    return [f"if {' or '.join(conditions)}:", f"    {_DISPATCH}"]


def _state_tests() -> list[str]:
    # Dynamo reads no further than the first test. `library.m` is None once the op has been defined again.
    return [
        "if is_dynamo_compiling():",
        "    return op.overload(*args, **kwargs)",
        *_leave_if("dispatch_mode_count()", "functorch_is_active()", "profiler_is_on()", "library.m is None"),
    ]


def _unpacking(variables: dict[str, Parameter]) -> list[str]:
    targets = tuple_of(variables)
    matched = ["try:", f"    {targets} = in_order(*args, **kwargs)", "except TypeError:", f"    {_DISPATCH}"]
    if any(parameter.keyword_only for parameter in variables.values()):
        return matched
    return [f"if len(args) == {len(variables)} and not kwargs:", f"    {targets} = args", "else:", *_indented(matched)]


def _coercion(name: str, kind: Kind) -> list[str]:
    """Make `name` what the dispatcher would hand to the kernel, or leave. Tensors are tested with the route."""
    is_tensor, is_float = kind.element == "Tensor", kind.element == "float"
    accepted = _FLOAT_OR_INT if is_float else _EXACT[kind.element]
    if not kind.is_list:
        lines = [] if is_tensor else _leave_if(f"not {_grouped(accepted.format(name))}")
        lines += [f"{name} = float({name})"] if is_float else []
    else:
        lines = _leave_if(f"type({name}) not in SEQUENCES")
        if not is_tensor:
            test = ("item is None or " if kind.optional_items else "") + accepted.format("item")
            lines += [f"for item in {name}:", *_indented(_leave_if(f"not {_grouped(test)}"))]
        if is_float:
            converted = "None if item is None else float(item)" if kind.optional_items else "float(item)"
            lines.append(f"{name} = [{converted} for item in {name}]")
        else:
            lines.append(f"{name} = list({name})")
    return [f"if {name} is not None:", *_indented(lines)] if kind.optional and lines else lines


def _route_lookup(tensors: dict[str, Kind]) -> list[str]:
    """Find the route, having ruled out function modes, which `matches` misses, and nested tensors, which crash it."""
    if _is_fixed(tensors):
        nested = [f"if {' or '.join(f'{name}.is_nested' for name in tensors)}:", f"    {_DISPATCH}"]
        missed = "not matches(*tensors)"
    else:
        nested = ["for item in tensors:", *_indented(_leave_if("item.is_nested"))]
        missed = "route.count != len(tensors) or not matches(*tensors)"
    return [
        f"tensors = {_gathered(tensors)}",
        *_leave_if("has_torch_function(tensors)"),
        "try:",
        *_indented(nested),
        "except AttributeError:",
        f"    {_DISPATCH}",
        "route = routes.latest",
        "matches = route.matches",
        f"if {missed}:",
        "    route = routes.find(tensors)",
        *_leave_if("route.kernel is None", "not route.rivals.isdisjoint(python_kernels)"),
        *_leave_if("route.needs_grad and is_grad_enabled()"),
    ]


def _version_bump(mutated: dict[str, Kind]) -> list[str]:
    return ["if route.bumps:", f"    increment_versions({_gathered(mutated)})"] if mutated else []


def _kernel_arguments(variables: dict[str, Parameter], names: Namespace) -> tuple[list[str], str]:
    """Return the lines that prepare the kernel's arguments, and the arguments.

    Like the dispatcher, this leaves out trailing and keyword-only arguments that equal the schema's defaults,
    so that the kernel sees its own.
    """

    def differs(name: str) -> str:
        default = variables[name].default
        if default is None:
            return f"{name} is not None"
        test = f"{name} != {names.constant(default, f'default {name}')}"
        if variables[name].kind.element == "number":  # 1, 1.0 and True are three values of a Scalar
            test += f" or type({name}) is not {type(default).__name__}"
        return test

    positional = [name for name, parameter in variables.items() if not parameter.keyword_only]
    lines, arguments = [], list(positional)
    choices: list[str] = []
    while positional and variables[positional[-1]].default is not REQUIRED:
        choices += [f"{'elif' if choices else 'if'} {differs(positional[-1])}:"]
        choices += [f"    positional = {tuple_of(positional)}"]
        positional.pop()
    if choices:
        lines, arguments = [*choices, "else:", f"    positional = {tuple_of(positional)}"], ["*positional"]

    keyword_only = {name: parameter for name, parameter in variables.items() if parameter.keyword_only}
    if keyword_only:
        lines.append("keywords = {}")
        arguments.append("**keywords")
    for name, parameter in keyword_only.items():
        store = f"keywords[{names.constant(parameter.name)}] = {name}"
        lines += [store] if parameter.default is REQUIRED else [f"if {differs(name)}:", f"    {store}"]
    return lines, ", ".join(arguments)


def _kernel_call(arguments: str) -> list[str]:
    return [
        "kernel = route.kernel",
        "if route.scope is None:",
        f"    result = kernel({arguments})",
        "else:",
        "    try:",
        "        enter, leave = switch = route.idle.pop()",
        "    except IndexError:",
        "        enter, leave = switch = route.new_switch()",
        "    try:",
        "        enter()",
        f"        result = kernel({arguments})",
        "    finally:",
        "        leave(None, None, None)",
        "        route.idle.append(switch)",
    ]


def _result_tests(returns: Sequence[Kind], tensors: dict[str, Kind]) -> list[str]:
    """Return a result that needs no conversion and aliases nothing. The dispatcher converts or refuses the rest."""
    finish = "return op._finish(route.backend, result, args, kwargs)"
    if not returns:
        return ["if result is None:", "    return None", finish]
    if len(returns) == 1:
        tests, outputs = [_exact("result", returns[0])], "(result,)"
    else:
        tests, outputs = ["type(result) is tuple", f"len(result) == {len(returns)}"], "result"
        tests += [_exact(f"result[{position}]", kind) for position, kind in enumerate(returns)]
    accept = [f"if not outputs_alias(tensors, {{}}, {outputs}):", "    return result"]
    if list(returns) == [Kind("Tensor")] and _is_fixed(tensors):
        # The only user of a storage aliases no other tensor, which is quicker to see than with a set of storages.
        accept = [
            "try:",
            f"    if {' and '.join(f'result is not {name}' for name in tensors)}:",
            "        if storage_users(storage_address(result)) == 1:",
            "            return result",
            "except RuntimeError:  # it has no storage",
            "    pass",
            *accept,
        ]
    return [f"if {' and '.join(tests)}:", *_indented(accept), finish]


def _exact(value: str, kind: Kind) -> str:
    if kind.is_list:
        item = _exact("item", Kind(kind.element, optional=kind.optional_items))
        test = f"type({value}) is list and all({item} for item in {value})"
    else:
        test = _EXACT[kind.element].format(value)
    return f"({value} is None or {test})" if kind.optional else test


def _gathered(tensors: dict[str, Kind]) -> str:
    """Return the source of a flat tuple of the tensors that these variables hold."""

    def spread(name: str, kind: Kind) -> str:
        if not kind.is_list:
            return f"*(() if {name} is None else ({name},))" if kind.optional else name
        items = f"({name} or ())" if kind.optional else name
        return f"*[item for item in {items} if item is not None]" if kind.optional_items else f"*{items}"

    return tuple_of(spread(name, kind) for name, kind in tensors.items())


def _is_fixed(tensors: dict[str, Kind]) -> bool:
    return all(kind == Kind("Tensor") for kind in tensors.values())


def _grouped(test: str) -> str:
    return test if test.startswith("(") else f"({test})"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]

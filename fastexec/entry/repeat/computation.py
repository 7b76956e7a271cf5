"""Writes the computation of an entry as operations of a Repeat: its programs, and the views around them."""

import functools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fastexec.codegen.packed import Program
from fastexec.codegen.program import program_of
from fastexec.compat import thunder_core as core
from fastexec.entry.repeat.code import Body, Op, Operation, Registers, Unfit
from fastexec.entry.repeat.derivatives import Linked, has_grad_dtype
from fastexec.graph import items
from fastexec.graph.branches import is_commit
from fastexec.graph.calls import TorchCall, facts_of, leaves, name_of, tensors_in
from fastexec.graph.differentiation import set_requires_grad, spent
from fastexec.guards.sources import BROKEN_PATH
from fastexec.passes.hoisting import with_hoisted
from fastexec.state import Modes
from fastexec.thunder.build import Built
from fastexec.thunder.fusion import region_of
from fastexec.thunder.link import Passes
from fastexec.thunder.regions import Region, graph_of

#: A view of fakes misses these errors of its indices. Python takes it again, and raises them.
_ERRORS_OF_VIEWS = (*BROKEN_PATH, RuntimeError)


class PathWriter:
    """Collects the operations of one path. It adds to `bodies`, which all paths share."""

    def __init__(self, registers: Registers, bodies: list[Body]) -> None:
        self.registers, self.bodies = registers, bodies
        self.operations: list[Operation] = []
        #: The registers of the inputs that are the same in each trip.
        self.steady: set[int] = set()
        #: Tests of inputs, each with its register, that are worth making only where that is steady.
        self.conditions: list[tuple[int, Callable[[Any], bool]]] = []
        self._computed: dict[Hashable, int] = {}

    def add(self, op: Op, operands: tuple[int, ...], out: int = 0, object: Any = None, **rest: Any) -> None:
        self.operations.append(Operation(op, operands, out, object, **rest))

    def compute(self, op: Op, operands: tuple[int, ...], function: Any = None, setting: str = "", **rest: Any) -> int:
        """Add an operation, and return the register of its result. The same arithmetic is done only once."""
        key = (function, operands) if op is Op.COMPUTE else object()
        if key not in self._computed:
            out = self._computed[key] = self.registers.new()
            self.add(op, operands, out, function, setting=setting, **rest)
        return self._computed[key]

    def run(self, program: Program, inputs: Sequence[int], outputs: Sequence[int], **rest: Any) -> None:
        """`rest` has the other fields of its Body."""
        is_steady = tuple(each in self.steady for each in inputs)
        self.bodies.append(Body(program.loaded, operands=(*inputs, *outputs), is_steady=is_steady, **rest))
        self.add(Op.RUN, (), setting=len(self.bodies) - 1)


class Computation:
    """The regions of one entry. Raises Unfit unless they are programs on the CPU, linked programs, and views."""

    def __init__(self, built: Built) -> None:
        if built.fused is None:
            raise Unfit("Python has to undo its writes if it fails")
        self._trace, self._ambient = built.fused, Modes.current()
        #: Each call of the trace, or of a lean region in it, with the method that writes it.
        self._steps: list[tuple[core.BoundSymbol, Callable[..., None]]] = []
        self._detached: set[str] = set()
        for call in core.body_of(built.fused):
            region = region_of(call)
            if region is None:
                raise Unfit("another executor has a part in it")
            if region.is_compiled:
                self._steps.append((call, functools.partial(_write_region, _native(region))))
                continue
            self._steps += [(each, self._writer_of_lean(each)) for each in region.calls if not is_commit(each)]

    def write(self, writer: PathWriter, inputs: Sequence[int]) -> list[int]:
        """Returns the registers of its outputs."""
        registers = dict(zip((each.name for each in self._trace.args), inputs, strict=True))
        for call, write in self._steps:
            write(call, writer, registers)
        return [registers[each.name] for each in self._trace.output]

    def _writer_of_lean(self, call: core.BoundSymbol) -> Callable[..., None]:
        facts, function = facts_of(call), getattr(call.sym, "function", None)
        if isinstance(passes := getattr(function, "passes", None), Passes):
            return functools.partial(_write_link, Linked(passes, _sole_region(passes.forward), call.sym.function))
        needs_grad = any(each.requires_grad for each in tensors_in((*call.flat_proxy_args, *call.flat_proxy_outs)))
        modes = facts.modes or self._ambient
        has_modes = (modes if needs_grad else modes._replace(grad=self._ambient.grad)) == self._ambient
        if function in (torch.Tensor.detach, torch.detach) and call.args and modes.inference == self._ambient.inference:
            self._detached.add(call.output.name)
            return _write_detach
        if function is set_requires_grad and call.args[0].name in self._detached and call.args[1] is True:
            return _write_require_grad
        if function is torch.Tensor.requires_grad_ and len(call.args) == 1 and call.args[0].name in self._detached:
            return _write_require_grad
        if function is spent:
            return _write_spent
        # An item that a program would copy is a view when Python takes it.
        is_view = isinstance(call.sym, TorchCall) and (facts.is_view or name_of(function) == items.GET)
        if not (is_view and has_modes and _has_plain_arguments(call)) or facts.writes or facts.random or facts.opaque:
            raise Unfit(f"{name_of(function or call.sym)}() runs from Python")
        return _write_view


def _has_plain_arguments(call: core.BoundSymbol) -> bool:
    """Whether it is a call of C code whose only tensor is its first argument."""
    function, results = call.sym.function, call.output if isinstance(call.output, (tuple, list)) else [call.output]
    if isinstance(function, types.FunctionType) or not call.args or tensors_in(leaves(call.args[1:])):
        return False
    has_constant_keywords = not any(isinstance(each, core.Proxy) for each in leaves(call.kwargs))
    return has_constant_keywords and all(isinstance(each, core.Proxy) for each in (call.args[0], *results))


def _native(region: Region) -> Region:
    layouts = [each for call in region.calls for each in facts_of(call).layouts]
    if not isinstance(region.program, Program) or any(each and each.device.type != "cpu" for each in layouts):
        raise Unfit("it is more than a program on the CPU")
    if name := max(facts_of(call).custom_op for call in region.calls):  # a trip that is undone would call it twice
        raise Unfit(f"it calls the custom op {name}")
    return region


def _sole_region(fused: core.TraceCtx) -> Region:
    body = core.body_of(fused)
    region = region_of(body[0]) if len(body) == 1 else None
    if region is None:
        raise Unfit("its forward pass is not one program")
    return _native(region)


def _assign(proxies: Any, writer: PathWriter, registers: dict[str, int]) -> list[int]:
    made = {each.name: writer.registers.new() for each in leaves(proxies)}
    registers |= made
    return list(made.values())


def _call_region(region: Region, *inputs: Any) -> Sequence[Any]:
    """It may be given the results of hoisted work too."""
    outputs = region.function(*inputs[: len(region.trace.args)])
    return [outputs] if isinstance(region.trace.output, core.Proxy) else outputs


def _write_region(region: Region, call: core.BoundSymbol, writer: PathWriter, registers: dict[str, int]) -> None:
    inputs, outputs = [registers[each.name] for each in call.args], _assign(region.trace.output, writer, registers)
    program = counted = region.program
    assert isinstance(program, Program) and isinstance(counted, Program)
    if parts := with_hoisted(graph_of(region.trace), [each in writer.steady for each in inputs]):
        early, program = (program_of(each, **region.build_options) for each in (parts.early, parts.late))
        results = [writer.registers.new() for _ in parts.early.outputs]
        writer.run(
            early, [inputs[at] for at in parts.early_inputs], results, counted=None, otherwise=None, is_hoisted=True
        )
        inputs += results
    writer.run(program, inputs, outputs, counted=counted.loaded, otherwise=functools.partial(_call_region, region))


def _write_link(link: Linked, call: core.BoundSymbol, writer: PathWriter, registers: dict[str, int]) -> None:
    """A stage has names of its own, which the positions of its inputs and results join to those of `call`."""
    passes, region = link.passes, link.region
    own = {name.name: registers[given.name] for name, given in zip(passes.forward.args, call.args, strict=True)}
    outputs = _assign(region.trace.output, writer, own)
    results = [own[each.name] for each in passes.forward.output[: len(call.output)]]
    registers |= dict(zip((each.name for each in call.output), results, strict=True))
    for at, dtype in passes.dtypes_of_sums:
        writer.conditions.append((registers[call.args[at].name], functools.partial(has_grad_dtype, dtype)))
    assert isinstance(region.program, Program)
    writer.run(
        region.program,
        [own[each.name] for each in region.trace.args],
        outputs,
        counted=region.program.loaded,
        otherwise=link.by_python,
        derivatives=link.derivatives,
        only_saved=tuple(at for at, each in enumerate(outputs) if each not in results),
    )


def _write_detach(call: core.BoundSymbol, writer: PathWriter, registers: dict[str, int]) -> None:
    registers[call.output.name] = writer.compute(Op.DETACH, (registers[call.args[0].name],), torch.detach)


def _write_require_grad(call: core.BoundSymbol, writer: PathWriter, registers: dict[str, int]) -> None:
    same = writer.compute(Op.REQUIRE_GRAD, (registers[call.args[0].name],))
    registers |= {each.name: same for each in call.flat_proxy_outs}


def _write_spent(call: core.BoundSymbol, writer: PathWriter, registers: dict[str, int]) -> None:
    tensor, message, *sources = call.args
    writer.add(Op.SPEND, tuple(registers[each.name] for each in (tensor, *sources)), object=message)


def _write_view(call: core.BoundSymbol, writer: PathWriter, registers: dict[str, int]) -> None:
    def register_of(value: Any) -> int:
        if isinstance(value, core.Proxy):
            return registers[value.name]
        if not any(isinstance(each, core.Proxy) for each in leaves(value)):
            return writer.registers.constant(value)
        if isinstance(value, slice):
            return writer.compute(Op.CALL, tuple(map(register_of, (value.start, value.stop, value.step))), slice)
        return writer.compute(Op.LIST if isinstance(value, list) else Op.TUPLE, tuple(map(register_of, value)))

    function, arguments = call.sym.function, call.args
    if isinstance(function, types.GetSetDescriptorType):
        function, arguments = getattr, (*arguments, function.__name__)
    function = functools.partial(function, **call.kwargs) if call.kwargs else function
    op = Op.ITEM if name_of(call.sym.function) == items.GET and len(arguments) == 2 else Op.CALL
    view = writer.compute(op, tuple(map(register_of, arguments)), function, harmless_errors=_ERRORS_OF_VIEWS)
    if isinstance(call.output, core.Proxy):
        registers[call.output.name] = view
        return
    for at, each in enumerate(call.output):
        registers[each.name] = writer.compute(Op.CALL, (view, writer.registers.constant(at)), operator.getitem)

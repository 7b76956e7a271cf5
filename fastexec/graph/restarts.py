"""Lets a call start again in eager if one of its operations raises.

A trace replays its writes to Python objects last, and has no `finally` blocks. So where eager would have made such a
write or entered such a block before the error, only the original function can give eager's state. A *commit* marks
the end of the operations that can raise. An error before it undoes the writes and draws so far, and asks for a Restart.
"""

from collections.abc import Collection, Hashable, Sequence

from fastexec.compat import thunder_core as core
from fastexec.graph.branches import buffer_of, commit, is_check, is_commit, written_by
from fastexec.graph.calls import HANDS_OVER, Facts, facts_of, known_layout, layout_of, leaves, make_call, name_of
from fastexec.graph.differentiation import is_backward_pass
from fastexec.graph.nodes import Arithmetic, Commit
from fastexec.graph.values import Buffer, Number, Size, Value, is_static

#: Python copies no more than this in each call for the sake of a restart.
_MOST_COPIES, _MOST_COPIED_BYTES = 8, 2**18
_DIVISIONS = ("truediv", "floordiv", "mod")
_PARTIAL_FUNCTIONS = ("pow", "sqrt", "exp", "log", "require_valid")


def with_commit(trace: core.TraceCtx, position: int, is_required: bool) -> core.TraceCtx:
    """One that is not required is dropped if undoing would slow every call down. What is at stake requires it."""
    body = core.body_of(trace)
    mark = make_call("commit", commit, Facts(may_fail=True, nodes=(Commit(),)), (is_required,), {}, None)
    return core.with_body(trace, [*body[:position], mark, *body[position:]], "fastexec, with Thunder's interpreter")


def without_costly_commit(trace: core.TraceCtx, copied: Sequence[core.Proxy]) -> core.TraceCtx:
    """`copied` has the inputs that Python would have to copy in each call, since no program undoes their writes."""
    sizes = [layout_of(each).buffer.nbytes for each in copied]
    body = core.body_of(trace)
    kept = [bsym for bsym in body if not is_commit(bsym) or bsym.args[0]]
    is_cheap = _are_cheap_to_copy(sizes)
    return trace if is_cheap or len(kept) == len(body) else core.with_body(trace, kept, "fastexec, without a commit")


def end_of_cheap_copies(body: Sequence[core.BoundSymbol], inputs: Collection[Buffer]) -> int | None:
    """The position of the write with which Python would have to copy too much, if there is one."""
    copied: set[Buffer] = set()
    for at, bsym in enumerate(body):
        if new := written_by([bsym]).intersection(inputs) - copied:
            copied |= new
            if not _are_cheap_to_copy([each.nbytes for each in copied]):
                return at
    return None


def _are_cheap_to_copy(sizes: Sequence[Size]) -> bool:
    return len(sizes) <= _MOST_COPIES and is_static(*sizes) and sum(sizes) <= _MOST_COPIED_BYTES


def is_one_program(body: Sequence[core.BoundSymbol], end: int) -> bool:
    """Whether the calls before `end` are likely to run as one program, which undoes its writes at little cost."""
    keeps_graph = any(facts_of(each).uses_grad for each in body[:end]) and not any(map(is_backward_pass, body))
    return not keeps_graph and all(facts_of(each).nodes is not None for each in body[:end])


def risks_in(body: Sequence[core.BoundSymbol], safe_numbers: Collection[str]) -> list[int]:
    """The positions of the calls that some data makes raise. Undoing costs less, the earlier the last is.

    `safe_numbers` names the results of torch's own arithmetic, such as an optimizer's, which is taken not to raise.
    """
    risks, passed, writes = list[int](), set[Hashable](), dict[Buffer | None, int]()
    for at, bsym in enumerate(body):
        if _may_raise(bsym, safe_numbers) and (test := _test_of(bsym, writes)) not in passed:
            risks.append(at)
            passed.add(test)
        writes |= {buffer: at for buffer, _ in facts_of(bsym).writes}
    return risks


def _may_raise(bsym: core.BoundSymbol, safe_numbers: Collection[str]) -> bool:
    facts = facts_of(bsym)
    if facts.custom_op or (facts.opaque and not is_backward_pass(bsym)):
        return True
    # A backward pass uses the indices that its forward pass has accepted.
    if not facts.may_fail or is_check(bsym) or facts.obstacle == HANDS_OVER or is_backward_pass(bsym):
        return False
    if any(each.name in safe_numbers for each in bsym.flat_proxy_outs):
        return False
    node = facts.nodes[0] if facts.nodes and len(facts.nodes) == 1 else None
    if type(node) is not Arithmetic:
        return True
    if node.name in _DIVISIONS:
        return isinstance(node.operands[1], Value) or node.operands[1] == 0
    return node.name in _PARTIAL_FUNCTIONS


def _test_of(bsym: core.BoundSymbol, writes: dict[Buffer | None, int]) -> Hashable:
    """What decides whether a call raises. The layers of a model write to their caches at one index, for example."""
    is_indexed = facts_of(bsym).writes or name_of(getattr(bsym.sym, "function", None)) == "__getitem__"
    if not is_indexed or facts_of(bsym).random or facts_of(bsym).opaque:
        return id(bsym)

    def part(argument: object) -> Hashable:
        if not isinstance(argument, core.Proxy):
            return repr(argument)
        layout = known_layout(argument)
        if layout is not None and layout.dtype.is_floating_point and type(layout) is not Number:
            return layout.sizes
        return argument.name, writes.get(buffer_of(argument))

    return bsym.sym.name, *map(part, leaves((bsym.args, bsym.kwargs)))

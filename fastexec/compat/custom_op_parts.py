"""What `torch.library.custom_op` keeps of an op, and what a program can give to one."""

from typing import Any

from fastexec.compat import torch_ops
from fastexec.compat.probe import probe

_definitions = probe("torch._library.custom_ops:OPDEFS", without="autograd records a custom op that needs a gradient")
_ARGUMENT_TYPES = frozenset(
    (
        *("Tensor", "int", "float", "bool", "number", "str", "Device"),
        *("List[Tensor]", "List[Optional[Tensor]]", "List[int]", "List[float]", "List[bool]", "List[number]"),
    )
)


def fits_a_program(op: Any) -> bool:
    """Whether it takes what a program can hold, and always returns new tensors.

    One that writes to an argument does not, since its body decides how far that tensor's version advances.
    """
    results = torch_ops.schema_of(op).returns
    are_new = all(str(each.type) in ("Tensor", "List[Tensor]") and each.alias_info is None for each in results)
    return (
        are_new and not torch_ops.schema_of(op).is_mutable and _ARGUMENT_TYPES.issuperset(torch_ops.argument_types(op))
    )


def part_of_derivative(op: Any, part: int) -> Any:
    """Its `setup_context` for 0 and its `backward` for 1, or None."""
    definition = _definitions.get(op.name()) if _definitions else None
    return getattr(definition, ("_setup_context_fn", "_backward_fn")[part], None)


def derivative_of(op: Any) -> tuple[Any, Any] | None:
    """None unless `register_autograd` has given it one."""
    return (part_of_derivative(op, 0), backward) if (backward := part_of_derivative(op, 1)) else None


def inputs_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """What its `setup_context` is given. None where torch goes another way, for keywords or lists of tensors."""
    schema = torch_ops.schema_of(op)
    has_lists = any(
        "Tensor" in str(each.type) and "List" in str(each.type) for each in (*schema.arguments, *schema.returns)
    )
    is_usual = not has_lists and not any(each.kwarg_only for each in schema.arguments)
    return torch_ops.all_arguments(op, args, kwargs) if is_usual else None

"""The cost of calling a custom op, and of bumping the versions of what it mutates."""

import inspect
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

from fastexec.compat import dispatcher
from fastexec.ops import custom_op
from fastexec.ops.schema import mutated_tensors

Race = Callable[[str, dict[str, Callable[[], object]]], dict[str, float]]


def two(a: Tensor, b: Tensor) -> Tensor:
    return b.clone()


def fourteen(
    a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor, f: Tensor, g: Tensor,
    h: Tensor, i: Tensor, j: Tensor, k: Tensor, m: Tensor, n: Tensor, p: Tensor,
) -> Tensor:  # fmt: skip
    return b.clone()


OPS = {
    "pure_2": (two, ()),
    "mutable_2": (two, ("a",)),
    "pure_14": (fourteen, ()),
    "mutable_14": (fourteen, ("a",)),
}


@pytest.fixture
def library() -> torch.library.Library:
    return torch.library.Library("bench_bare", "FRAGMENT")


def arguments_for(body: Callable[..., Tensor]) -> list[Tensor]:
    return [torch.full((1, 1), float(index)) for index, _ in enumerate(inspect.signature(body).parameters)]


@pytest.mark.parametrize("name", OPS)
def test_call(race: Race, library: torch.library.Library, name: str) -> None:
    body, mutated = OPS[name]
    library.define(name + torch.library.infer_schema(body, mutates_args=mutated))
    library.impl(name, body, "CPU")
    callables = {
        "bare function": body,
        "Library.impl": getattr(torch.ops.bench_bare, name).default,
        "torch.library.custom_op": torch.library.custom_op(f"bench_torch::{name}", body, mutates_args=mutated),
        "fastexec.custom_op": custom_op(f"bench_fastexec::{name}", body, mutates_args=mutated),
    }
    args = arguments_for(body)
    for label, call in callables.items():
        before = [tensor._version for tensor in args]
        torch.testing.assert_close(call(*args), args[1])
        before[0] += bool(mutated) and label.endswith("custom_op")
        assert [tensor._version for tensor in args] == before, label

    race(f"custom_op/{name}", {label: lambda call=call: call(*args) for label, call in callables.items()})


def test_version_bump(race: Race) -> None:
    schema = custom_op("bench_fastexec::bumped", fourteen, mutates_args=("a",)).overload._schema
    args = arguments_for(fourteen)
    pick = mutated_tensors(schema)

    def before() -> None:
        for argument, value in zip(schema.arguments, args, strict=True):
            if argument.alias_info is not None and argument.alias_info.is_write:
                torch.autograd.graph.increment_version(value)

    def after() -> None:
        dispatcher.increment_versions(pick(args))

    contenders: dict[str, Callable[[], Any]] = {"before": before, "after": after}
    for count, bump in enumerate(contenders.values(), start=1):
        bump()
        assert [tensor._version for tensor in args] == [count] + [0] * 13

    race("technique/version bump", contenders)

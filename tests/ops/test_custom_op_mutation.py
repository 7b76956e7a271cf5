"""Exactly the mutated tensors get a new version, however the op is called."""

import ctypes

import pytest
import torch
from torch import Tensor

from fastexec.ops import custom_op, direct_call
from tests.ops.test_custom_op import twins

SPELLINGS = {
    "object": lambda op: op,
    "overload": lambda op: op.overload,
    "packet": lambda op: op.overload.overloadpacket,
    "direct_call": lambda op: direct_call(op.overload),
}


@pytest.fixture(params=SPELLINGS)
def spell(request):
    return SPELLINGS[request.param]


MIXED = "(Tensor a, Tensor(a!) b, Tensor(b!)[] c, Tensor(c!)? d=None, Tensor(d!)?[]? e=None, int n=0) -> ()"


@pytest.mark.parametrize(
    ("call", "bumped"),
    [
        (lambda op, t: op(t[0], t[1], []), [0, 1, 0, 0, 0]),
        (lambda op, t: op(t[0], t[1], t[2:4], None), [0, 1, 1, 1, 0]),
        (lambda op, t: op(t[0], t[1], (t[2],), t[3], [None, t[4]]), [0, 1, 1, 1, 1]),
        (lambda op, t: op(t[0], t[1], [], n=1), [0, 1, 0, 0, 0]),
        (lambda op, t: op(e=[t[0]], c=[], b=t[2], a=t[1]), [1, 0, 1, 0, 0]),
        (lambda op, t: op(t[0], t[1], [], d=t[4]), [0, 1, 0, 0, 1]),
        (lambda op, t: op(t[0], t[1], [t[1]]), [0, 2, 0, 0, 0]),
        (lambda op, t: op(t[0][:1], t[1][:1], [t[2].detach()]), [0, 1, 1, 0, 0]),
    ],
)
def test_optional_list_and_keyword_arguments(spell, call, bumped):
    op = custom_op("ours::mixed", lambda *args: None, mutates_args=list("bcde"), schema=MIXED)
    tensors = [torch.zeros(2) for _ in bumped]
    for calls in (1, 2):
        call(spell(op), tensors)
        assert [tensor._version for tensor in tensors] == [calls * count for count in bumped]


def test_unknown_means_every_tensor(spell):
    def body(a: Tensor, n: int, b: list[Tensor], c: Tensor | None) -> None:
        pass

    a, b, c = (torch.zeros(1) for _ in range(3))
    spell(twins(body, mutates_args="unknown")[0])(a, 1, [b], c)
    assert (a._version, b._version, c._version) == (1, 1, 1)


def through_torch(x: Tensor) -> None:
    x.zero_()


def through_numpy(x: Tensor) -> None:
    x.numpy()[:] = 0


def through_pointer(x: Tensor) -> None:
    ctypes.memset(x.data_ptr(), 0, x.nbytes)


def then_fails(x: Tensor) -> None:
    x.zero_()
    raise KeyError("halfway")


@pytest.mark.parametrize("body", [through_torch, through_numpy, through_pointer])
def test_backward_after_a_write_raises(spell, body):
    ours, theirs = twins(body, mutates_args=["x"])
    messages = []
    for op in (spell(ours), theirs):
        saved = torch.ones(4)
        loss = (torch.ones(4, requires_grad=True) * saved).sum()
        op(saved[2:])
        assert saved.tolist() == [1, 1, 0, 0]
        with pytest.raises(RuntimeError, match="modified by an inplace operation") as caught:
            loss.backward()
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_a_kernel_that_fails_has_still_bumped(spell):
    ours, theirs = twins(then_fails, mutates_args=["x"])
    x, y = torch.ones(1), torch.ones(1)
    for op, tensor in ((spell(ours), x), (theirs, y)):
        with pytest.raises(KeyError):
            op(tensor)
    assert x._version == y._version > 0


@pytest.mark.parametrize("inference_mode", [False, True])
def test_inference_tensors_beside_normal_ones(spell, inference_mode):
    def body(a: Tensor, b: Tensor) -> None:
        through_pointer(a)
        through_pointer(b)

    with torch.inference_mode():
        unversioned = torch.ones(1)
    normal = torch.ones(1)
    op = spell(twins(body, mutates_args=["a", "b"])[0])
    with torch.inference_mode(inference_mode):
        op(unversioned, normal)
    assert (unversioned.item(), normal.item(), normal._version) == (0, 0, 1)


def test_an_op_inside_an_op(spell):
    versions = []
    for index, inner in enumerate(twins(through_numpy, mutates_args=["x"])):
        outer = twins(lambda x, inner=inner: inner(x), mutates_args=["x"], schema="(Tensor(a!) x) -> ()")[index]
        x = torch.ones(1)
        (outer if index else spell(outer))(x)
        versions.append(x._version)
    assert versions[0] == versions[1] > 0

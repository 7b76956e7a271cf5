"""What libraries such as TorchRL, Pyro and GPyTorch do around their tensor work is traced, or left to Python."""

import contextvars
import pickle
import sys
import types

import torch
from torch import nn

from tests.python_harness import traced, untraceable

X = torch.arange(3.0)
MODE = contextvars.ContextVar("mode", default="off")


@traced
def test_attributes_of_tensors(jit):
    weight = nn.Parameter(X.clone())

    @jit
    def tagged(x, name):
        weight.user, result = name, x * 2
        assert not hasattr(result, "origin")
        result.origin, result.itself = x, result
        return result.origin + result, result

    for name in ("one", "two", "one"):
        total, result = tagged(X, name)
        yield total, result.origin is X, result.itself is result, weight.user


@traced
def test_a_hash_that_is_written_in_python(jit):
    class Named:
        def __init__(self, name):
            self.name = name

        def __hash__(self):
            return hash(self.name)

    first = Named("a")

    @jit
    def is_found_after_renaming(name):
        seen = set()
        seen.add(first)
        return X * (first in seen), len(seen) + len(name)

    for first.name in ("a", "b"):
        yield is_found_after_renaming("a")


@traced
def test_a_context_variable_that_stays_set(jit):
    switch = jit(lambda mode: (MODE.set(mode) and None, X + len(MODE.get())))
    context = contextvars.copy_context()
    yield from ((context.run(switch, mode), context[MODE]) for mode in ("on", "other", "on"))


@untraceable
def test_a_token_that_outlives_the_call(jit):
    def story():
        token = jit(lambda: MODE.set("on"))()
        seen = MODE.get()
        MODE.reset(token)
        return seen, MODE.get()

    yield contextvars.copy_context().run(story)


@traced
def test_pickled_options_as_a_key(jit):
    key_of = jit(lambda **options: pickle.dumps(options))
    yield key_of(), key_of(upper=True, jitter=0.5), key_of(upper=False, jitter=0.5), key_of(name="a")


@untraceable
def test_other_pickles(jit):
    yield jit(lambda name: pickle.dumps({name: name}))("same")


def caller():
    frame = sys._getframe(1)
    return frame.f_code.co_name, frame.f_lineno, isinstance(frame, types.FrameType)


@traced
def test_the_line_of_a_caller(jit):
    yield jit(lambda x: (x + 1, caller()))(X)


@untraceable
def test_a_frame_that_the_tracer_skips(jit):
    class Curious(nn.Module):
        def forward(self):
            return sys._getframe(1).f_code.co_name

    module = Curious()
    yield jit(lambda: module())()


@untraceable
def test_the_variables_of_a_frame(jit):
    yield jit(lambda x: sorted(sys._getframe().f_locals))(X)

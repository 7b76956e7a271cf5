"""The work between the `yield`s of a jitted generator function runs as programs."""

import gc

import pytest
import torch
from torch import nn

import fastexec
from tests.entry.harness import calls_of, compare, program_runs
from tests.step_harness import BOTH, raised


def streamed(story):
    def test(compile):
        (jitted,) = compare(story, compile, most_traces=12)
        assert program_runs(jitted) >= 8, fastexec.explain(jitted)

    return BOTH(test)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)

    def stream(self, token, count=6, *, temperature=1.0):
        with torch.no_grad():
            for _ in range(count):
                token = (self.head(self.embedding(token)) / temperature).softmax(-1).multinomial(1)[0]
                yield token.item()

    @torch.no_grad()
    def decorated(self, token):
        for _ in range(6):
            token = self.head(self.embedding(token).tanh()).argmax(-1)
            yield token.item()


@streamed
def test_tokens_are_made_when_they_are_asked_for(jit):
    stream = jit(Decoder().stream)
    for options in ({}, {"temperature": 0.5}):
        yield from ((token, torch.is_grad_enabled()) for token in stream(torch.tensor([1]), **options))


@streamed
def test_a_generator_under_a_decorator(jit):
    stream = jit(Decoder().decorated)
    for _ in range(3):
        yield [(token, torch.is_grad_enabled()) for token in stream(torch.tensor([1]))]


@streamed
def test_send_throw_close_and_return(jit):
    log = []

    @jit
    def average(mean, *rest):
        def blend(x):
            return 0.9 * mean + 0.1 * x

        try:
            while (x := (yield mean)) is not None:
                mean = blend(x).tanh()
        except KeyError:
            yield -mean
        finally:
            log.append(len(rest))
        return mean * 2

    for end in (lambda it: it.send(None), lambda it: it.throw(KeyError), lambda it: it.close()):
        running = average(torch.zeros(2), 1, 2)
        yield next(running), [running.send(torch.rand(2)) for _ in range(4)], running.__name__
        try:
            yield end(running), list(log)
        except StopIteration as stop:
            yield stop.value, list(log)
        running.close()
    yield raised(average)


def test_a_generator_outlives_its_jitted_function():
    def doubling(x):
        for _ in range(3):
            yield (x := x * 2)

    items = fastexec.jit(doubling)(torch.ones(()))
    gc.collect()
    assert [each.item() for each in items] == [2, 4, 8]


def test_explain_counts_its_calls():
    jitted = fastexec.jit(lambda x: (yield x.sin()))
    assert [len(list(jitted(torch.ones(2)))) for _ in range(3)] == [1, 1, 1]
    assert calls_of(jitted)["native"] == 3


def test_yield_from_is_left_to_python():
    def chained(rows):
        yield from rows

    with pytest.warns(fastexec.FallbackWarning, match="generator"):
        assert len(list(fastexec.jit(chained)(torch.ones(3, 2)))) == 3

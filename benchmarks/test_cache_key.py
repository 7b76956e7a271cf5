"""The cost of a program's cache key, for four transformer blocks."""

import contextlib
import logging

import pytest

import fastexec
from benchmarks.workloads import gpt_blocks
from fastexec.cache.keys import key_of
from fastexec.codegen.encoding import Encoder
from fastexec.thunder.fusion import regions_in
from fastexec.thunder.regions import graph_of

import thunder

logger = logging.getLogger("fastexec")


@pytest.fixture
def key():
    model, args = gpt_blocks()
    jitted = fastexec.jit(model.requires_grad_(False), compile=True)
    jitted(*args)
    data = Encoder(graph_of(regions_in(thunder.last_traces(jitted))[0].trace)).data
    return lambda: key_of(data, False, "avx2")


@contextlib.contextmanager
def logging_at(level):
    """Set the level, and drop the records: the cost of a handler is not the key's."""
    before = logger.level, logger.propagate
    logger.setLevel(level)
    logger.propagate = False
    try:
        yield
    finally:
        logger.setLevel(before[0])
        logger.propagate = before[1]


def test_technique(race, key):
    """Before, the lines were made whether or not anyone read them, as they now are only under DEBUG."""

    def key_at(level):
        with logging_at(level):
            return key()

    before, after = (lambda: key_at(logging.DEBUG)), (lambda: key_at(logging.WARNING))
    assert (before().digest, len(before().lines) > 200, after().lines) == (after().digest, True, ())
    race("technique/cache key", {"before": before, "after": after})

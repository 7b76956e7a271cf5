"""The cost of a region's cache key, for a region the size of a six-layer encoder."""

import contextlib
import copy
import logging

import pytest
import torch
from torch._inductor import config

from fastexec.compiler import Region
from fastexec.compiler.key import debug_lines, key_of
from fastexec.compiler.region import Spec

logger = logging.getLogger("fastexec")


@pytest.fixture
def key():
    source = "".join(f"    t{line + 1} = linear(t{line}, w{line % 100})\n" for line in range(200))
    schemas = tuple(str(op.default._schema) for op in (torch.ops.aten.linear, torch.ops.aten.layer_norm))
    region, inputs = Region(print, source, schemas), [Spec.of(torch.empty(384, 384))] * 100
    return lambda: key_of(region, inputs, True, 1)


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
    settings = config.get_config_copy()

    def before():
        copied = {name: copy.deepcopy(value) for name, value in settings.items()}
        return copied, list(debug_lines(key()))

    with logging_at(logging.WARNING):
        assert len(before()[1]) > 300
        race("technique/cache key", {"before": before, "after": key})


def test_debug_lines(race, key):
    def key_at(level):
        with logging_at(level):
            return key()

    assert key_at(logging.WARNING) == key_at(logging.DEBUG)
    race("cache key", {"DEBUG off": lambda: key_at(logging.WARNING), "DEBUG on": lambda: key_at(logging.DEBUG)})

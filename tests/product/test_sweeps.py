"""A seeded share of `make sweep`."""

import pytest

from tests.sweeps import databases, programs
from tests.sweeps.routes import BACKENDS, EXECUTORS, sweep


@pytest.mark.parametrize(
    ("cases", "share", "routes"),
    [
        (databases.operator_cases, 0.04, EXECUTORS),
        (databases.operator_cases, 0.006, BACKENDS),
        (databases.module_cases, 0.08, EXECUTORS),
        (programs.cases, 0.03, EXECUTORS),
        (programs.cases, 0.003, BACKENDS),
    ],
    ids=["operators", "operators through Dynamo", "modules", "programs", "programs through Dynamo"],
)
def test_no_difference_and_mostly_native(cases, share, routes):
    counts, faults = sweep(cases(seed=1, share=share), routes)
    assert not faults, "\n".join(faults)
    for found in counts.values():
        assert found["native"] >= 0.8 * (found.total() - found["raises"]) > 0, found

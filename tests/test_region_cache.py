"""The key of the region cache, and the cache in memory."""

import copy
import dataclasses
import gc
import logging
from pathlib import Path

import pytest
import torch
from torch._inductor import config

from fastexec.compiler import compile_region, compiled, key, machine
from fastexec.compiler.key import key_of
from fastexec.compiler.region import Spec
from tests.compiler_harness import decline, region_of

REGION = region_of("x", "return (x + 1,)")
SPEC = Spec.of(torch.ones(2, 3))


def digest(region=REGION, spec=SPEC, native=True, threads=1):
    return key_of(region, [spec], native, threads).digest


@pytest.fixture(autouse=True)
def empty_memory(monkeypatch):
    monkeypatch.setenv("FASTEXEC_CACHE_SIZE_MB", "0")
    compiled.clear_memory_cache()


def test_equal_regions_compile_once():
    x = torch.ones(3)
    before = digest()
    first = compile_region(region_of("x", "return (x + 1,)"), [x])
    second = compile_region(region_of("x", "return (x + 1,)"), [torch.nn.Parameter(torch.zeros(3))])
    assert (first.origin, second.origin) == ("compiled", "memory")
    assert first.source == second.source
    assert {"key", "dynamo", "aot_autograd", "inductor", "link", "build"} <= first.seconds.keys()
    assert second.seconds.keys() == {"key"}
    assert second.bind(decline, single=True)(x).tolist() == [2, 2, 2]
    assert digest() == before


def test_the_key_covers_the_region_and_its_options():
    digests = [
        digest(),
        digest(region=region_of("x", "return (x + 2,)")),
        digest(region=dataclasses.replace(REGION, schemas=("aten::add(Tensor self) -> Tensor",))),
        digest(region=dataclasses.replace(REGION, bumps=((0, 1),))),
        digest(spec=SPEC._replace(sizes=(1, 3))),
        digest(spec=SPEC._replace(strides=(1, 2))),
        digest(spec=SPEC._replace(dtype=torch.float64)),
        digest(spec=SPEC._replace(device=torch.device("meta"))),
        digest(native=False),
        digest(threads=2),
    ]
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize(
    "change",
    [
        lambda: config.patch({"cpp.simdlen": 256}),
        lambda: config.patch({"cpp.cxx": ["clang++"]}),
        lambda: config.patch(unroll_reductions_threshold=3),
        lambda: torch.device("meta"),
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ],
)
def test_the_key_covers_config(change):
    before = digest()
    with change():
        assert digest() != before
    assert digest() == before


@pytest.mark.parametrize(
    ("setter", "other", "usual"),
    [(torch.set_default_dtype, torch.float64, torch.float32), (torch.use_deterministic_algorithms, True, False)],
)
def test_the_key_covers_torchs_switches(setter, other, usual):
    before = digest()
    setter(other)
    try:
        assert digest() != before
    finally:
        setter(usual)


@pytest.mark.parametrize(("part", "other"), [("versions", ("9",)), ("own_version", "9"), ("_cpu_model", ("9",))])
def test_the_key_covers_versions_and_the_cpu(monkeypatch, part, other):
    before = digest()
    monkeypatch.setattr(machine, part, lambda: other)
    assert digest() != before


def test_the_key_covers_the_gpu(monkeypatch):
    digests = set()
    for model in ("one", "another"):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device, model=model: model)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        digests.add(digest(spec=SPEC._replace(device=torch.device("cuda", 0))))
        machine.accelerator.cache_clear()
    assert len(digests) == 2


def test_settings_that_do_not_reach_the_code_leave_the_key_alone():
    before = digest()
    with config.patch({"compile_threads": 7, "freezing": True, "trace.enabled": True}):
        assert digest() == before


def test_nothing_is_cached_under_a_custom_pass():
    graphs = []
    with config.patch(post_grad_custom_post_pass=lambda graph: graphs.append(graph)):
        origins = [compile_region(REGION, [torch.ones(3)]).origin for _ in range(2)]
    assert (origins, len(graphs)) == (["compiled"] * 2, 2)


def test_only_mutable_settings_are_copied(monkeypatch):
    immutable, mutable = ("a compiler", None), ["a pass"]
    with config.patch({"cpp.cxx": immutable, "reorder_for_compute_comm_overlap_passes": mutable}):
        monkeypatch.setattr(copy, "deepcopy", lambda *args: pytest.fail("the config was deep-copied"))
        changed = dict(key_of(REGION, [SPEC], True, 1).components["inductor config"])
        monkeypatch.undo()
    mutable.append("later")
    assert changed["cpp.cxx"] is immutable
    assert changed["reorder_for_compute_comm_overlap_passes"] == ("a pass",)


def test_debug_lines_are_not_computed_above_debug(monkeypatch, caplog):
    for function in ("debug_lines", "_differences"):
        monkeypatch.setattr(key, function, lambda *args: pytest.fail("debug text was computed"))
    with caplog.at_level(logging.INFO, "fastexec"):
        origins = [compile_region(REGION, [torch.ones(size)]).origin for size in (3, 4, 3)]
    assert origins == ["compiled", "compiled", "memory"]
    assert not [record for record in caplog.records if record.name == "fastexec"]


def test_debug_lines_show_which_component_differed(caplog):
    compile_region(REGION, [torch.ones(3)])
    with caplog.at_level(logging.DEBUG, "fastexec"):
        compile_region(REGION, [torch.ones(4)])
    lines, miss = (record.getMessage() for record in caplog.records if record.name == "fastexec")
    assert all(f"] {name}[0]: " in lines for name in ("source", "inputs", "options", "torch config", "versions", "cpu"))
    assert miss.count("differed") == 1
    assert "inputs differed: [Spec(sizes=(3,)" in miss
    assert "became [Spec(sizes=(4,)" in miss


def test_memory_is_bounded_and_keeps_the_recently_used(monkeypatch):
    monkeypatch.setattr(compiled, "MEMORY_ENTRIES", 2)
    results = [compile_region(REGION, [torch.ones(size)]) for size in (3, 4, 3, 5, 3, 4)]
    assert [result.origin == "memory" for result in results] == [False, False, True, False, True, False]
    assert results[1].bind(decline, single=True)(torch.ones(4)).tolist() == [2] * 4


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads the process's mappings")
def test_a_forgotten_region_is_unloaded():
    def libraries():
        gc.collect()
        return {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if ".main.so" in line}

    compile_region(REGION, [torch.ones(3)])
    before = libraries()
    run = compile_region(region_of("x", "return (x * 53,)"), [torch.ones(3)]).bind(decline, single=True)
    (library,) = libraries() - before
    compiled.clear_memory_cache()
    assert run(torch.ones(3)).tolist() == [53] * 3
    del run
    assert library not in libraries()

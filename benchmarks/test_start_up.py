"""Compile time and memory in a new process, from empty caches and after a restart."""

import compileall
import functools
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import pytest

import fastexec
from fastexec.runtime import build, library


def in_new_process(caches, *args):
    # Inductor keeps its precompiled headers in the temporary folder, wherever its cache is.
    folders = {
        "TORCHINDUCTOR_CACHE_DIR": caches / "inductor",
        "FASTEXEC_CACHE_DIR": caches / "fastexec",
        "TMPDIR": caches,
    }
    caches.mkdir(exist_ok=True)
    environment = os.environ | {name: str(folder) for name, folder in folders.items()}
    command = [sys.executable, "-m", "benchmarks.start_up", *map(str, args)]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


ROUTES = {"none": "eager", "eager": "Dynamo alone", "inductor": "torch.compile"}


def start_and_restart(caches, backend):
    cold = in_new_process(caches, "serve", backend)
    warm = cold if backend in ("none", "eager") else in_new_process(caches, "serve", backend)
    if backend not in ROUTES:
        assert all("calls: 100 natively" in each["explanation"] for each in (cold, warm))
        assert "from the disk cache" in warm["explanation"]
        assert "building programs" not in warm["explanation"]
    return {
        "first query, s": cold["seconds"][0],
        "first five, s": cold["seconds"][-1],
        "first query after a restart, s": warm["seconds"][0],
        "first five after a restart, s": warm["seconds"][-1],
        "peak memory, MB": cold["megabytes"],
    }


def test_minilm(record, tmp_path):
    """Five queries of different lengths. "Dynamo alone" is `backend="eager"`, which no backend can beat."""
    compileall.compile_dir(Path(fastexec.__file__).parent, quiet=1)  # as pip does when it installs a package
    for part in build.parts([library.instruction_set()]):  # as a wheel has them
        build.path_of(part)

    def measure():
        runs = defaultdict(list)
        for turn, backend in enumerate(["none", "inductor", *["eager", "fastexec", "fastexec_compile"] * 5]):
            runs[ROUTES.get(backend, backend)].append(start_and_restart(tmp_path / str(turn), backend))
        return {name: {key: median(run[key] for run in each) for key in each[0]} for name, each in runs.items()}

    record("MiniLM start-up/*", "", measure)


def test_long_run(record, tmp_path):
    measure = functools.partial(in_new_process, tmp_path, "long_run", "fastexec_compile")
    record("Memory over 10,000 requests of changing length/a BERT of one layer, 64 wide", "MB", measure)


@pytest.mark.parametrize("backend", ["fastexec", "fastexec_compile"])
def test_scaling(record, tmp_path, backend):
    def measure():
        runs = {count: in_new_process(tmp_path, "blocks", backend, count) for count in (4, 40)}
        units = {"seconds": "s", "megabytes": "MB"}
        return {f"{count} blocks, {unit}": run[key] for key, unit in units.items() for count, run in runs.items()}

    record(f"compile cost/{backend}", "", measure)

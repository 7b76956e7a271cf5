"""Compile time in a new process, from empty caches and after a restart."""

import compileall
import json
import os
import subprocess
import sys
from pathlib import Path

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


@pytest.mark.parametrize("backend", [*ROUTES, "fastexec", "fastexec_compile"])
def test_minilm(record, tmp_path, backend):
    """Five queries of different lengths. "Dynamo alone" is `backend="eager"`, which no backend can beat."""
    compileall.compile_dir(Path(fastexec.__file__).parent, quiet=1)  # as pip does when it installs a package
    for part in build.parts([library.instruction_set()]):  # as a wheel has them
        build.path_of(part)

    def measure():
        cold = in_new_process(tmp_path, "serve", backend)
        warm = cold if backend in ("none", "eager") else in_new_process(tmp_path, "serve", backend)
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

    record(f"MiniLM start-up/{ROUTES.get(backend, backend)}", "", measure)


@pytest.mark.parametrize("backend", ["fastexec", "fastexec_compile"])
def test_scaling(record, tmp_path, backend):
    def measure():
        runs = {count: in_new_process(tmp_path, "blocks", backend, count) for count in (4, 40)}
        units = {"seconds": "s", "megabytes": "MB"}
        return {f"{count} blocks, {unit}": run[key] for key, unit in units.items() for count, run in runs.items()}

    record(f"compile cost/{backend}", "", measure)

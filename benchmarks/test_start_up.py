"""Compile time in a new process, from empty caches and after a restart."""

import json
import os
import subprocess
import sys

import pytest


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


@pytest.mark.parametrize("backend", ["inductor", "fastexec", "fastexec_compile"])
def test_minilm(record, tmp_path, backend):
    def measure():
        cold = in_new_process(tmp_path, "serve", backend, 9, 6, 12, 15)
        warm = in_new_process(tmp_path, "serve", backend, 9)
        if backend == "fastexec_compile":
            assert "compiled" in cold["regions"]
            assert set(warm["regions"]) - {"lean"} == {"compiled, from the disk cache"}
        first, *_, last = cold["seconds"]
        return {"first length": first, "all four lengths": last, "first length, after a restart": warm["seconds"][0]}

    record(f"MiniLM start-up/{'torch.compile' if backend == 'inductor' else backend}", "s", measure)


@pytest.mark.parametrize("backend", ["fastexec", "fastexec_compile"])
def test_scaling(record, tmp_path, backend):
    def measure():
        runs = {count: in_new_process(tmp_path, "blocks", backend, count) for count in (4, 40)}
        units = {"seconds": "s", "megabytes": "MB"}
        return {f"{count} blocks, {unit}": run[key] for key, unit in units.items() for count, run in runs.items()}

    record(f"compile cost/{backend}", "", measure)

"""Whole scripts, imports included: in eager, jitted with an empty disk cache, and jitted again."""

import compileall
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import pytest
import torch

import fastexec
from benchmarks.scripts import SCRIPTS
from fastexec.runtime import build, library

TURNS = 3


def run(name, route, folder):
    """Returns the seconds that the process took, its result and its last line."""
    file, environment = folder / "result.pt", os.environ | {"FASTEXEC_CACHE_DIR": str(folder), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "benchmarks.scripts", name, route, file]
    started = time.perf_counter()
    said = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - started, torch.load(file), said.splitlines()[-1]


@pytest.mark.parametrize("name", SCRIPTS)
def test_script(record, tmp_path, name):
    compileall.compile_dir(Path(fastexec.__file__).parent, quiet=1)  # as pip does when it installs a package
    for part in build.parts([library.instruction_set()]):  # as a wheel has them
        build.path_of(part)
    torch.manual_seed(0)
    expected = SCRIPTS[name](lambda function: function)  # which also downloads its model

    def measure():
        seconds = defaultdict(list)
        for turn in range(TURNS):
            (folder := tmp_path / str(turn)).mkdir()
            for column, route in (("eager", "eager"), ("cold", "jit"), ("again", "jit")):
                taken, result, last_line = run(name, route, folder)
                torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)
                assert (last_line == "with Thunder") == (column == "cold")
                seconds[column].append(taken)
        return {column: median(each) for column, each in seconds.items()}

    record(f"whole scripts/{name}", "s", measure)

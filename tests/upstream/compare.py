"""Runs Thunder's own tests on stock Thunder and with each of our executors, and compares.

python -m tests.upstream.compare [EXECUTOR...]

Fails if a test that passes on stock Thunder fails with ours and is not in expected.toml, or the other way round.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

MODULES = ("test_core", "test_jit_general", "test_autocast", "test_update_aliases", "test_inplace_copy")
HERE = Path(__file__).parent


def outcomes(executor):
    """For each test that ran: None if it passed, else its error."""
    tests = Path(importlib.util.find_spec("thunder").origin).parent / "tests"
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=no",
            "-p",
            "tests.upstream.plugin",
            "-p",
            "no:cacheprovider",
        ]
        command += [
            "-c",
            os.devnull,
            "--rootdir",
            tests,
            "--junitxml=report.xml",
            *(tests / f"{each}.py" for each in MODULES),
        ]
        environment = os.environ | {
            "FASTEXEC_ADD": executor,
            "PYTHONPATH": str(HERE.parent.parent),
            "OMP_NUM_THREADS": "1",
        }
        subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=False)
        cases = list(ElementTree.parse(Path(folder) / "report.xml").iter("testcase"))
    return {
        f"{case.get('classname').rpartition('.')[2]}::{case.get('name')}": next(
            (problem.get("message") or "failed" for problem in case if problem.tag in ("failure", "error")), None
        )
        for case in cases
        if case.find("skipped") is None
    }


def main(executors):
    listed = tomllib.loads((HERE / "expected.toml").read_text())
    expected = [test for group in listed["group"] for test in group["tests"]]
    with ThreadPoolExecutor(2) as pool:
        *ours, stock = pool.map(outcomes, [*executors, ""])
    passing = [name for name, error in stock.items() if error is None]
    surprises, used = 0, set()
    for executor, results in zip(executors, ours, strict=True):
        failing = {name: results.get(name, "did not run") for name in passing if results.get(name, "did not run")}
        print(f"{executor}: {len(passing) - len(failing)} of the {len(passing)} tests that pass on stock Thunder pass")
        for name, error in failing.items():
            matches = {each for each in expected if name == each or name.startswith((f"{each}[", f"{each}_torch_cpu"))}
            used |= matches
            if not matches:
                surprises += 1
                print(f"  not listed: {name}: {' '.join(error.split())[:200]}")
    stale = sorted(set(expected) - used) if len(executors) > 1 else []
    print(*(f"listed, but passes: {name}" for name in stale), sep="\n")
    return 1 if surprises or stale or not passing else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["fastexec", "fastexec_compile"]))

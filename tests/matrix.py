"""Runs the tests on each supported torch and Python, in environments that uv keeps under .matrix/.

python -m tests.matrix [--only py3.11-torch2.9.1 ...] [PYTEST ARGUMENTS]
"""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PYTHONS, TORCHES = ("3.11", "3.13"), ("2.9.1", "2.13.0", "2.16.0")
ENVIRONMENTS = {f"py{python}-torch{torch}": (python, torch) for python in PYTHONS for torch in TORCHES}


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], cwd=ROOT, check=True)


def passes(name, pytest_arguments):
    (python, torch), folder = ENVIRONMENTS[name], ROOT / ".matrix" / name
    if not folder.exists():
        uv("venv", "--python", python, folder)
    uv("pip", "install", "--python", folder, f"torch=={torch}", "pip", "--editable", ".[test]")
    print(f"\n{name}", flush=True)
    command = [folder / "bin" / "python", "-m", "pytest", "-q", "--numprocesses", "2", "--dist", "loadfile"]
    return subprocess.run([*command, *pytest_arguments], cwd=ROOT, check=False).returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=ENVIRONMENTS)
    options, rest = parser.parse_known_args()
    results = {name: passes(name, rest) for name in options.only or ENVIRONMENTS}
    print(*(f"{name}: {'passed' if passed else 'FAILED'}" for name, passed in results.items()), sep="\n")
    sys.exit(not all(results.values()))

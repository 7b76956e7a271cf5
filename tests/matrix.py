"""Runs the tests on the oldest and the newest Python and torch, in environments that uv keeps under .matrix/.

python -m tests.matrix [--only py3.11-torch2.9.1 ...] [PYTEST ARGUMENTS]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAIRS = (("3.11", "2.9.1"), ("3.13", "2.16.0"))
ENVIRONMENTS = {f"py{python}-torch{torch}": (python, torch) for python, torch in PAIRS}
PYTEST = ("-m", "pytest", "-q", "--numprocesses", "2", "--dist", "loadfile", "-m", "not one_version")


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], cwd=ROOT, check=True)


def passes(name, pytest_arguments):
    (python, torch), folder = ENVIRONMENTS[name], ROOT / ".matrix" / name
    if not folder.exists():
        uv("venv", "--python", python, folder)
    uv("pip", "install", "--python", folder, f"torch=={torch}", "pip", "--editable", ".[test]")
    if torch == "2.9.1":  # torchao needs a newer one, and transformers would import it
        uv("pip", "uninstall", "--python", folder, "torchao")
    print(f"\n{name}", flush=True)
    commands = ("-m", "fastexec.runtime"), (*PYTEST, *pytest_arguments)
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # uv installs no bytecode
    runs = (subprocess.run([folder / "bin" / "python", *each], cwd=ROOT, env=environment) for each in commands)
    return all(each.returncode == 0 for each in runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=ENVIRONMENTS)
    options, rest = parser.parse_known_args()
    results = {name: passes(name, rest) for name in options.only or ENVIRONMENTS}
    print(*(f"{name}: {'passed' if passed else 'FAILED'}" for name, passed in results.items()), sep="\n")
    sys.exit(not all(results.values()))

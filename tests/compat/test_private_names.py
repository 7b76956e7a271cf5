import ast
import json
import re
from pathlib import Path

import pytest

import fastexec
from tests.processes import run

PACKAGE = Path(fastexec.__file__).parent


def attempts(*arguments):
    # CUDA cannot be used after a fork.
    return json.loads(run("-m", "tests.missing_names", *arguments, CUDA_VISIBLE_DEVICES="").stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def outcomes():
    return attempts()


def test_this_torch_has_every_private_name():
    whole = attempts("whole")["whole"]
    assert (whole["error"], whole["said"]) == (None, [])
    assert all(whole["probed"].values())


@pytest.mark.one_version
def test_every_probe_is_tried(outcomes):
    text = "".join(file.read_text() for file in (PACKAGE / "compat").glob("*.py"))
    written = set(re.findall(r'(?<!f)"(torch[\w.]*:[\w.]+)"', text))
    assert len(written) > 80
    assert written - outcomes["without"].keys() == set()


@pytest.mark.one_version
def test_without_any_one_name_the_results_are_right(outcomes):
    assert {path: outcome["error"] for path, outcome in outcomes["without"].items() if outcome["error"]} == {}


@pytest.mark.one_version
def test_a_missing_name_is_reported_once(outcomes):
    for path, outcome in outcomes["without"].items():
        (message,) = outcome["said"]
        assert message.startswith(f"fastexec: {path.replace(':', '.')} is missing here, so ")


def test_only_compat_reaches_for_private_names():
    found = [
        f"{file.name}: {ast.unparse(node)}"
        for file in PACKAGE.rglob("*.py")
        if file.parent.name != "compat"
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom)
        and re.match(r"(import |from )?(torch|aten|thunder)\b[\w.]*(\.| import )_(?!_)", ast.unparse(node))
    ]
    assert found == []

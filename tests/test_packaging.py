"""Installed outside the checkout, the package does its main job."""

import shutil
import subprocess

import pytest

from tests.processes import ROOT, run, run_code

pytest.importorskip("pip")
PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")
MAIN_JOB = """
    import pathlib, sys, warnings, torch
    warnings.filterwarnings("error", "fastexec")
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.GELU()).requires_grad_(False), torch.ones(2, 3)
    assert "fastexec" not in sys.modules
    for backend in ("fastexec", "fastexec_compile"):
        torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))
    import fastexec
    jitted = fastexec.jit(model, compile=True, strict=True)
    torch.testing.assert_close(jitted(x), model(x))
    assert "check_guards" in fastexec.explain(jitted) and "operations, compiled" in fastexec.explain(jitted)
    print(pathlib.Path(fastexec.__file__).parent)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(tmp_path, source):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT / "fastexec", checkout / "fastexec", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, checkout)
        (package,) = tmp_path.glob("fastexec-*.whl")
    else:
        for command in (
            ("init", "-q"),
            ("add", "."),
            ("-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "All"),
        ):
            subprocess.run(["git", *command], cwd=checkout, check=True)
        package = f"git+{checkout.as_uri()}"
    run(*PIP, "install", *OFFLINE, "--target", site, package)
    shutil.rmtree(checkout)
    assert run_code(MAIN_JOB, cwd=tmp_path, PYTHONPATH=str(site)).stdout.strip() == str(site / "fastexec")
    assert (site / "fastexec" / "py.typed").exists()

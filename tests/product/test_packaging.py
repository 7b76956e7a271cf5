"""Installed outside the checkout, the package does its main job."""

import shutil
import subprocess

import pytest

from fastexec.runtime import build, library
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
    report = fastexec.explain(jitted, source=True)
    assert "checked natively" in report and "calls: 1 natively" in report
    torch.testing.assert_close(fastexec.export(model, [(x,)])(x), model(x))
    print(pathlib.Path(fastexec.__file__).parent)
"""
SDIST = "import setuptools.build_meta, sys; setuptools.build_meta.build_sdist(sys.argv[1])"


def copy_parts(root):
    (built := root / "fastexec" / "runtime" / "built").mkdir()
    for part in build.parts([library.instruction_set()]):
        shutil.copy(build.path_of(part), built)


@pytest.mark.parametrize("source", ["wheel", "git", "sdist"])
def test_install(tmp_path, source):
    """The builds themselves take minutes, so the parts that the checkout has built stand in for them.

    A part's name is a digest of its sources, so it is found only if the install has every one of them.
    """
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT / "fastexec", checkout / "fastexec", ignore=shutil.ignore_patterns("__pycache__", "built"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        copy_parts(checkout)
        # The other instruction sets would be built, by a compiler that only writes its output.
        (compiler := tmp_path / "compiler").write_text('for last; do :; done; echo > "$last"')
        run(*PIP, "wheel", *OFFLINE, "-w", tmp_path, checkout, FASTEXEC_WITH_LIBRARY="1", CXX=f"sh {compiler}")
        (package,) = tmp_path.glob("fastexec-*-linux_*.whl")
    elif source == "sdist":
        run("-c", SDIST, tmp_path, cwd=checkout)
        (package,) = tmp_path.glob("fastexec-*.tar.gz")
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
    if source != "wheel":
        copy_parts(site)
    done = run_code(MAIN_JOB, cwd=tmp_path, PYTHONPATH=str(site), PATH="", FASTEXEC_CACHE_SIZE_MB="0")
    assert done.stdout.strip() == str(site / "fastexec")
    assert (site / "fastexec" / "py.typed").exists()

"""A small model from the real wheel, outside the checkout, with an empty PATH and so no compiler, and no cache."""

import json
import shutil

from tests.processes import ROOT, run, run_code

JOB = """
    import functools, json, shutil, torch, fastexec
    from timing import best_seconds
    assert fastexec.__file__.startswith({site!r}) and not shutil.which("c++")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    model = torch.nn.Sequential(*[each for _ in range(6) for each in (torch.nn.Linear(24, 24), torch.nn.GELU())])
    routes = dict(executor=fastexec.jit(model, strict=True), compile_executor=fastexec.jit(model, True, strict=True))
    x = torch.randn(2, 24)
    for route in routes.values():
        torch.testing.assert_close(route(x), model(x))
        assert "calls: 1 natively" in fastexec.explain(route)
    calls = dict((name, functools.partial(route, x)) for name, route in dict(eager=model, **routes).items())
    print(json.dumps(best_seconds(calls, rounds=30)))
"""


def test_wheel(record, tmp_path):
    checkout, site, pip = tmp_path / "checkout", tmp_path / "site", ("-m", "pip", "--quiet")
    shutil.copytree(ROOT / "fastexec", checkout / "fastexec")
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, checkout)
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, checkout, FASTEXEC_WITH_LIBRARY="1")
    run(*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    shutil.rmtree(checkout)
    shutil.copy(ROOT / "examples" / "timing.py", tmp_path)

    def measure():
        bare = {"PATH": "", "CXX": "", "PYTHONPATH": str(site), "FASTEXEC_CACHE_DIR": str(tmp_path / "cache")}
        done = run_code(JOB.format(site=str(site)), cwd=tmp_path, **bare)
        return {name: 1e6 * seconds for name, seconds in json.loads(done.stdout).items()}

    record("from the wheel, with no compiler/MLP of 6 layers of width 24, 2 rows", "µs", measure)

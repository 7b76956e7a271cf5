import pytest
import torch

import fastexec
from fastexec.compat import versions
from tests.processes import run_code

import thunder


def test_import_is_light_and_silent_and_leaves_torch_as_it_was():
    done = run_code("""
        import importlib.util, sys, torch, warnings
        loaded = set(sys.modules)
        with warnings.catch_warnings(action="error"):
            import fastexec
        assert importlib.util.find_spec("thunder") and set(fastexec.__all__) <= set(dir(fastexec))
        assert not {"thunder", "torch._dynamo", "sympy", "fastexec.entry"} & (sys.modules.keys() - loaded)
        import torch._dynamo
        assert {"fastexec", "fastexec_compile"} <= torch._dynamo.backends.registry._COMPILER_FNS.keys()
        before = dict(vars(torch.Tensor)), dict(vars(torch.autograd.Function))
        warnings.simplefilter("error")
        import thunder
        assert thunder.get_executor("fastexec") and thunder.dynamo.thunderfx
        assert sys.modules["thunder.core.rematerialization"].nx is sys.modules["networkx"]
        assert before == (dict(vars(torch.Tensor)), dict(vars(torch.autograd.Function)))
        jitted = thunder.jit(lambda x: x + bool(fastexec.no_autocast), executors=["fastexec"], fastexec_strict=True)
        assert jitted(torch.ones(1)).item() == 2
        assert "calls: 1 natively" in fastexec.explain(jitted)
    """)
    assert (done.stdout, done.stderr) == ("", "")


def test_the_versions_are_checked_when_torch_is_first_needed():
    run_code("""
        import sys, fastexec
        assert "torch" not in sys.modules
        from fastexec.compat import versions
        supported, versions.SUPPORTED["torch"] = versions.SUPPORTED["torch"], "<1"
        for use in ("fastexec.no_autocast", "fastexec.jit", "fastexec.export(abs, [(1,)])", "import thunder"):
            try:
                exec(use)
            except ImportError as error:
                assert "fastexec needs torch<1" in str(error)
            else:
                raise AssertionError(use)
        versions.SUPPORTED["torch"] = supported
        import torch
        assert fastexec.jit(lambda x: x + 1, strict=True)(torch.ones(1)).item() == 2
        assert torch.compile(lambda x: x + 1, backend="fastexec")(torch.ones(1)).item() == 2
    """)


def test_a_failed_import_of_thunder_does_no_harm():
    run_code("""
        import contextlib, torch
        with contextlib.suppress(AttributeError):
            import thunder
        import fastexec
        assert fastexec.jit(lambda x: x + 1, strict=True)(torch.ones(1)).item() == 2
    """)


@pytest.mark.parametrize(
    ("found", "message"),
    [
        ({"torch": "2.8.0+cpu"}, r"needs torch>=2.9.1,<2.17 \(found 2.8.0\+cpu\). Try: pip install"),
        ({"torch": "2.17.0.dev1"}, "found 2.17.0.dev1"),
        ({"lightning-thunder": "0.2.5"}, r"needs lightning-thunder==0.2.6 \(found 0.2.5\)"),
        ({"lightning-thunder": None}, "found none"),
    ],
)
def test_unsupported_versions(found, message):
    with pytest.raises(ImportError, match=message):
        versions.require_supported(versions.installed_versions() | found)


def test_functions_without_our_executors_stay_on_thunders_path():
    jitted = thunder.jit(lambda x: x + 1)
    assert jitted(torch.ones(1)).item() == 2
    assert type(thunder.compile_stats(jitted)) is thunder.CompileStats
    assert "fastexec" not in str(thunder.last_traces(jitted)[-1]).replace(__file__, "")
    with pytest.raises(TypeError, match=r"Pass what fastexec\.jit"):
        fastexec.explain(jitted)

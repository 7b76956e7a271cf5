import pytest
import torch

import fastexec
from fastexec.compat import probe, versions
from tests.processes import run_code

import thunder


def test_import_is_silent_and_leaves_torch_as_it_was():
    done = run_code("""
        import torch, torch._dynamo, warnings
        before = dict(vars(torch.Tensor)), dict(vars(torch.autograd.Function))
        warnings.simplefilter("error")
        import fastexec, thunder
        assert before == (dict(vars(torch.Tensor)), dict(vars(torch.autograd.Function)))
        assert fastexec.jit(lambda x: x + 1)(torch.ones(1)).item() == 2
    """)
    assert (done.stdout, done.stderr) == ("", "")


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


def test_this_torch_has_every_private_name():
    fastexec.jit(lambda x: x + 1, compile=True)(torch.ones(2))
    assert len(probe.PROBED) > 20
    assert [path for path, found in probe.PROBED.items() if not found] == []


WITHOUT = """
    import pkgutil, warnings, torch
    resolve, missing = pkgutil.resolve_name, {missing!r}
    def resolve_all_but_those(path):
        if path.endswith(missing):
            raise AttributeError(path)
        return resolve(path)
    pkgutil.resolve_name = resolve_all_but_those
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import fastexec, thunder
        model = torch.nn.Linear(3, 2)
        jitted = fastexec.jit(model)
        for x in (torch.randn(2, 3), torch.randn(2, 3), torch.randn(3, 2).t(), torch.randn(5, 3)):
            for grad in (True, False):
                with torch.set_grad_enabled(grad):
                    torch.testing.assert_close(jitted(x), model(x))
                    assert jitted(x).requires_grad == grad
            torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), model.weight) for f in (jitted, model)))
        torch.testing.assert_close(torch.compile(model, backend="fastexec")(x), model(x))
    said = [str(each.message) for each in caught if "is missing here" in str(each.message)]
    assert len(said) == len(set(said)) >= len(missing), said
    print(thunder.cache_hits(jitted) > 0)
"""


@pytest.mark.parametrize(
    ("missing", "still_traces"),
    [
        (
            (
                "TensorGuards",
                "GlobalStateGuard",
                "_keep_graph",
                "_FunctionBase.apply",
                "_is_profiler_enabled",
                "_autocast_supported_devices",
                "guard_failures",
                "current_tx",
                "DeviceContext",
            ),
            True,
        ),
        (("_len_torch_dispatch_stack", "_current_level"), False),
        (("fake_tensor:FakeTensorMode", "_device_constructors"), False),
    ],
    ids=["speed", "modes", "tracing"],
)
def test_a_missing_private_name_means_a_slower_correct_path(missing, still_traces):
    assert run_code(WITHOUT.format(missing=missing)).stdout.strip() == str(still_traces)

"""Real restarts, in which Thunder is imported only if something has to be traced."""

import os

from tests.processes import run, run_code

LIBRARY = "def bend(x):\n    return x.sin()\n"
SCRIPT = """
import pickle, sys, threading
import fastexec, library, torch

model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LayerNorm(3)).requires_grad_(False)

@torch.no_grad()
@fastexec.jit(compile=True)
def step(x, scale):
    return library.bend(model(x))[1:] * scale

def serve():
    for rows in range(2, 7):
        x = torch.randn(rows, 3)
        torch.testing.assert_close(step(x, rows / 2), library.bend(model(x))[1:] * (rows / 2))
        assert torch.equal(jitted(x), model(x))
    done.append(True)

jitted, done = pickle.loads(pickle.dumps(fastexec.jit(model))), []
threading.stack_size(128 << 10)
threads = [threading.Thread(target=serve) for _ in range(2)]
[each.start() for each in threads], [each.join() for each in threads]
assert len(done) == 2 and jitted.get_parameter("0.bias").equal(model[0].bias)
print([name for name in ("thunder", "torch._dynamo") if name in sys.modules])
if sys.argv[1:]:
    import thunder
    assert isinstance(jitted, thunder.ThunderModule)
    assert thunder.cache_hits(jitted) + thunder.cache_misses(jitted) == 10
    assert torch.equal(jitted(x := torch.ones(3)), model(x))
    print(fastexec.explain(step), thunder.last_traces(jitted)[-1])
"""


def test_a_restart_imports_neither_thunder_nor_dynamo_until_a_library_is_edited(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (library := tmp_path / "library.py").write_text(LIBRARY)
    options = {"cwd": tmp_path, "FASTEXEC_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    assert run("script.py", **options).stdout.startswith("['thunder'")
    again = run("script.py", "explain", **options).stdout
    assert again.startswith("[]")
    assert "calls: 10 natively" in again and "traces from the disk cache" in again
    before = library.stat()
    library.write_text(LIBRARY.replace("sin", "cos"))
    os.utime(library, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run("script.py", **options).stdout.startswith("['thunder'")


def test_the_first_call_imports_thunder_out_of_sight_of_the_callers_modes():
    code = """
        import sys, warnings, fastexec, torch
        from torch.utils._python_dispatch import TorchDispatchMode

        class Counting(TorchDispatchMode):
            seen = []
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                self.seen.append(str(op))
                return op(*args, **kwargs or {})

        inner, x = fastexec.jit(torch.nn.Tanh()), torch.ones(2)
        outer, state = fastexec.jit(lambda x: inner(x) + 1, fastexec_disk_cache=False), torch.get_rng_state()
        assert "thunder" not in sys.modules
        with torch.inference_mode(), Counting(), warnings.catch_warnings(record=True, action="always") as said:
            outer(x)
        assert Counting.seen == ["aten.tanh.default", "aten.add.Tensor"], Counting.seen
        assert any(each.category is fastexec.FallbackWarning for each in said)
        assert torch.equal(outer(x), x.tanh() + 1) and torch.equal(state, torch.get_rng_state())
        assert "calls: 1 natively" in fastexec.explain(outer)
    """
    run_code(code)

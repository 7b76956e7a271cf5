"""Lightning Thunder executors that remove the host overhead of small PyTorch programs.

Import this before Thunder: it repairs Thunder's import on current torch.
"""

from fastexec.compat import versions

versions.require_supported(versions.installed_versions())

from fastexec import jitting  # noqa: E402, F401
from fastexec.api import backend, recipe  # noqa: E402
from fastexec.api.explanation import explain  # noqa: E402
from fastexec.api.jitting import jit, make_jitted  # noqa: E402
from fastexec.compat import dynamo, thunder_jit  # noqa: E402
from fastexec.errors import FallbackError, FallbackWarning, SlowPathWarning  # noqa: E402
from fastexec.ops import custom_op  # noqa: E402
from fastexec.state import no_autocast  # noqa: E402
from fastexec.thunder.executors import compile_executor, executor, ours_among  # noqa: E402

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "SlowPathWarning",
    "compile_executor",
    "custom_op",
    "executor",
    "explain",
    "jit",
    "no_autocast",
]

thunder_jit.wrap_jit(ours_among, make_jitted)
thunder_jit.wrap_thunderfx(ours_among, backend.for_thunderfx)
thunder_jit.wrap_base_recipe(lambda plugin: isinstance(plugin, recipe.FastexecPlugin))
thunder_jit.register_recipe("fastexec", recipe.FastexecRecipe)
thunder_jit.register_plugin("fastexec", recipe.FastexecPlugin)
dynamo.register_backend("fastexec", backend.lean_backend)
dynamo.register_backend("fastexec_compile", backend.compile_backend)

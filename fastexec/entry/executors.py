"""The two executors. They are registered as soon as Thunder is imported, so this imports little else."""

from typing import Any

from fastexec.compat import thunder_core as core
from fastexec.options import COMPILING, LEAN, policy_among


class FastExecutor(core.FusionExecutor):
    """One of our two executors, as Thunder knows it."""

    def __init__(self, name: str, compiles: bool) -> None:
        super().__init__(name, version="0.1.0")
        self.compiles = compiles

    def __reduce__(self) -> tuple[Any, ...]:
        return core.thunder.get_executor, (self.name,)

    def fusion_pass(self, trace: core.TraceCtx) -> core.TraceCtx:
        from fastexec.entry import takeover

        return takeover.fusion_pass(self, trace)

    def fuse(self, region: Any, fusion_counter: int) -> core.BoundSymbol:
        from fastexec.entry import takeover

        return takeover.fuse(self, region, fusion_counter)


executor, compile_executor = FastExecutor(*LEAN), FastExecutor(*COMPILING)
core.register_executor(executor)
core.register_executor(compile_executor)


def ours_among(executors: Any) -> FastExecutor | None:
    """The first of our executors in a list of executors and names, or None."""
    policy = policy_among(executors)
    return None if policy is None else compile_executor if policy.compiles else executor

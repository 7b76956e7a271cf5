"""What fastexec warns about and raises."""

DATA_DEPENDENT_REMEDY = "keep the value in a tensor (torch.where can replace a branch)"
TORCHAO_REMEDY = (
    "quantize with torchao instead: "
    "torchao.quantization.quantize_(model, torchao.quantization.Int8DynamicActivationInt8WeightConfig())"
)


class FallbackWarning(UserWarning):
    """A call runs as the original function, because it could not be traced or proved right."""


class SlowPathWarning(FallbackWarning):
    """A call is traced, but much of it runs operation by operation."""


class FallbackError(RuntimeError):
    """Raised under `strict=True` where a call would otherwise fall back."""


class ExportError(RuntimeError):
    """A function cannot be exported. The message has the cause, the user's line if it is known, and the way out."""


class ExportWarning(UserWarning):
    """An exported program needs torch, or serves fewer sizes than its examples ask for."""


class LoadError(ValueError):
    """A file is no exported program, or is cut, damaged, too large or too new."""


class Untraceable(Exception):
    """Ends a trace. `cause` says what was met and `remedy` how to avoid it."""

    def __init__(self, cause: str, remedy: str = "move it out of the jitted function") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


class NeedsThunder(Untraceable):
    """The function is written with Thunder's own symbols, so only Thunder's tracer can run it."""


class Pervasive(Untraceable):
    """No host call gets round it, as with a tensor subclass, which every later operation would meet again."""


class BranchOutOfPlace(Untraceable):
    """A branch on data among calls that may not run where they are recorded, so that their values cannot be known."""


class LongLoop(Untraceable):
    """A loop is too long to unroll."""


class CompileError(Exception):
    """A region cannot run natively or through torch.compile. The message says why, and what to try."""


class NotStorable(Exception):
    """A trace cannot be kept on disk, for the reason in the message, so a restart makes it again."""


class DoesNotFit(Exception):
    """A stored trace is not for this call. `guards_held` says how near it came."""

    def __init__(self, cause: str, guards_held: int = 0) -> None:
        super().__init__(cause)
        self.cause, self.guards_held = cause, guards_held


def require_valid(is_valid: bool) -> bool:
    """Raises for a distribution's arguments where Python cannot run the call again to give torch's longer message."""
    if not is_valid:
        raise ValueError("Expected the parameters and values of a distribution to satisfy its constraints")
    return True


class Mismatch(Exception):
    """A check on data has failed, and all that came before it is undone. Its arguments: the label, the value seen."""


class Restart(Exception):
    """An operation has raised, and all that came before it is undone. The original function is to run instead."""

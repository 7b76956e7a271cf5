"""Lets a call that fails on Dynamo's fake tensors raise eager's error, for our backends."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from fastexec.compat.probe import Needs

logger = logging.getLogger("fastexec")


@functools.cache  # once for each function
def _report(name: str, file: str, line: int) -> None:
    logger.warning(
        "Dynamo could not trace %s() at %s:%d for these inputs, so such calls run eagerly, after a partial trace. "
        "Unless eager raises too, pass options={'strict': True} to torch.compile to see why.",
        *(name, file, line),
    )


def run_such_calls_eagerly(*backends: Callable[..., Any]) -> None:
    """Dynamo raises before it calls any backend, so this wraps its converter. Other backends pass through."""
    needs = Needs("a call with wrong sizes raises Dynamo's error")
    converter = needs("torch._dynamo.convert_frame:ConvertFrame")
    failure = needs("torch._dynamo.exc:TorchRuntimeError")
    answer, strategy, action = (
        needs(f"torch._dynamo.types:{name}") for name in ("ConvertFrameReturn", "FrameExecStrategy", "FrameAction")
    )
    if not needs.met:
        return
    stock = converter.__call__

    def is_lenient(link: Any) -> bool:
        options = getattr(link, "kwargs", {}).get("options", {})
        return getattr(link, "compiler_fn", None) in backends and not any(
            options.get(name) for name in ("strict", "fastexec_strict")
        )

    @functools.wraps(stock)
    def convert(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(self, frame, *args, **kwargs)
        except failure:
            from fastexec.compat.dynamo import links_from

            if not any(map(is_lenient, links_from(self))):
                raise
        _report(frame.f_code.co_name, frame.f_code.co_filename, frame.f_code.co_firstlineno)
        return answer(strategy(action.SKIP, action.SKIP), apply_to_code=False)

    converter.__call__ = convert

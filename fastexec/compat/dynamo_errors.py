"""Lets a call that fails on Dynamo's fake tensors raise eager's error, for our backends."""

import functools
import inspect
import logging
import sys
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
    """Dynamo raises before it calls any backend, so this wraps its `_compile`. Other backends pass through.

    A wrapper further out would break `disable(recursive=False)`, which Dynamo detects by the frames of its callers.
    """
    needs = Needs("a call with wrong sizes raises Dynamo's error")
    stock = needs("torch._dynamo.convert_frame:_compile")
    failure = needs("torch._dynamo.exc:TorchRuntimeError")
    answer, strategy, action = (
        needs(f"torch._dynamo.types:{name}") for name in ("ConvertFrameReturn", "FrameExecStrategy", "FrameAction")
    )
    if not needs.met:
        return

    def is_lenient(link: Any) -> bool:
        options = getattr(link, "kwargs", {}).get("options", {})
        return getattr(link, "compiler_fn", None) in backends and not any(
            options.get(name) for name in ("strict", "fastexec_strict")
        )

    @functools.wraps(stock)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except failure:
            from fastexec.compat.dynamo import links_from

            given = inspect.signature(stock).bind(*args, **kwargs).arguments
            if given["one_graph"] or not any(map(is_lenient, links_from(given["compiler_fn"]))):
                raise
        _report(given["code"].co_name, given["code"].co_filename, given["code"].co_firstlineno)
        return answer(strategy(action.SKIP, action.SKIP), apply_to_code=False)

    vars(sys.modules["torch._dynamo.convert_frame"])["_compile"] = compile_frame

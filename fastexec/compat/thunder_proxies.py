"""Makes Thunder's proxies without the checks of their constructors."""

import copy

from fastexec.compat.thunder_core import Proxy, TraceCtx


def twin_of(trace: TraceCtx, proxy: Proxy, name: str | None = None) -> Proxy:
    """Another proxy of the same kind, shape and type."""
    twin = object.__new__(type(proxy))
    vars(twin).update(vars(proxy), _name=trace.make_name(name, prefix=proxy.prefix), _tags=copy.copy(proxy.tags))
    return twin

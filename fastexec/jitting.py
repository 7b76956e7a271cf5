"""Pickles of jitted functions and modules name `fastexec.jitting.make_jitted`."""

from fastexec.api.jitting import make_jitted

__all__ = ["make_jitted"]
